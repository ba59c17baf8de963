"""Choose between a module's kernels and its torch twin, and run the kernels under autograd."""

import functools
import importlib
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fla.ops.backend import resolve_impl
from fla.ops.dispatch import is_eager, is_transformed, needs_grad
from fla.ops.inputs import Impl
from fla.ops.library import once_differentiable
from fla.ops.replay import replay

IMPLS = (None, *(impl.value for impl in Impl))


@functools.cache
def load_kernels() -> Any:
    return importlib.import_module("fla.modules.kernels")


def is_fused(impl: Impl | str | None, x: Tensor) -> bool:
    if resolve_impl(impl, x.device) == Impl.REFERENCE:
        return False
    if x.dtype not in (torch.bfloat16, torch.float32, torch.float16):
        raise ValueError(f"the kernels take float32, bfloat16 or float16, got {x.dtype}; use impl='reference'")
    return True


def runs_kernels(impl: Impl | str | None, x: Tensor) -> bool:
    """A tracer gets the twin, which `torch.compile` fuses with its neighbours."""
    return is_fused(impl, x) and is_eager(x) and not is_transformed()


def run(name: str, options: Hashable, *tensors: Tensor | None) -> Sequence[Any]:
    """Call a function of `fla.modules.kernels`, which chooses its own dtypes."""
    x: Any = tensors[0]
    if torch.is_autocast_enabled(device := "cuda" if x.is_cuda else "cpu"):
        with torch.autocast(device, enabled=False):
            return run(name, options, *tensors)
    with torch.cuda.device(x.get_device()):
        return replay(getattr(load_kernels(), name), options, list(tensors))


class Fused(torch.autograd.Function):
    """The kernels `{name}_forward` and `{name}_backward`. It saves only its inputs."""

    @staticmethod
    def forward(ctx: Any, name: str, options: Hashable, *tensors: Tensor | None) -> tuple[Any, ...]:
        ctx.kernel, ctx.options = name, options
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        return tuple(run(f"{name}_forward", options, *tensors))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        settings = ctx.options, ctx.needs_input_grad[2:]
        return None, None, *run(f"{ctx.kernel}_backward", settings, *ctx.saved_tensors, *grads)


def fused(name: str, options: Hashable, *tensors: Tensor | None) -> Sequence[Any]:
    return Fused.apply(name, options, *tensors) if needs_grad(tensors) else run(f"{name}_forward", options, *tensors)


def recompute_inputs(result: Tensor, count: int) -> None:
    """Have the function that gave `result` let go of its first saved tensors, and run their kernel again for them.

    That kernel's parameters must be whole whenever this function's backward runs, so its module must be plain.
    """
    node: Any = result.grad_fn
    # Checkpointing or offloading already decides what is kept.
    if not hasattr(node, "_raw_saved_tensors") or torch._C._autograd._top_saved_tensors_default_hooks(False):
        return
    remade: dict[tuple[Any, int], Tensor] = {}

    def unpack(place: tuple[Any, int, tuple]) -> Tensor:
        maker, index, layout = place
        if (maker, index) not in remade:
            with torch.no_grad():
                results = run(f"{maker.kernel}_forward", maker.options, *maker.saved_tensors)
            remade.update({(maker, number): x for number, x in enumerate(results)})
        return remade.pop((maker, index)).as_strided(*layout)

    for x, saved in zip(node.saved_tensors[:count], node._raw_saved_tensors, strict=False):
        made = x if x._base is None else x._base
        if isinstance(made.grad_fn, Fused._backward_cls):  # type: ignore[arg-type]
            place = made.grad_fn, made.output_nr, (x.shape, x.stride(), x.storage_offset())
            saved.register_hooks(lambda _, place=place: place, unpack)
