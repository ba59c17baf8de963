"""Choose between the kernels and the reference, and run the chosen one in the right context."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from fla.ops import reference
from fla.ops.cp.chunk import AcrossRanks
from fla.ops.inputs import GateTensors, Impl, Tensors, read_offsets


@functools.cache
def load_kernels() -> Any:
    """The kernels are imported on first use, so that `import fla` needs no Triton."""
    try:
        import fla.ops.kernels as kernels
    except ImportError as error:
        raise RuntimeError(
            f"the fused ops need Triton 3.6 or newer, which failed to import ({error}); use impl='reference'"
        ) from error
    return kernels


@torch.compiler.assume_constant_result
def require_kernels(device_type: str) -> None:
    interpreted = load_kernels().INTERPRETED
    if device_type != "cuda" and not (interpreted and device_type == "cpu"):
        raise RuntimeError(
            f"impl='fused' needs tensors on a CUDA GPU, got {device_type}; use impl='reference', "
            "or set TRITON_INTERPRET=1 before Python starts to run the kernels on the CPU"
        )


@torch.compiler.assume_constant_result
def wide_scans_at_once(*args: Any) -> int:
    return load_kernels().wide_scans_at_once(*args)


def resolve_impl(impl: Impl | str | None, device: torch.device) -> Impl:
    """The implementation that runs on this device. Raises rather than fall back."""
    if impl not in (None, "fused", "reference"):
        raise ValueError(f"impl must be 'fused', 'reference' or None, got {impl!r}")
    if impl == "reference" or ((kind := device.type) != "cuda" and impl is None):
        return Impl.REFERENCE
    require_kernels(kind)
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
