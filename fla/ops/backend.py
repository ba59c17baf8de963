"""Choose between the kernels and the reference, and run the chosen one in the right context."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from fla.ops import reference
from fla.ops.availability import has_kernels, load_kernels, require_interpreter
from fla.ops.cp.chunk import AcrossRanks
from fla.ops.inputs import GateTensors, Impl, Tensors, read_offsets


@torch.compiler.assume_constant_result
def wide_scans_at_once(*args: Any) -> int:
    return load_kernels().wide_scans_at_once(*args)


@torch.compiler.assume_constant_result
def fused_at_once(*args: Any) -> int:
    return load_kernels().fused_at_once(*args)


def resolve_impl(impl: Impl | str | None, device: torch.device) -> Impl:
    """The implementation that runs on this device. None takes the kernels if they can run there, and "fused" raises."""
    if impl not in (None, "fused", "reference"):
        raise ValueError(f"impl must be 'fused', 'reference' or None, got {impl!r}")
    if impl == "reference":
        return Impl.REFERENCE
    if (kind := device.type) == "cuda":
        return Impl.FUSED if has_kernels(device, impl is None) else Impl.REFERENCE
    if impl is None:
        return Impl.REFERENCE
    require_interpreter(kind)
    return Impl.FUSED


def across_ranks(ops: Any, x: Tensors | GateTensors) -> Any:
    """What runs `ops` on x, which may be one rank's share of the tokens."""
    return AcrossRanks(ops) if isinstance(x, Tensors) and x.partners is not None else ops


@contextlib.contextmanager
def backend(impl: str, x: Tensors | GateTensors) -> Iterator[Any]:
    """`fla.ops.kernels`, or `fla.ops.reference` with autocast off."""
    if isinstance(x, Tensors) and x.cu_seqlens_cpu is not None:
        read_offsets(x.cu_seqlens_cpu, x.q.shape[1], "cu_seqlens_cpu")
    if impl == Impl.REFERENCE:
        with torch.autocast(x.g.device.type, enabled=False):
            yield across_ranks(reference, x)
        return
    if x.cu_seqlens is not None and x.cu_seqlens.is_cpu:
        read_offsets(x.cu_seqlens, x.g.shape[1])
    yield across_ranks(load_kernels(), x)
