"""All that a chunk can work out without the state. One program takes one chunk of one value head.

Qg = q 2^G    Kg = k 2^G    Wd = w 2^(G_end - G)    decay = 2^G_end    w = beta k
Aqw[i,j] = sum q_i w_j 2^(G_i - G_j), j <= i    Akw likewise from k, j < i    Y = (I + Akw)^-1

With a beta for each channel, w = k, and Kg and Akw take the erase key e = beta k in place of k. GLA has no Kg and no Y.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fla.ops.kernels.activations import Inputs, chunk_beta, chunk_gate, erase_keys, inverse_norm
from fla.ops.kernels.configs import LEVEL_BLOCK
from fla.ops.kernels.decays import (
    close_rows,
    gap_to_anchor,
    head_decays,
    level_factors,
    level_operand,
    level_pairs,
    sum_gates,
    summable,
)
from fla.ops.kernels.tiles import (
    Rows,
    Span,
    dot,
    load_tile,
    locate_chunk,
    ones_like,
    square_at,
    store_tile,
    token_indices,
    vector_at,
)
from fla.runtime.compiler import kernel


class Prepared(NamedTuple):
    """With one decay a head, the scans read q, k and k in place of Qg, Kg and Wd, and scale them by `factors`.

    So does a wide scan, whose factors lack the decay.
    """

    queries: Rows  # Qg
    keys: Rows  # Kg
    writes: Rows  # Wd
    factors: Any  # [slots,HV,3,C]
    decay: Any  # [slots,HV,whole_key], or [slots,HV,1]
    scores: Any  # Aqw, [slots,HV,C,C]
    inverse: Any  # Y, [slots,HV,C,C]
    norms: Any  # 1 / |q| and 1 / |k|, [slots,HV,2,C]
    closed_at: Any  # The `half` of each row's last level, [slots,HV,level blocks,C]
    last: None = None


@triton.jit
def invert(L: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """(I + L)^-1 for the part of L below the diagonal, by doubling the inverted diagonal blocks."""
    _, i, j = token_indices(spec)
    dtype: tl.constexpr = tl.float32 if spec.exact else tl.float16
    L = tl.where(j < i, L, 0.0).to(dtype)
    inverse = tl.where(i == j, 1.0, 0.0) - tl.where((i ^ j) == 1, L, 0.0).to(tl.float32)
    for bit in tl.static_range(1, 6):
        if (1 << bit) < spec.C:
            blocks, corners = inverse.to(dtype), tl.where((i ^ j) >> bit == 1, L, 0.0).to(dtype)
            inverse = dot(-dot(blocks, corners, spec), blocks, spec, inverse)
    return inverse


@triton.jit
def store_norms(p: Prepared, s: Span, t: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor) -> None:
    if p.norms is not None:
        tl.store(vector_at(p.norms, s, 0, 2, t), q_norm)
        tl.store(vector_at(p.norms, s, 1, 2, t), k_norm)


@triton.jit
def find_norms(p: Prepared, s: Span, q: tl.tensor, k: tl.tensor, spec: tl.constexpr) -> tuple:
    t = tl.arange(0, spec.C)
    if spec.l2norm:
        q_norm, k_norm = inverse_norm(q), inverse_norm(k)
        store_norms(p, s, t, q_norm, k_norm)
        return q_norm, k_norm
    else:
        return load_norms(p, s, t, spec)


@triton.jit
def load_norms(p: Prepared, s: Span, t: tl.tensor, spec: tl.constexpr) -> tuple:
    if spec.l2norm:
        return tl.load(vector_at(p.norms, s, 0, 2, t)), tl.load(vector_at(p.norms, s, 1, 2, t))
    else:
        return ones_like(t), ones_like(t)


@triton.jit
def store_factors(p: Prepared, s: Span, t: tl.tensor, queries: tl.tensor, keys: tl.tensor, writes: tl.tensor) -> None:
    if p.factors is not None:
        tl.store(vector_at(p.factors, s, 0, 3, t), queries)
        tl.store(vector_at(p.factors, s, 1, 3, t), keys)
        tl.store(vector_at(p.factors, s, 2, 3, t), writes)


@triton.jit
def add_levels(
    q: tl.tensor, e: tl.tensor, k: tl.tensor, g: tl.tensor, qk: tl.tensor, kk: tl.tensor, spec: tl.constexpr
) -> tuple:
    """Add one block of channels to both score matrices, halving the blocks of tokens until every row has closed."""
    t = tl.arange(0, spec.C)
    closed_at, half, more = tl.zeros_like(t), tl.full([], spec.C, tl.int32), tl.full([], 1, tl.int1)
    while more:
        gap = gap_to_anchor(g, half, spec)
        closed_at = close_rows(closed_at, gap, t, half, spec)
        rows, columns = level_factors(gap, t[:, None], half, spec)
        writes, pairs = tl.trans(level_operand(k * columns, spec)), level_pairs(closed_at, half, spec)
        qk += tl.where(pairs, dot(level_operand(q * rows, spec), writes, spec), 0.0)
        if spec.delta:
            kk += tl.where(pairs, dot(level_operand(e * rows, spec), writes, spec), 0.0)
        half, more = half // 2, tl.min(closed_at) == 0
    return qk, kk, closed_at


@kernel("T")
def channel_prepare(x: Inputs, p: Prepared, table: tl.tensor, T: int, spec: tl.constexpr, SCORES: tl.constexpr) -> None:
    """For a decay per channel. Without SCORES it writes only Qg, Kg and Wd, which the backward does not keep."""
    s = locate_chunk(table, tl.program_id(0), T, spec)
    t, i, j = token_indices(spec)
    if SCORES:
        whole = tl.arange(0, spec.whole_key)[None, :]
        q_norm, k_norm = find_norms(p, s, load_tile(x.q, s, i, whole), load_tile(x.k, s, i, whole), spec)
    else:
        q_norm, k_norm = load_norms(p, s, t, spec)
    q_norm, w_norm = q_norm * x.scale, k_norm * chunk_beta(x, s, t, spec)[0]
    if SCORES:
        store_factors(p, s, t, q_norm, k_norm, w_norm)
    qk, kk = tl.full([spec.C, spec.C], 0.0, tl.float32), tl.full([spec.C, spec.C], 0.0, tl.float32)
    for block in tl.range(0, spec.level_blocks, num_stages=1):
        channels = block * LEVEL_BLOCK + tl.arange(0, LEVEL_BLOCK)
        d = channels[None, :]
        exact_g = chunk_gate(x, s, i, d, spec)[0]
        q, k, g = load_tile(x.q, s, i, d), load_tile(x.k, s, i, d), summable(exact_g, spec)
        e = erase_keys(k, x, s, i, d, spec)
        if SCORES:
            tl.store(p.decay + s.chunk * spec.padded_key + channels, tl.exp2(tl.sum(exact_g, 0)))
        from_start = tl.exp2(sum_gates(j <= i, g, spec))
        store_tile(p.queries, s, i, d, q * from_start * q_norm[:, None])
        if spec.delta:
            store_tile(p.keys, s, i, d, e * from_start * k_norm[:, None])
        store_tile(p.writes, s, i, d, k * tl.exp2(sum_gates(j > i, g, spec)) * w_norm[:, None])
        if SCORES:
            qk, kk, closed_at = add_levels(q, e, k, g, qk, kk, spec)
            tl.store(vector_at(p.closed_at, s, block, spec.level_blocks, t), closed_at)
    if SCORES:
        tl.store(square_at(p.scores, s, spec), tl.where(j <= i, qk * q_norm[:, None] * w_norm[None, :], 0.0))
        if spec.delta:
            tl.store(square_at(p.inverse, s, spec), invert(kk * k_norm[:, None] * w_norm[None, :], spec))


@kernel("T")
def head_prepare(x: Inputs, p: Prepared, table: tl.tensor, T: int, spec: tl.constexpr) -> None:
    """For the delta rule with one decay a head."""
    s = locate_chunk(table, tl.program_id(0), T, spec)
    t, d = tl.arange(0, spec.C), tl.arange(0, spec.whole_key)[None, :]
    q, k = load_tile(x.q, s, t[:, None], d), load_tile(x.k, s, t[:, None], d)
    q_norm, k_norm = find_norms(p, s, q, k, spec)
    q_norm, w_norm = q_norm * x.scale, k_norm * chunk_beta(x, s, t, spec)[0]
    from_start, to_end, decay, between = head_decays(x, s, spec)
    store_factors(p, s, t, q_norm * from_start, k_norm * from_start, w_norm * to_end)
    tl.store(p.decay + s.chunk, decay)
    between *= w_norm[None, :]
    tl.store(square_at(p.scores, s, spec), dot(q, tl.trans(k), spec) * between * q_norm[:, None])
    tl.store(square_at(p.inverse, s, spec), invert(dot(k, tl.trans(k), spec) * between * k_norm[:, None], spec))
