"""The gradients of q, k, g and beta for a decay per channel, through the norms and the gate."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fla.ops.kernels.activations import Inputs, chunk_beta, chunk_gate, erase_keys
from fla.ops.kernels.configs import LEVEL_BLOCK
from fla.ops.kernels.decays import gap_to_anchor, level_factors, level_operand, level_pairs, sum_gates, summable
from fla.ops.kernels.grads import InputGrads, Scanned, chunk_score_grads, diagonal_of, times_state
from fla.ops.kernels.prepare import Prepared, load_norms
from fla.ops.kernels.tiles import (
    Span,
    dot,
    known_full,
    load_matrix,
    load_tile,
    locate_chunk,
    masked_sum,
    square_at,
    store_tile,
    token_indices,
    vector_at,
)
from fla.runtime.compiler import kernel


class ScoreGrads(NamedTuple):
    queries: Any  # dAqw below the diagonal, [slots,HV,C,C]
    keys: Any  # dAkw
    rows: Any  # dAqw's diagonal, q.dq and k.dk, [slots,HV,3,C]


@triton.jit
def carried(y: Scanned, s: Span, d: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The gradient of the chunk's decay in the key channels d: S.dS."""
    total = tl.full([d.numel], 0.0, tl.float32)
    for start in tl.range(0, spec.V, spec.value_tile, num_stages=1):
        e = start + tl.arange(0, spec.value_tile)[:, None]
        state = load_matrix(y.states, s.chunk, e, d, spec.V, spec.K).to(tl.float32)
        total += tl.sum(state * load_matrix(y.state_grads, s.chunk, e, d, spec.V, spec.K), 0)
    return total


@kernel("T")
def score_grads(x: Inputs, y: Scanned, out: ScoreGrads, table: tl.tensor, T: int, spec: tl.constexpr) -> None:
    """One program a chunk, ahead of `channel_grads`."""
    s = locate_chunk(table, tl.program_id(0), T, spec)
    t, i, j = token_indices(spec)
    dAqw, dAkw, along_q, along_k = chunk_score_grads(x, y, s, spec)
    tl.store(square_at(out.queries, s, spec), tl.where(j < i, dAqw, 0.0))
    tl.store(square_at(out.keys, s, spec), tl.where(j < i, dAkw, 0.0))
    tl.store(vector_at(out.rows, s, 0, 3, t), diagonal_of(dAqw))
    tl.store(vector_at(out.rows, s, 1, 3, t), along_q)
    tl.store(vector_at(out.rows, s, 2, 3, t), along_k)


@kernel("T")
def channel_grads(
    x: Inputs,
    p: Prepared,
    y: Scanned,
    scores: ScoreGrads,
    out: InputGrads,
    table: tl.tensor,
    T: int,
    spec: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """One program takes BK key channels of a chunk."""
    parts: tl.constexpr = (spec.K + BK - 1) // BK
    s, part = locate_chunk(table, tl.program_id(0) // parts, T, spec), tl.program_id(0) % parts
    if not spec.exact and s.length == spec.C:  # Masks would cost a tenth of the time.
        block_grads(x, p, y, scores, out, known_full(s, spec), part, spec, BK)
    elif s.length > 0:
        block_grads(x, p, y, scores, out, s, part, spec, BK)


@triton.jit
def block_grads(
    x: Inputs,
    p: Prepared,
    y: Scanned,
    scores: ScoreGrads,
    out: InputGrads,
    s: Span,
    part: tl.tensor,
    spec: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    t, i, j = token_indices(spec)
    channels = part * BK + tl.arange(0, BK)
    d = channels[None, :]
    g = summable(chunk_gate(x, s, i, d, spec)[0], spec)
    q_norm, k_norm = load_norms(p, s, i, spec)
    q, k, beta = load_tile(x.q, s, i, d) * q_norm, load_tile(x.k, s, i, d) * k_norm, chunk_beta(x, s, i, spec)[0]
    e = erase_keys(k, x, s, i, d, spec)

    # Reads of the incoming state: dq = 2^G scale dO S^T, de = -2^G dV S^T
    from_start = tl.exp2(sum_gates(j <= i, g, spec))
    dq = from_start * x.scale * times_state(y.do, y.states, s, d, spec)
    de = -from_start * times_state(y.dv, y.states, s, d, spec) if spec.delta else tl.zeros_like(dq)
    dG, dw = q * dq + e * de, tl.zeros_like(dq)

    # Pairs within the chunk. dG takes the products' own rounded operands, so that a pair's two ends cancel.
    closed_at = tl.load(vector_at(p.closed_at, s, part * BK // LEVEL_BLOCK, spec.level_blocks, t)).to(tl.int32)
    half, last = tl.full([], spec.C, tl.int32), tl.min(closed_at)
    while half >= last:
        rows, columns = level_factors(gap_to_anchor(g, half, spec), i, half, spec)
        pairs = level_pairs(closed_at, half, spec)
        q_pairs = level_operand(tl.where(pairs, tl.load(square_at(scores.queries, s, spec)), 0.0), spec)
        k_pairs = level_operand(tl.where(pairs, tl.load(square_at(scores.keys, s, spec)), 0.0), spec)
        queries, keys = level_operand(q * rows, spec), level_operand(e * rows, spec)
        writes = level_operand(k * beta * columns, spec)
        piece = dot(tl.trans(q_pairs), queries, spec)
        if spec.delta:
            piece = dot(tl.trans(k_pairs), keys, spec, piece)
        dG, dw = dG - writes * piece, dw + columns * piece
        piece = dot(q_pairs, writes, spec)
        dG, dq = dG + queries * piece, dq + rows * piece
        if spec.delta:
            piece = dot(k_pairs, writes, spec)
            dG, de = dG + keys * piece, de + rows * piece
        half //= 2
    diagonal = tl.load(vector_at(scores.rows, s, 0, 3, i))  # It has no decay, so it stays out of dG.
    dq += k * (diagonal * beta)
    if spec.l2norm:
        dq = q_norm * (dq - q * tl.load(vector_at(scores.rows, s, 1, 3, i)))
    store_tile(out.q, s, i, d, dq)
    dg = masked_sum(j >= i, dG, 3 if spec.exact else 2)

    # Writes to the outgoing state: dw = 2^(G_end - G) E dS^T
    piece = tl.exp2(sum_gates(j > i, g, spec)) * times_state(y.errors, y.state_grads, s, d, spec)
    dg = masked_sum(j < i, k * beta * piece, spec.operand_parts, dg)
    dw += piece + q * diagonal
    dk = erase_keys(de, x, s, i, d, spec) + beta * dw
    if spec.l2norm:
        dk = k_norm * (dk - k * tl.load(vector_at(scores.rows, s, 2, 3, i)))
    store_tile(out.k, s, i, d, dk)
    if spec.erase == "channel":
        store_tile(out.beta, s, i, d, k * de)
    elif spec.delta:
        dbeta = tl.sum(k * dw, 1) * chunk_beta(x, s, t, spec)[1]
        tl.store(out.beta + (s.first + t * spec.heads) * ((spec.K + BK - 1) // BK) + part, dbeta, t < s.length)

    dg += (tl.load(p.decay + s.chunk * spec.padded_key + channels) * carried(y, s, d, spec))[None, :]
    _, by_raw, by_A_log = chunk_gate(x, s, i, d, spec)
    store_tile(out.g, s, i, d, dg * by_raw)
    if out.gate is not None:
        sums = out.gate + s.chunk * (2 * spec.K) + channels
        tl.store(sums, tl.sum(dg * by_A_log, 0), channels < spec.K)
        tl.store(sums + spec.K, tl.sum(dg * by_raw, 0), channels < spec.K)
