"""The gradients of q, k, g and beta, through the norms and the gate. Chunks are independent.

g[t] scales whatever is written before t and read from t on: the pairs within the chunk, the incoming state's reads, the
writes to the outgoing state, and the state carried across. dG collects the first two at their ends, and is summed
backwards; the writes are summed forwards, so that nothing large has to cancel.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fla.ops.kernels.activations import Inputs, chunk_beta, chunk_gate
from fla.ops.kernels.decays import (
    gap_to_anchor,
    head_decays,
    level_factors,
    level_operand,
    level_pairs,
    sum_gates,
    summable,
)
from fla.ops.kernels.launch import LEVEL_BLOCK
from fla.ops.kernels.prepare import Prepared, load_norms
from fla.ops.kernels.tiles import (
    Rows,
    Span,
    dot,
    load_matrix,
    load_tile,
    locate_chunk,
    masked_sum,
    square_at,
    store_scalars,
    store_tile,
    token_indices,
    vector_at,
)


class Scanned(NamedTuple):
    """What the two scans leave for these kernels."""

    o: Any  # Rows; None without l2norm
    do: Rows
    dv: Rows
    errors: Rows
    states: Any
    state_grads: Any
    last: None = None


class ScoreGrads(NamedTuple):
    queries: Any  # dAqw below the diagonal, [slots,HV,C,C]
    keys: Any  # dAkw
    rows: Any  # dAqw's diagonal, q.dq and k.dk, [slots,HV,3,C]


class InputGrads(NamedTuple):
    q: Rows  # For each value head
    k: Rows
    g: Any  # As in Inputs
    beta: Any  # Partial sums, [B,T,HV,parts]
    gate: Any  # Partial sums for A_log and dt_bias, [slots,HV,2,channels]
    last: None = None


@triton.jit
def chunk_score_grads(x: Inputs, y: Scanned, s: Span, spec: tl.constexpr) -> tuple:
    """dAqw = scale dO E^T and dAkw = -dV E^T, unmasked.

    Also all that l2norm's backward needs of other channels: q.dq = dO.O and k.dk = dV.(2E - V).
    """
    i = tl.arange(0, spec.C)[:, None]
    dAqw, dAkw = tl.full([spec.C, spec.C], 0.0, tl.float32), tl.full([spec.C, spec.C], 0.0, tl.float32)
    along_q, along_k = tl.full([spec.C], 0.0, tl.float32), tl.full([spec.C], 0.0, tl.float32)
    for start in tl.range(0, spec.V, spec.value_block, num_stages=1):
        e = start + tl.arange(0, spec.value_block)[None, :]
        errors, do, dv = load_tile(y.errors, s, i, e), load_tile(y.do, s, i, e), load_tile(y.dv, s, i, e)
        dAqw = dot(do, tl.trans(errors), spec, dAqw)
        if spec.delta:
            dAkw = dot(dv, tl.trans(errors), spec, dAkw)
        if spec.l2norm:
            along_q += tl.sum(do.to(tl.float32) * load_tile(y.o, s, i, e), 1)
            along_k += tl.sum(dv * (2 * errors.to(tl.float32) - load_tile(x.v, s, i, e)), 1)
    return dAqw * x.scale, -dAkw, along_q, along_k


@triton.jit
def times_state(x: Rows, states: tl.tensor, s: Span, d: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """A chunk of values times the key channels d of its [V,K] state."""
    i, total = tl.arange(0, spec.C)[:, None], tl.full([spec.C, d.numel], 0.0, tl.float32)
    for start in tl.range(0, spec.V, spec.value_block, num_stages=1):
        e = start + tl.arange(0, spec.value_block)
        state = load_matrix(states, s.chunk, e[:, None], d, spec.V, spec.K)
        total = dot(load_tile(x, s, i, e[None, :]), state, spec, total)
    return total


@triton.jit
def carried(y: Scanned, s: Span, d: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The gradient of the chunk's decay in the key channels d: S.dS."""
    total = tl.full([d.numel], 0.0, tl.float32)
    for start in tl.range(0, spec.V, spec.value_block, num_stages=1):
        e = start + tl.arange(0, spec.value_block)[:, None]
        state = load_matrix(y.states, s.chunk, e, d, spec.V, spec.K).to(tl.float32)
        total += tl.sum(state * load_matrix(y.state_grads, s.chunk, e, d, spec.V, spec.K), 0)
    return total


@triton.jit(do_not_specialize=["T"])
def score_grads(x: Inputs, y: Scanned, out: ScoreGrads, table: tl.tensor, T: int, spec: tl.constexpr) -> None:
    """One program a chunk, ahead of `channel_grads`."""
    s = locate_chunk(table, tl.program_id(0), T, spec)
    t, i, j = token_indices(spec)
    dAqw, dAkw, along_q, along_k = chunk_score_grads(x, y, s, spec)
    tl.store(square_at(out.queries, s, spec), tl.where(j < i, dAqw, 0.0))
    tl.store(square_at(out.keys, s, spec), tl.where(j < i, dAkw, 0.0))
    tl.store(vector_at(out.rows, s, 0, 3, t), tl.sum(tl.where(i == j, dAqw, 0.0), 1))
    tl.store(vector_at(out.rows, s, 1, 3, t), along_q)
    tl.store(vector_at(out.rows, s, 2, 3, t), along_k)


@triton.jit(do_not_specialize=["T"])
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
    """For a decay per channel. One program takes BK key channels of a chunk."""
    parts: tl.constexpr = (spec.K + BK - 1) // BK
    s, part = locate_chunk(table, tl.program_id(0) // parts, T, spec), tl.program_id(0) % parts
    if s.length <= 0:
        return
    t, i, j = token_indices(spec)
    channels = part * BK + tl.arange(0, BK)
    d = channels[None, :]
    g = summable(chunk_gate(x, s, i, d, spec)[0], spec)
    q_norm, k_norm = load_norms(p, s, i, spec)
    q, k, beta = load_tile(x.q, s, i, d) * q_norm, load_tile(x.k, s, i, d) * k_norm, chunk_beta(x, s, i, spec)[0]

    # Reads of the incoming state: dq = 2^G scale dO S^T, dk = -2^G dV S^T
    from_start = tl.exp2(sum_gates(j <= i, g, spec))
    dq = from_start * x.scale * times_state(y.do, y.states, s, d, spec)
    dk = -from_start * times_state(y.dv, y.states, s, d, spec)
    dG, dw = q * dq + k * dk, tl.zeros_like(dq)

    # Pairs within the chunk. dG takes the products' own rounded operands, so that a pair's two ends cancel.
    closed_at = tl.load(vector_at(p.closed_at, s, part * BK // LEVEL_BLOCK, spec.level_blocks, t)).to(tl.int32)
    half, last = tl.full([], spec.C, tl.int32), tl.min(closed_at)
    while half >= last:
        rows, columns = level_factors(gap_to_anchor(g, half, spec), half, spec)
        pairs = level_pairs(closed_at, half, spec)
        q_pairs = level_operand(tl.where(pairs, tl.load(square_at(scores.queries, s, spec)), 0.0), spec)
        k_pairs = level_operand(tl.where(pairs, tl.load(square_at(scores.keys, s, spec)), 0.0), spec)
        queries, keys = level_operand(q * rows, spec), level_operand(k * rows, spec)
        writes = level_operand(k * beta * columns, spec)
        piece = dot(tl.trans(k_pairs), keys, spec, dot(tl.trans(q_pairs), queries, spec))
        dG, dw = dG - writes * piece, dw + columns * piece
        piece = dot(q_pairs, writes, spec)
        dG, dq = dG + queries * piece, dq + rows * piece
        piece = dot(k_pairs, writes, spec)
        dG, dk = dG + keys * piece, dk + rows * piece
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
    dk += beta * dw
    if spec.l2norm:
        dk = k_norm * (dk - k * tl.load(vector_at(scores.rows, s, 2, 3, i)))
    store_tile(out.k, s, i, d, dk)
    dbeta = tl.sum(k * dw, 1) * chunk_beta(x, s, t, spec)[1]
    tl.store(out.beta + (s.first + t * spec.heads) * parts + part, dbeta, t < s.length)

    dg += (tl.load(p.decay + s.chunk * spec.padded_key + channels) * carried(y, s, d, spec))[None, :]
    _, by_raw, by_A_log = chunk_gate(x, s, i, d, spec)
    store_tile(out.g, s, i, d, dg * by_raw)
    if out.gate is not None:
        sums = out.gate + s.chunk * (2 * spec.K) + channels
        tl.store(sums, tl.sum(dg * by_A_log, 0), channels < spec.K)
        tl.store(sums + spec.K, tl.sum(dg * by_raw, 0), channels < spec.K)


@triton.jit(do_not_specialize=["T"])
def head_grads(
    x: Inputs, p: Prepared, y: Scanned, out: InputGrads, table: tl.tensor, T: int, spec: tl.constexpr, BK: tl.constexpr
) -> None:
    """For one decay a head. One program takes a chunk, BK key channels at a time. q and k stay as they were given."""
    s = locate_chunk(table, tl.program_id(0), T, spec)
    if s.length <= 0:
        return
    t, i, j = token_indices(spec)
    q_norm, k_norm = load_norms(p, s, t, spec)
    beta, by_raw_beta = chunk_beta(x, s, t, spec)
    from_start, to_end, decay, between = head_decays(x, s, spec)
    q_pairs, k_pairs, along_q, along_k = chunk_score_grads(x, y, s, spec)
    between *= k_norm[None, :]
    q_pairs, k_pairs = q_pairs * between * q_norm[:, None], tl.where(j < i, k_pairs * between * k_norm[:, None], 0.0)

    # Each pair's share of the loss, for a beta of 1
    shares = tl.zeros_like(between)
    for start in tl.range(0, spec.K, spec.key_block, num_stages=1):
        whole = start + tl.arange(0, spec.key_block)[None, :]
        keys = load_tile(x.k, s, i, whole)
        shares += q_pairs * dot(load_tile(x.q, s, i, whole), tl.trans(keys), spec)
        if spec.delta:
            shares += k_pairs * dot(keys, tl.trans(keys), spec)
    dbeta, shares = tl.sum(shares, 0), tl.where(j < i, shares * beta[None, :], 0.0)
    dG = tl.sum(shares, 1) - tl.sum(shares, 0)

    q_pairs, k_pairs = (q_pairs * beta[None, :]).to(spec.operand), (k_pairs * beta[None, :]).to(spec.operand)
    written, across = tl.zeros_like(dG), 0.0
    for start in tl.range(0, spec.K, BK, num_stages=1, disable_licm=True):  # Reloading halves the shared memory held.
        d = start + tl.arange(0, BK)[None, :]
        q, k = load_tile(x.q, s, i, d), load_tile(x.k, s, i, d)
        across += tl.sum(carried(y, s, d, spec))
        dq = times_state(y.do, y.states, s, d, spec) * (q_norm * x.scale * from_start)[:, None]
        dk = times_state(y.errors, y.state_grads, s, d, spec) * (k_norm * to_end)[:, None]
        dG, written, dk = dG + tl.sum(dq * q, 1), written + tl.sum(dk * k, 1), dk * beta[:, None]
        if spec.delta:
            read = times_state(y.dv, y.states, s, d, spec) * (-k_norm * from_start)[:, None]
            dG += tl.sum(read * k, 1)
            dk = dot(tl.trans(k_pairs), k, spec, dot(k_pairs, k, spec, dk + read))
        dq, dk = dot(q_pairs, k, spec, dq), dot(tl.trans(q_pairs), q, spec, dk)
        if spec.l2norm:
            dq, dk = dq - q * (q_norm * q_norm * along_q)[:, None], dk - k * (k_norm * k_norm * along_k)[:, None]
        store_tile(out.q, s, i, d, dq)
        store_tile(out.k, s, i, d, dk)

    if spec.delta:
        store_scalars(out.beta, s, t, (dbeta + written) * by_raw_beta, spec)
    dg = tl.sum(tl.where(i >= j, dG[:, None], (written * beta)[:, None]), 0) + decay * across
    _, by_raw, by_A_log = chunk_gate(x, s, t, None, spec)
    store_scalars(out.g, s, t, dg * by_raw, spec)
    if out.gate is not None:
        tl.store(out.gate + 2 * s.chunk, tl.sum(dg * by_A_log))
        tl.store(out.gate + 2 * s.chunk + 1, tl.sum(dg * by_raw))
