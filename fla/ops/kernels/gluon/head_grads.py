"""The gradients of q, k, g and beta for one decay a head. Those of g and beta are partial sums, one for each block."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.ops.kernels.activations import Inputs, activate_beta, floored_gate, load_beta, load_gate
from fla.ops.kernels.decays import head_sums
from fla.ops.kernels.gluon.decays import decays_between, head_decays
from fla.ops.kernels.gluon.equations import weigh
from fla.ops.kernels.gluon.grads import across, start_values, value_products
from fla.ops.kernels.gluon.moves import fetch, pin, store_block
from fla.ops.kernels.gluon.products import finish, publish, start_product, transposed
from fla.ops.kernels.gluon.tiles import (
    PRODUCT,
    SIDE,
    VECTOR,
    by_row,
    read,
    row_and_column,
    row_index,
    share,
    shelve,
)
from fla.ops.kernels.grads import InputGrads, Scanned
from fla.ops.kernels.prepare import Prepared, load_norms
from fla.ops.kernels.tiles import Span, locate_chunk
from fla.runtime.compiler import kernel


@gluon.jit
def store_gate_grads(
    out: InputGrads,
    s: Span,
    tokens: gl.tensor,
    dG: gl.tensor,
    written: gl.tensor,
    carried: gl.tensor,
    slopes: "tuple",
    part: gl.tensor,
    parts: gl.constexpr,
    spec: gl.constexpr,
) -> None:
    """From the three terms of ../grads.py. `slopes` are the gate's derivatives by its input and by A_log."""
    written = gl.where(tokens > 0, gl.gather(written, gl.maximum(tokens - 1, 0), 0), 0.0)
    dg = tl.cumsum(dG, 0, reverse=True) + tl.cumsum(written, 0) + carried
    gl.store(out.g + (s.first + tokens * spec.heads) * parts + part, dg * slopes[0], tokens < s.length)
    if out.gate is not None:
        at = out.gate + s.chunk * (2 * parts) + part
        gl.store(at, gl.sum(dg * slopes[1], 0))
        gl.store(at + parts, gl.sum(dg * slopes[0], 0))


@kernel("T", jit=gluon.jit)
def head_grads(
    x: Inputs, p: Prepared, y: Scanned, out: InputGrads, table: gl.tensor, T: int, spec: gl.constexpr
) -> None:
    parts: gl.constexpr = spec.level_blocks
    s, part = locate_chunk(table, gl.program_id(0) // parts, T, spec), gl.program_id(0) % parts
    if s.length <= 0:
        return
    t = row_index(PRODUCT)
    i, j = row_and_column()
    tokens, first = gl.arange(0, SIDE, VECTOR), part * SIDE
    raw, gate, live = load_gate(x, s, tokens, None, spec)
    q_norm, k_norm = load_norms(p, s, tokens, spec)
    beta = load_beta(x, s, tokens, spec)
    qs, ks = fetch(x.q, s, first, SIDE), fetch(x.k, s, first, SIDE)
    room = start_values(x, y, s, first, spec)
    pin()
    g, by_raw, by_A_log = floored_gate(raw, gate, live, spec)
    sums, end = head_sums(g, tokens, spec)
    beta, beta_slope = activate_beta(beta, spec)
    q_norm, k_norm, beta, beta_slope = shelve(q_norm), shelve(k_norm), shelve(beta), shelve(k_norm * beta_slope)
    sums, by_raw, by_A_log = shelve(sums), shelve(by_raw), shelve(by_A_log)
    v = value_products(room, x, y, s, first, spec)

    q_norm, k_norm, beta = by_row(q_norm), by_row(k_norm), by_row(beta)
    from_start, to_end = head_decays(by_row(sums), end)
    decay, between = gl.exp2(end), decays_between(sums)
    q_scale, w_norm, between = q_norm * x.scale, (k_norm * beta)[:, None], gl.where(j < i, between, 0.0)
    q_pairs = share(weigh(v.q_pairs, between, q_scale), spec.operand)
    if spec.delta:
        k_pairs = share(weigh(v.k_pairs, between, k_norm, MINUS=True), spec.operand)
    pin()
    writes = share(read(ks) * w_norm, spec.operand) if spec.delta else ks
    publish(spec)

    # What q reads: dq = 2^G scale dO S^T + dAqw w. What w writes within the chunk: dw = dAqw^T q + dAkw^T k
    dq = start_product(q_pairs, writes, spec, v.q_reads * (q_scale * from_start)[:, None])
    dw = start_product(transposed(q_pairs), qs, spec)
    if spec.delta:  # What k reads: dk = -2^G dV S^T + dAkw w
        dk = start_product(k_pairs, writes, spec, v.k_reads * (-k_norm * from_start)[:, None])
        dq, dw, dk = finish((dq, start_product(transposed(k_pairs), ks, spec, dw), dk), spec)
    else:
        dq, dw = finish((dq, dw), spec)
        dk = gl.zeros_like(dq)

    # What w writes to the outgoing state: 2^(G_end - G) E dS^T
    w = read(writes)
    ends = dq * read(qs) - dw * w
    dG = gl.convert_layout(gl.sum(ends + dk * read(ks) if spec.delta else ends, 1), VECTOR)
    written = gl.convert_layout(gl.sum(v.writes * w, 1) * to_end, VECTOR)

    # The diagonal has no decay, so it stayed out of dG. Reading q and k again spares the registers.
    q, k, diagonal = read(qs), read(ks), (by_row(v.diagonal) * q_scale)[:, None]
    dw += v.writes * to_end[:, None] + q * diagonal
    dq, dk = dq + k * (w_norm * diagonal), dk + dw * w_norm
    if spec.l2norm:
        dq, dk = across(dq, q, by_row(v.along_q), q_norm), across(dk, k, by_row(v.along_k), k_norm)
    if spec.delta:
        dbeta = gl.sum(dw * k, 1) * by_row(beta_slope)
        gl.store(out.beta + (s.first + t * spec.heads) * parts + part, dbeta, t < s.length)
    store_block(out.q, s, first, dq)
    store_block(out.k, s, first, dk)
    slopes = by_raw.load(VECTOR), by_A_log.load(VECTOR)
    store_gate_grads(out, s, tokens, dG, written, decay * gl.sum(v.carried, 0), slopes, part, parts, spec)
