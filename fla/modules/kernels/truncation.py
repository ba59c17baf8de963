"""Top-k and then top-p without a sort. A program takes one row of scores, and each of its lanes every LANES-th score.

The k-th largest of the lanes' maxima is a lower bound for the k-th largest score. The few tokens that reach it are
listed, and the two cuts are found on that list by bisection. As in transformers, top-k keeps all that tie with the
k-th score, and top-p drops the earlier of two tokens that tie.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.ops.kernels.tiles import cdiv, like
from fla.runtime.compiler import kernel
from fla.runtime.replay import launch, replayed

LANES = 4096
NEVER = tl.constexpr(float("-inf"))


@triton.jit
def rank_of(score: tl.tensor) -> tl.tensor:
    """Integers below 2³² in the scores' order. A NaN is the highest, so it is kept and the sampler refuses it."""
    bits = tl.abs(score).to(tl.int32, bitcast=True).to(tl.int64)
    return tl.where(score < 0, -bits, bits) + 2**31


@triton.jit
def append(listed: tl.tensor, count: tl.tensor, items: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    tl.store(listed + count + tl.cumsum(chosen.to(tl.int32), 0) - 1, items, chosen)
    return count + tl.sum(chosen.to(tl.int32))


@triton.jit
def load_listed(scores: tl.tensor, tokens: tl.tensor, at: tl.tensor, count: tl.tensor, BITS: tl.constexpr) -> tuple:
    """Some tokens, their scores, and their places in the order of rank and then token. Past the list's end, -1."""
    token = tl.load(tokens + at, at < count, 0)
    score = tl.load(scores + token, at < count, NEVER)
    return token, score, tl.where(at < count, rank_of(score) << BITS | token, -1)


@triton.jit
def total_from(cut: tl.tensor, listed: "tuple", largest: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The number of listed tokens from a place on or, given the `largest` score, their mass."""
    scores, tokens, count, score, place = listed  # The first tile of the list stays in registers.
    total = tl.where(place >= cut, 1.0 if largest is None else tl.exp(score - largest), 0.0)
    for first in range(place.numel, count, place.numel):
        _, later, behind = load_listed(scores, tokens, first + tl.arange(0, place.numel), count, BITS)
        total += tl.where(behind >= cut, 1.0 if largest is None else tl.exp(later - largest), 0.0)
    return tl.sum(total)


@kernel("k")
def truncate_kernel(
    scores: tl.tensor,
    kept: tl.tensor,
    lanes: tl.tensor,
    tokens: tl.tensor,
    k: int,
    p: float,
    V: tl.constexpr,
    BITS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A token has BITS bits. There are WIDTH lanes, of at most DEPTH scores."""
    row, lane, one = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH), tl.full([], 1, tl.int64)
    scores, kept, lanes, tokens = scores + row * V, kept + row * V, lanes + row * WIDTH, tokens + row * V
    maxima = tl.full([WIDTH], NEVER, tl.float32)
    for first in tl.range(0, V, WIDTH, loop_unroll_factor=8):
        maxima = tl.maximum(maxima, tl.load(scores + first + lane, first + lane < V, NEVER), tl.PropagateNan.ALL)
    ranks, bound = rank_of(maxima), one - 1
    for bit in range(31, 13, -1):
        bound += (tl.sum((ranks >= bound + (one << bit)).to(tl.int32)) >= k).to(tl.int64) << bit
    reaching = append(lanes, tl.full([], 0, tl.int32), lane, (ranks >= bound) & (maxima != NEVER))
    tl.debug_barrier()

    count, at = reaching * 0, tl.arange(0, TILE)
    for first in range(0, reaching * DEPTH, WIDTH):
        index = (first + lane) // DEPTH
        candidate = tl.load(lanes + index, index < reaching, V) + (first + lane) % DEPTH * WIDTH
        found = tl.load(scores + candidate, candidate < V, NEVER)
        count = append(tokens, count, candidate, (rank_of(found) >= bound) & (found != NEVER))
    tl.debug_barrier()

    _, score, place = load_listed(scores, tokens, at, count, BITS)
    listed, cut = (scores, tokens, count, score, place), one - 1
    for bit in range(31 + BITS, BITS - 1, -1):
        cut += (total_from(cut + (one << bit), listed, None, BITS) >= k).to(tl.int64) << bit
    if p < 1:  # The highest cut that keeps at least p of the mass, and some
        largest, higher = tl.max(maxima), one - 1
        whole = total_from(cut, listed, largest, BITS)
        for bit in range(31 + BITS, -1, -1):
            mass = total_from(tl.maximum(higher + (one << bit), cut), listed, largest, BITS)
            higher += ((mass >= p * whole) & (mass > 0)).to(tl.int64) << bit
        cut = tl.maximum(cut, higher)
    for first in range(0, count, TILE):
        token, value, order = load_listed(scores, tokens, first + at, count, BITS)
        tl.store(kept + token, value, order >= cut)


@replayed
def truncate(scores: Tensor, k: int, p: float) -> Tensor:
    """Float32 scores `[B, V]`, with -inf for all but the k largest and, of those, the fewest with a mass of p."""
    (rows, V), scores = scores.shape, scores.contiguous()
    width, kept = min(LANES, triton.next_power_of_2(V)), torch.full_like(scores, -torch.inf)
    lanes, tokens = like(scores, rows, width, dtype=torch.int32), like(scores, dtype=torch.int32)
    sizes = V, V.bit_length(), width, cdiv(V, width), 512
    launch(truncate_kernel, rows, scores, kept, lanes, tokens, min(k, V), p, *sizes, num_warps=16)
    return kept
