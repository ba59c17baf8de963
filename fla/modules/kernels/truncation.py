"""Top-k and then top-p without a sort. A program takes one row of scores, and each of its lanes every LANES-th score.

The k-th largest of the lanes' maxima is a lower bound for the k-th largest score, so a second pass lists the few that
reach it. The two cuts are then found on that list by bisection. As in transformers, top-k keeps all that tie with the
k-th score, and top-p drops the earlier of two tokens that tie.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.ops.kernels.tiles import cdiv, like
from fla.runtime.compiler import kernel
from fla.runtime.replay import launch, replayed


@triton.jit
def rank_of(score: tl.tensor) -> tl.tensor:
    """Unsigned integers in the scores' order. A NaN comes last, so it is kept and the sampler refuses it."""
    bits = tl.where(score == 0, 0.0, score).to(tl.uint32, bitcast=True)
    return tl.where((score < 0), bits ^ 0xFFFFFFFF, bits | 0x80000000)


@triton.jit
def score_of(rank: tl.tensor) -> tl.tensor:
    return tl.where(rank >= 0x80000000, rank ^ 0x80000000, rank ^ 0xFFFFFFFF).to(tl.float32, bitcast=True)


@triton.jit
def load_listed(listed: tl.tensor, depth: tl.tensor, counts: tl.tensor) -> tuple:
    """One entry of each lane, or zero, and its rank. An entry is a rank and then a token."""
    entry = tl.load(listed + depth * counts.numel, depth < counts, 0).to(tl.uint64, bitcast=True)
    return entry, (entry >> 32).to(tl.uint32)


@kernel("k")
def truncate_kernel(
    scores: tl.tensor, kept: tl.tensor, listed: tl.tensor, k: int, p: float, V: tl.constexpr, LANES: tl.constexpr
) -> None:
    row, lane, one = tl.program_id(0).to(tl.int64), tl.arange(0, LANES), tl.full([], 1, tl.uint32)
    scores, kept, listed = scores + row * V, kept + row * V, listed + row * tl.cdiv(V, LANES) * LANES + lane
    maxima = tl.zeros([LANES], tl.uint32)
    for first in tl.range(0, V, LANES, loop_unroll_factor=4):
        maxima = tl.maximum(maxima, rank_of(tl.load(scores + first + lane, first + lane < V, float("-inf"))))
    bound = one - one
    for bit in range(31, 11, -1):
        trial = bound | one << bit
        bound = tl.where(tl.sum((maxima >= trial).to(tl.int32)) >= k, trial, bound)

    counts = tl.zeros([LANES], tl.int32)
    ahead = tl.load(scores + lane, lane < V, float("-inf"))
    for first in range(0, V, LANES):
        token, score = first + lane, ahead
        ahead = tl.load(scores + token + LANES, token + LANES < V, float("-inf"))
        reaches = (rank_of(score) >= bound) & (score != float("-inf"))
        tl.store(listed + counts * LANES, rank_of(score).to(tl.int64) << 32 | token, reaches)
        tl.store(kept + token, float("-inf"), token < V)
        counts += reaches.to(tl.int32)
    tl.debug_barrier()

    depths, least, largest = tl.max(counts), one - one, score_of(tl.max(maxima))
    for bit in range(31, -1, -1):
        trial, reaching = least | one << bit, tl.zeros([LANES], tl.int32)
        for depth in range(depths if k < V else 0):
            reaching += (load_listed(listed, depth, counts)[1] >= trial).to(tl.int32)
        least = tl.where(tl.sum(reaching) >= k, trial, least)
    cut = tl.maximum(least.to(tl.uint64) << 32, 1)
    if p < 1:  # The highest cut that keeps at least p of the mass, and some
        lowest, cut, whole = cut, cut - cut, mass_from(cut, listed, depths, counts, largest)
        for bit in range(63, -1, -1):
            if bit >= 32 or one << bit < V:
                higher = cut | one.to(tl.uint64) << bit
                mass = mass_from(tl.maximum(higher, lowest), listed, depths, counts, largest)
                cut = tl.where((mass >= p * whole) & (mass > 0), higher, cut)
        cut = tl.maximum(cut, lowest)
    for depth in range(depths):
        entry, rank = load_listed(listed, depth, counts)
        tl.store(kept + entry.to(tl.uint32), score_of(rank), entry >= cut)


@triton.jit
def mass_from(cut: tl.tensor, listed: tl.tensor, depths: tl.tensor, counts: tl.tensor, largest: tl.tensor) -> tl.tensor:
    mass = tl.zeros(counts.shape, tl.float32)
    for depth in range(depths):
        entry, rank = load_listed(listed, depth, counts)
        mass += tl.where(entry >= cut, tl.exp(score_of(rank) - largest), 0.0)
    return tl.sum(mass)


@replayed
def truncate(scores: Tensor, k: int, p: float) -> Tensor:
    """Float32 scores `[B, V]`, with -inf for all but the k largest and, of those, the fewest with a mass of p."""
    (rows, V), scores = scores.shape, scores.contiguous()
    lanes = min(4096, triton.next_power_of_2(V))
    kept, listed = like(scores), like(scores, rows, cdiv(V, lanes) * lanes, dtype=torch.int64)
    launch(truncate_kernel, rows, scores, kept, listed, min(k, V), p, V, lanes, num_warps=max(1, lanes // 256))
    return kept
