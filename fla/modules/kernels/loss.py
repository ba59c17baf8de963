"""Cross entropy, with a program for each token."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.modules.inputs import IGNORED, LossTerms
from fla.modules.kernels.common import gather
from fla.modules.kernels.products import add_product
from fla.ops.kernels.activations import LOG2E
from fla.ops.kernels.packing import CHECKED
from fla.ops.kernels.tiles import cdiv, like
from fla.runtime.compiler import kernel
from fla.runtime.replay import launch, replayed


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Half the instructions of `tl.exp`, which also serves subnormal results."""
    return tl.exp2(x * LOG2E)


@kernel()
def cross_entropy_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    l2warp: tl.tensor,
    losses: tl.tensor,
    dlosses: tl.tensor,
    dlogits: tl.tensor,
    IGNORED: tl.constexpr,
    SMOOTHING: tl.constexpr,
    SCALE: tl.constexpr,
    SQUARE: tl.constexpr,
    V: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    """Writes `losses`, `dlogits` or both. `dlogits` may be `logits`; without `dlosses` it is the sum's gradient."""
    token = tl.program_id(0)
    row, target = token.to(tl.int64) * V, tl.load(targets + token)
    counts = (target >= 0) & (target < V)
    tl.device_assert(counts | (target == IGNORED), "labels must be -100 or below the vocabulary's size")
    chosen = tl.load(logits + row + target, counts, 0.0).to(tl.float32) * SCALE
    spread = tl.full([], 0.0, tl.float32)
    top, best, total = tl.full([], -1e38, tl.float32), tl.full([], 0, tl.int32), tl.full([], 0.0, tl.float32)
    for start in range(0, V, BV):
        v = start + tl.arange(0, BV)
        z = tl.load(logits + row + v, v < V, float("-inf")).to(tl.float32) * SCALE
        if SMOOTHING > 0:
            spread += tl.sum(tl.where(v < V, z, 0.0), 0) / V
        higher = tl.maximum(top, tl.max(z, 0))
        if l2warp is not None:
            best = tl.where(higher > top, tl.min(tl.where(z == higher, v, V), 0), best)
        top, total = higher, total * exp(top - higher) + tl.sum(exp(z - higher), 0)
    if losses is not None:
        loss = top - chosen + tl.log(total)
        if SMOOTHING > 0:
            loss += SMOOTHING * (chosen - spread)
        if SQUARE != 0:
            loss += SQUARE * (top + tl.log(total)) * (top + tl.log(total))
        tl.store(losses + token, tl.where(counts, loss, 0.0))
    if dlogits is not None:
        tl.debug_barrier()
        scale = 1.0 if dlosses is None else tl.load(dlosses + token)
        share, even = (
            scale * SCALE / total,
            tl.where(counts, scale * SCALE * SMOOTHING / V, 0.0) if SMOOTHING > 0 else 0.0,
        )
        if SQUARE != 0:
            share *= 1 + 2 * SQUARE * (top + tl.log(total))
        share = tl.where(counts, share, 0.0)
        for start in range(0, V, BV):
            v = start + tl.arange(0, BV)
            z = tl.load(logits + row + v, v < V).to(tl.float32) * SCALE
            tl.store(dlogits + row + v, exp(z - top) * share - even, v < V)
        tl.debug_barrier()  # The target and the top logit have further terms.
        at_target = exp(chosen - top) * share - even - scale * SCALE * (1 - SMOOTHING)
        if l2warp is not None:
            warp = tl.load(l2warp) * top / SCALE * scale
            tl.store(dlogits + row + best, share - even + warp, best != target)
            at_target += tl.where(best == target, warp, 0.0)
        tl.store(dlogits + row + target, at_target, counts)


@kernel()
def rescale_kernel(x: tl.tensor, factor: tl.tensor, y: tl.tensor, size: int, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < size).to(tl.float32) * tl.load(factor), at < size)


@replayed
def rescale(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """x times a float32 scalar. Torch takes three times as long over mixed dtypes."""
    x, factor = gather(x, factor)
    launch(rescale_kernel, cdiv(x.numel(), 2048), x, factor, y := like(x, dtype=dtype), x.numel(), 2048)
    return y


def run(terms: LossTerms, logits: Tensor, *tensors: Tensor | None) -> None:
    tokens, V = logits.shape
    BV = min(triton.next_power_of_2(V), 8192)
    constants = IGNORED, *terms, V, BV
    launch(cross_entropy_kernel, tokens, logits, *tensors, *constants, num_warps=max(BV // 512, 1), **CHECKED)


@replayed
def cross_entropy_forward(terms: LossTerms, logits: Tensor, targets: Tensor, l2warp: Tensor | None) -> tuple[Tensor]:
    logits, targets, l2warp = gather(logits, targets, l2warp)
    run(terms, logits, targets, l2warp, losses := like(targets, dtype=torch.float32), None, None)
    return (losses,)


@replayed
def cross_entropy_backward(
    terms: LossTerms, wanted: tuple, logits: Tensor, targets: Tensor, l2warp: Tensor | None, dlosses: Tensor
) -> tuple:
    logits, targets, l2warp, dlosses = gather(logits, targets, l2warp, dlosses)
    run(terms, logits, targets, l2warp, None, dlosses, dlogits := like(logits))
    return dlogits, None, None


@replayed
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, l2warp: Any, terms: LossTerms, size: int, wanted: tuple, scale: int
) -> tuple:
    """The summed loss of `hidden @ weight.T`, and `scale` times the wanted gradients, `size` tokens at a time."""
    hidden, weight, targets, l2warp = gather(hidden, weight, targets, l2warp)
    kind, weight, losses, dweight = weight.dtype, weight.to(hidden.dtype), like(targets, dtype=torch.float32), None
    dhidden, buffer = like(hidden) if wanted[0] else None, like(hidden, min(size, len(hidden)), len(weight))
    dlosses = None if scale == 1 else torch.full_like(losses[:size], scale)
    for start in range(0, max(len(hidden), 1), size):
        rows = slice(start, start + size)
        logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(hidden) - start])
        run(terms, logits, targets[rows], l2warp, losses[rows], dlosses, logits if any(wanted) else None)
        if dhidden is not None:
            torch.mm(logits, weight, out=dhidden[rows])
        if wanted[1] and len(hidden) <= size and kind == hidden.dtype == torch.bfloat16:
            dweight = logits.T @ hidden
        elif wanted[1]:
            dweight = like(weight, dtype=torch.float32) if dweight is None else dweight
            add_product(dweight, logits.T, hidden[rows], int(start > 0))
    return losses.sum(), dhidden, dweight
