"""Choose between a module's kernels and its reference in torch, and run the kernels under autograd."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fla.ops.availability import takes_heads
from fla.ops.backend import resolve_impl
from fla.ops.inputs import Impl
from fla.runtime.autograd import are_saved_tensors_hooked, keep, kept, needs_grad, once_differentiable
from fla.runtime.tracing import is_eager, is_transformed
from fla.runtime.trees import leaves

IMPLS = (None, *(impl.value for impl in Impl))


@functools.cache
def kernels() -> Any:
    """They are imported on first use, so that `import fla` needs no Triton."""
    import fla.modules.kernels

    return fla.modules.kernels


def is_fused(impl: Impl | str | None, x: Tensor) -> bool:
    if resolve_impl(impl, x.device) is Impl.REFERENCE:
        return False
    if x.dtype not in (torch.bfloat16, torch.float32, torch.float16):
        return takes_heads(x.device, x.dtype, 1, 1, impl is None)
    return True


def runs_kernels(impl: Impl | str | None, x: Tensor) -> bool:
    """A tracer gets the reference, which `torch.compile` fuses with its neighbours."""
    return is_fused(impl, x) and is_eager(x) and not is_transformed()


class Fused(torch.autograd.Function):
    """It keeps only its inputs. `tensors` are their leaves, which autograd must see one by one."""

    @staticmethod
    def forward(ctx: Any, passes: tuple[Callable, Callable], options: Hashable, inputs: tuple, *tensors: Any) -> Any:
        (forward, ctx.find_grads), ctx.options = passes, options
        keep(ctx, inputs)
        return forward(options, *inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        return None, None, None, *leaves(ctx.find_grads(ctx.options, ctx.needs_input_grad[3:], *kept(ctx), *grads))


def fused(forward: Callable, backward: Callable, options: Hashable, *inputs: Any) -> Sequence[Any]:
    """Run a pair of functions from `fla.modules.kernels` as one that autograd can differentiate."""
    if torch.is_grad_enabled() and needs_grad(tensors := leaves(inputs)):
        return Fused.apply((forward, backward), options, inputs, *tensors)
    return forward(options, *inputs)


def fused_last(forward: Callable, backward: Callable, options: Hashable, shape: tuple, *inputs: Any) -> Tensor:
    """`fused` for one result of this shape, which may be the last of a checkpointed block.

    Checkpointing stops running a block again once the last node has saved its inputs, and a node saves them after its
    forward. So here the node comes first, and its result is found afterwards.
    """
    if not are_saved_tensors_hooked() or not needs_grad(leaves(inputs)):
        return fused(forward, backward, options, *inputs)[0]
    (y,) = fused(lambda *_: (inputs[0].new_empty(shape),), backward, options, *inputs)
    with torch.no_grad():
        y.data = forward(options, *inputs)[0]
    return y
