"""Check and run one short convolution, or several side by side."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla.modules.backend import fused, is_fused, run, runs_kernels
from fla.modules.convolution_twin import convolve_one
from fla.ops.checks import check_offsets
from fla.ops.dispatch import is_eager, is_transformed
from fla.ops.inputs import Impl, read_offsets
from fla.ops.library import present


class Branch(NamedTuple):
    x: Tensor  # [B,T,D]
    weight: Tensor  # [D,W] or [D,1,W]
    bias: Tensor | None  # [D]
    state: Tensor | None  # [N,D,W]

    def kind(self) -> tuple:
        """What the branches of one launch have in common."""
        return self.x.shape[:2], self.weight.shape[-1], *(None if y is None else y.dtype for y in self)


class ConvolveOptions(NamedTuple):
    silu: bool
    output_final_state: bool
    inplace: bool = False  # The given states take the final ones.


def check_branch(branch: Branch, cu_seqlens: Tensor | None) -> None:
    x, weight, bias, state = branch
    if x.ndim != 3 or weight.shape[:-1] not in ((x.shape[2],), (x.shape[2], 1)) or weight.numel() == 0:
        raise ValueError(f"x must be [B, T, D] and weight [D, W], got {tuple(x.shape)} and {tuple(weight.shape)}")
    if bias is not None and bias.shape != x.shape[2:]:
        raise ValueError(f"bias must be [{x.shape[2]}], got {tuple(bias.shape)}")
    if cu_seqlens is not None and len(x) != 1:
        raise ValueError(f"cu_seqlens needs a batch of 1, got {len(x)}")
    check_offsets(cu_seqlens, x)
    shape = len(x) if cu_seqlens is None else len(cu_seqlens) - 1, x.shape[2], weight.shape[-1]
    if state is not None and state.shape != shape:
        raise ValueError(f"the state must be {shape}, got {tuple(state.shape)}")


def convolve(
    branches: Sequence[Branch],
    options: ConvolveOptions,
    impl: Impl | str | None,
    cu_seqlens: Tensor | None = None,
    slots: Tensor | None = None,
) -> tuple[list[Tensor], list[Any]]:
    """Each branch's y, and its final state if asked for. In place, a negative entry of `slots` spares its state."""
    x, count = branches[0].x, len(branches)
    for branch in branches:
        check_branch(branch, cu_seqlens)
    if cu_seqlens is not None and cu_seqlens.is_cpu and is_eager(cu_seqlens):
        read_offsets(cu_seqlens, x.shape[1])
    if count > 1 and any(branch.kind() != branches[0].kind() for branch in branches):
        apart = [convolve([branch], options, impl, cu_seqlens, slots) for branch in branches]
        return [ys[0] for ys, _ in apart], [state for _, states in apart for state in states]

    tensors, given = [y for field in zip(*branches, strict=True) for y in field], [y.state for y in branches]
    if runs_kernels(impl, x):
        results = fused("convolve", options, *tensors, cu_seqlens, slots)
        if options.inplace:
            torch.autograd.graph.increment_version(present(given))
        return list(results[:count]), given if options.inplace else list(results[count:])
    if is_transformed():
        raise RuntimeError("the short convolution has no forward-mode derivative and takes no torch.func transform")
    if is_fused(impl, x):  # A compiler makes slow work of the twin.
        blanks = [x.new_empty(0) if y is None else y for y in (*tensors, cu_seqlens)]
        results = traced(blanks, options.silu, options.output_final_state or options.inplace)
        ys, finals = results[:count], results[count:]
    else:
        ys, finals = zip(*(convolve_one(*branch, cu_seqlens, options.silu) for branch in branches), strict=True)
    if not options.inplace:
        return list(ys), [y.clone(memory_format=torch.contiguous_format) for y in finals if options.output_final_state]
    for state, final in zip(present(given), finals, strict=True):
        state.copy_(final if slots is None else final.where(slots[:, None, None] >= 0, state))
    return list(ys), given


def without_blanks(tensors: Sequence[Tensor]) -> list[Tensor | None]:
    """An op's list cannot hold None, so an empty vector stands for it."""
    return [None if x.shape == (0,) else x for x in tensors]


@torch.library.custom_op("fla::convolve", mutates_args=())
def traced(tensors: list[Tensor], silu: bool, final: bool) -> list[Tensor]:
    return list(run("convolve_forward", ConvolveOptions(silu, final), *without_blanks(tensors), None))


@torch.library.custom_op("fla::convolve_backward", mutates_args=())
def traced_backward(tensors: list[Tensor], grads: list[Tensor], silu: bool, final: bool) -> list[Tensor]:
    return present(run("convolve_backward", (ConvolveOptions(silu, final),), *without_blanks(tensors), None, *grads))


@traced.register_fake
def fake(tensors: list[Tensor], silu: bool, final: bool) -> list[Tensor]:
    xs, cu_seqlens = tensors[: len(tensors) // 4], without_blanks(tensors)[-1]
    N, W = xs[0].shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1, tensors[len(xs)].shape[-1]
    return [x.new_empty(x.shape) for x in xs] + [x.new_empty(N, x.shape[2], W) for x in xs if final]


@traced_backward.register_fake
def fake_grads(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in present(without_blanks(tensors[:-1]))]


def save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    ctx.options = inputs[1:]
    ctx.save_for_backward(*inputs[0])


def traced_grads(ctx: Any, grads: list[Tensor]) -> tuple:
    tensors = list(ctx.saved_tensors)
    found = iter(traced_backward(tensors, grads, *ctx.options))
    return [*(None if x is None else next(found) for x in without_blanks(tensors[:-1])), None], None, None


traced.register_autograd(traced_grads, setup_context=save)
