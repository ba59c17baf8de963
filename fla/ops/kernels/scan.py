"""Carry the state, or its gradient, through a segment's chunks. One program takes a block of one head's values.

The state is held as [V,K] and the tiles of values as [V,C], so that each is the left operand of its products and stays
in registers. The comments give the equations for a [K,V] state.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fla.ops.kernels.activations import Inputs
from fla.ops.kernels.decays import head_decays
from fla.ops.kernels.prepare import Prepared
from fla.ops.kernels.tiles import (
    Rows,
    Span,
    States,
    advance,
    dot,
    inside,
    load_tile,
    locate,
    matrix_at,
    ones_like,
    only_if,
    square_at,
    state_at,
    state_mask,
    state_slot,
    store_tile,
    vector_at,
)
from fla.runtime.compiler import kernel


class ScanResults(NamedTuple):
    """What a scan writes. Any may be None."""

    end: Any = None  # States: the state after each segment or, from scan_back, its gradient before it
    tokens: Any = None  # Rows: O or dV
    states: Any = None  # [slots,HV,V,K]: the state entering each chunk, or the gradient of the one leaving it
    errors: Any = None  # Rows: E
    transitions: Any = None  # [segments,HV,K,K]: the M in `S -> S M + N`. For simple GLA, [segments,HV,1,1]
    compact: Any = None  # A constant: whether `states` is as in `keeps_compactly`
    last: None = None


class Factors(NamedTuple):
    """What turns q, k and k into Qg, Kg and Wd, the chunk's decay, and Aqw."""

    queries: Any
    keys: Any
    writes: Any
    decay: Any
    scores: Any


@triton.jit
def chunk_factors(x: Inputs, p: Prepared, s: Span, spec: tl.constexpr) -> Factors:
    i, j, d = tl.arange(0, spec.C)[:, None], tl.arange(0, spec.C)[None, :], tl.arange(0, spec.whole_key)[None, :]
    if not spec.simple:
        scores = tl.load(square_at(p.scores, s, spec))
        if spec.per_channel:
            written = inside(tl.full([1, 1], 1, tl.int1), d, spec.padded_key)
            decay = tl.load(p.decay + s.chunk * spec.padded_key + d, written, 0.0)
            return Factors(1.0, 1.0, 1.0, decay, scores)
        else:
            queries, keys = tl.load(vector_at(p.factors, s, 0, 3, j)), tl.load(vector_at(p.factors, s, 1, 3, j))
            return Factors(queries, keys, tl.load(vector_at(p.factors, s, 2, 3, j)), tl.load(p.decay + s.chunk), scores)
    else:  # With no inverse and no levels to prepare, the scans do the rest themselves.
        from_start, to_end, decay, between = head_decays(x, s, spec)
        scores = dot(load_tile(x.q, s, i, d), tl.trans(load_tile(x.k, s, i, d)), spec) * between * x.scale
        return Factors(from_start[None, :] * x.scale, 1.0, to_end[None, :], decay, scores.to(spec.operand))


@triton.jit
def load_start(start: States, lane: tl.tensor, values: tl.tensor, d: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    if start is None:
        return 0 * ones_like(values + d)
    else:
        at = state_at(start, lane // spec.heads, lane % spec.heads, values, d)
        return tl.load(at, state_mask(values, d, spec.V, spec.K), 0.0).to(tl.float32)


@triton.jit
def store_end(
    end: States, lane: tl.tensor, values: tl.tensor, d: tl.tensor, state: tl.tensor, spec: tl.constexpr
) -> None:
    if end is not None:
        at = state_at(end, lane // spec.heads, lane % spec.heads, values, d)
        tl.store(at, state, inside(values < spec.V, d, spec.K))


@triton.jit
def store_chunk_state(
    out: ScanResults, s: Span, values: tl.tensor, d: tl.tensor, state: tl.tensor, spec: tl.constexpr
) -> None:
    if out.states is not None:
        slot, kept = state_slot(s, spec, out.compact)
        tl.store(
            matrix_at(out.states, slot, values, d, spec.V, spec.K), state, state_mask(values, d, spec.V, spec.K) & kept
        )


@triton.jit
def store_transitions(
    transitions: tl.tensor, lane: tl.tensor, row: tl.tensor, d: tl.tensor, state: tl.tensor, spec: tl.constexpr
) -> None:
    at = matrix_at(transitions, lane, row, d, spec.K, spec.K)
    tl.store(at, state, inside((row >= 0) & (row < spec.K), d, spec.K))


@kernel("T", "size")
def scan(
    x: Inputs,
    p: Prepared,
    start: States,
    out: ScanResults,
    table: tl.tensor,
    T: int,
    size: int,
    spec: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    """To find transitions that are matrices, further blocks of programs run an identity state on zero values."""
    value_rows: tl.constexpr = (spec.V + BV - 1) // BV * BV
    identity: tl.constexpr = not spec.simple and out.transitions is not None
    blocks: tl.constexpr = (value_rows + (spec.K + BV - 1 if identity else 0)) // BV
    lane, first_row = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BV
    i, j, d = tl.arange(0, spec.C)[:, None], tl.arange(0, spec.C)[None, :], tl.arange(0, spec.whole_key)[None, :]
    values, segment = first_row + tl.arange(0, BV)[:, None], locate(table, lane, T, size, spec)
    state, total_decay = load_start(start, lane, values, d, spec), 1.0
    if identity:
        state = tl.where(values - value_rows == d, 1.0, 0.0)
    for c in range(tl.cdiv(segment.length, spec.C)):
        s = advance(segment, c, spec)
        factors, rounded, keys = chunk_factors(x, p, s, spec), state.to(spec.operand), load_tile(p.keys, s, i, d)
        store_chunk_state(out, s, values, d, rounded, spec)
        errors = load_tile(x.v, only_if(first_row < value_rows, s) if identity else s, j, values)
        if spec.delta:  # E = Y (V - Kg S)
            surprise = errors - dot(rounded, tl.trans(keys), spec) * factors.keys
            errors = dot(surprise, tl.trans(tl.load(square_at(p.inverse, s, spec))), spec)
        if out.errors is not None:
            store_tile(out.errors, s, j, values, errors)
        if out.tokens is not None:  # O = Qg S + Aqw E
            recalled = dot(rounded, tl.trans(load_tile(p.queries, s, i, d)), spec) * factors.queries
            store_tile(out.tokens, s, j, values, dot(errors, tl.trans(factors.scores), spec, recalled))
        # S = decay S + Wd^T E
        writes = load_tile(p.writes, s, i, d) if spec.per_channel else keys
        state = dot(errors * factors.writes, writes, spec, state * factors.decay)
        if spec.simple:
            total_decay *= factors.decay
    store_end(out.end, lane, values, d, state, spec)
    if identity:
        store_transitions(out.transitions, lane, values - value_rows, d, state, spec)
    elif out.transitions is not None:
        tl.store(out.transitions + lane, total_decay, first_row == 0)


@kernel("T", "size")
def scan_back(
    x: Inputs,
    p: Prepared,
    do: Rows,
    start: States,
    out: ScanResults,
    table: tl.tensor,
    T: int,
    size: int,
    spec: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (spec.V + BV - 1) // BV
    lane, values = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BV + tl.arange(0, BV)[:, None]
    i, j, d = tl.arange(0, spec.C)[:, None], tl.arange(0, spec.C)[None, :], tl.arange(0, spec.whole_key)[None, :]
    segment, state_grad = locate(table, lane, T, size, spec), load_start(start, lane, values, d, spec)
    count = tl.cdiv(segment.length, spec.C)
    for c in range(count):
        s = advance(segment, count - 1 - c, spec)
        factors, rounded, keys = chunk_factors(x, p, s, spec), state_grad.to(spec.operand), load_tile(p.keys, s, i, d)
        store_chunk_state(out, s, values, d, rounded, spec)
        # dV = Y^T (Aqw^T dO + Wd dS)
        output_grad, writes = load_tile(do, s, j, values), load_tile(p.writes, s, i, d) if spec.per_channel else keys
        dv = dot(output_grad, factors.scores, spec, dot(rounded, tl.trans(writes), spec) * factors.writes)
        if spec.delta:
            dv = dot(dv, tl.load(square_at(p.inverse, s, spec)), spec)
        if out.tokens is not None:
            store_tile(out.tokens, s, j, values, dv)
        # dS = decay dS + Qg^T dO - Kg^T dV
        if not spec.per_channel:
            output_grad *= factors.queries
        state_grad = dot(output_grad, load_tile(p.queries, s, i, d), spec, state_grad * factors.decay)
        if spec.delta:
            state_grad = dot(-dv * factors.keys, keys, spec, state_grad)
    store_end(out.end, lane, values, d, state_grad, spec)
