"""Check and run one short convolution, or several side by side."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fla.modules.backend import fused, is_fused, kernels, runs_kernels
from fla.modules.convolution_reference import convolve_one
from fla.modules.inputs import Branch, ConvolveOptions
from fla.ops.checks import check_offsets
from fla.ops.inputs import Impl, read_offsets
from fla.ops.library import present, with_blanks, without_blanks
from fla.runtime.tracing import is_eager, is_transformed
from fla.runtime.trees import leaves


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


def check_branches(branches: Sequence[Branch], cu_seqlens: Tensor | None) -> bool:
    """Returns whether they can share a launch."""
    for branch in branches:
        check_branch(branch, cu_seqlens)
    if cu_seqlens is not None and cu_seqlens.is_cpu and is_eager(cu_seqlens):
        read_offsets(cu_seqlens, branches[0].x.shape[1])
    return all(branch.kind() == branches[0].kind() for branch in branches[1:])


def convolve(
    branches: Sequence[Branch],
    options: ConvolveOptions,
    impl: Impl | str | None,
    cu_seqlens: Tensor | None = None,
    slots: Tensor | None = None,
) -> tuple[list[Tensor], list[Any]]:
    """Each branch's y, and its final state if asked for. In place, a negative entry of `slots` spares its state."""
    x, count = branches[0].x, len(branches)
    if not check_branches(branches, cu_seqlens):
        apart = [convolve([branch], options, impl, cu_seqlens, slots) for branch in branches]
        return [ys[0] for ys, _ in apart], [state for _, states in apart for state in states]

    given = [y.state for y in branches]
    if runs_kernels(impl, x):
        k = kernels()
        results = fused(k.convolve_forward, k.convolve_backward, options, tuple(branches), cu_seqlens, slots)
        if options.inplace:
            torch.autograd.graph.increment_version(present(given))
        return list(results[:count]), given if options.inplace else list(results[count:])
    if is_transformed():
        raise RuntimeError("the short convolution has no forward-mode derivative and takes no torch.func transform")
    if is_fused(impl, x):  # A compiler makes slow work of the reference.
        blanks = with_blanks(leaves((*branches, cu_seqlens)), x)
        results = traced(blanks, options.silu, options.output_final_state or options.inplace)
        ys, finals = results[:count], results[count:]
    else:
        ys, finals = zip(*(convolve_one(*branch, cu_seqlens, options.silu) for branch in branches), strict=True)
    if not options.inplace:
        return list(ys), [y.clone(memory_format=torch.contiguous_format) for y in finals if options.output_final_state]
    for state, final in zip(present(given), finals, strict=True):
        state.copy_(final if slots is None else final.where(slots[:, None, None] >= 0, state))
    return list(ys), given


def unflattened(tensors: Sequence[Tensor]) -> tuple[tuple[Branch, ...], Tensor | None]:
    """The branches and cu_seqlens, from an op's list."""
    *fields, cu_seqlens = without_blanks(tensors)
    return tuple(Branch(*fields[i : i + 4]) for i in range(0, len(fields), 4)), cu_seqlens


@torch.library.custom_op("fla::convolve", mutates_args=())
def traced(tensors: list[Tensor], silu: bool, final: bool) -> list[Tensor]:
    return list(kernels().convolve_forward(ConvolveOptions(silu, final), *unflattened(tensors), None))


@torch.library.custom_op("fla::convolve_backward", mutates_args=())
def traced_backward(tensors: list[Tensor], grads: list[Tensor], silu: bool, final: bool) -> list[Tensor]:
    options = ConvolveOptions(silu, final)
    return present(leaves(kernels().convolve_backward(options, (), *unflattened(tensors), None, *grads)))


@traced.register_fake
def fake(tensors: list[Tensor], silu: bool, final: bool) -> list[Tensor]:
    branches, cu_seqlens = unflattened(tensors)
    xs, W = [branch.x for branch in branches], branches[0].weight.shape[-1]
    N = xs[0].shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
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
