"""The gradients of q, k, g and beta for a decay per channel, through the norms and the gate."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import condition

from fla.ops.kernels.activations import Inputs, activate_beta, floored_gate, load_beta
from fla.ops.kernels.decays import level_factors
from fla.ops.kernels.gluon.decays import (
    from_start,
    gap_to_anchor,
    level_columns,
    portions,
    stretched,
    to_end,
    weights_before,
)
from fla.ops.kernels.gluon.grads import Products, across, start_values, value_products
from fla.ops.kernels.gluon.moves import fetch, load_gates, pin, store_block, store_lines, times_erase, tokens_at
from fla.ops.kernels.gluon.products import finish, product, publish, start_product, transposed
from fla.ops.kernels.gluon.tiles import (
    SIDE,
    SWIZZLED,
    Shared,
    as_rows,
    by_row,
    column_index,
    column_sums,
    columns_before,
    columns_layout,
    lines_layout,
    pairs_layout,
    read,
    row_and_column,
    share,
    shelve,
    token_index,
    vector_layout,
    widen,
    width_of,
)
from fla.ops.kernels.grads import InputGrads, Scanned
from fla.ops.kernels.prepare import Prepared, load_norms
from fla.ops.kernels.tiles import Span, locate_chunk, vector_at
from fla.runtime.compiler import kernel


class Chunk(NamedTuple):
    """What a program has of its chunk and its channels, all in shared memory."""

    q: Any
    k: Any
    gates: Any  # Floored, in float16
    q_norm: Any
    k_norm: Any
    beta: Any
    beta_slope: Any  # Times k's norm
    closed_at: Any


class Grads(NamedTuple):
    q: Any
    k: Any
    beta: Any  # `block_sums` or, with a beta for each channel, the erase key's gradient
    ends: Any  # dG of ../grads.py
    written: Any  # This and the next are dg's other terms, in shared memory.
    carried: Any


@gluon.jit
def share_parts(x: gl.tensor, count: gl.constexpr) -> tuple:
    """x as a sum of tiles, the smallest first. Each keeps 8 of its bits."""
    parts: "tuple" = ()
    for _ in gl.static_range(count):
        parts, x = (share(x, gl.bfloat16),) + parts, x - widen(x.to(gl.bfloat16))
    return parts


@gluon.jit
def start_sums(weights: gl.tensor, parts: "tuple", spec: gl.constexpr, total: gl.tensor) -> gl.tensor:
    for part in gl.static_range(len(parts)):
        total = start_product(weights, parts[part], spec, total)
    return total


@gluon.jit
def share_pairs(q_pairs: gl.tensor, k_pairs: gl.tensor, spec: gl.constexpr) -> Shared:
    """A tile for each of their portions, with q's pairs below the diagonal and k's, transposed, above it."""
    i, j = row_and_column()
    tiles = gl.allocate_shared_memory(gl.bfloat16, [spec.operand_parts, SIDE, SIDE], SWIZZLED)
    of_q, of_k = portions(q_pairs, spec), portions(k_pairs, spec)
    for part in gl.static_range(spec.operand_parts):
        above = transposed(share(of_k[part], gl.bfloat16)).load(pairs_layout(gl.num_warps()))
        tiles.index(part).store(gl.where(j < i, of_q[part], above))
    return tiles


@gluon.jit
def block_sums(tile: gl.tensor) -> gl.tensor:
    """Of each row in each block of channels. Those need no other warp."""
    return gl.sum(gl.reshape(tile, [SIDE, tile.shape[1] // SIDE, SIDE]), 2)


@gluon.jit
def load_chunk(x: Inputs, p: Prepared, s: Span, first: gl.tensor, spec: gl.constexpr) -> tuple:
    """Start the loads that `activate` waits for."""
    warps: gl.constexpr = gl.num_warps()
    tokens = gl.arange(0, SIDE, vector_layout(warps))
    raw, gate, _ = load_gates(x, s, first, width_of(warps), spec)
    last = gl.minimum(first + width_of(warps), spec.K) - 1
    closed_at = (
        gl.load(vector_at(p.closed_at, s, first // SIDE, spec.level_blocks, tokens)),
        gl.load(vector_at(p.closed_at, s, (last if warps > 4 else first) // SIDE, spec.level_blocks, tokens)),
    )
    return (
        raw,
        gate,
        load_norms(p, s, tokens, spec),
        load_beta(x, s, tokens, spec, PAST_L1=spec.fused),
        closed_at,
    )


@gluon.jit
def activate(x: Inputs, s: Span, first: gl.tensor, q: Shared, k: Shared, loaded: "tuple", spec: gl.constexpr) -> Chunk:
    """Where two blocks close a row at different levels, the later one suits both."""
    raw, gate, norms, beta, closed_at = loaded
    pin()
    live = tokens_at(x.g, s, first, raw.shape[1])[1]
    gates = share(floored_gate(widen(raw), gate, live, spec)[0], gl.float16)
    q_norm, k_norm = norms
    beta, slope = activate_beta(beta, spec)
    closed_at = shelve(gl.minimum(closed_at[0].to(gl.int32), closed_at[1].to(gl.int32)))
    return Chunk(q, k, gates, shelve(q_norm), shelve(k_norm), shelve(beta), shelve(k_norm * slope), closed_at)


@gluon.jit
def load_decay(p: Prepared, s: Span, first: gl.tensor, layout: gl.constexpr, spec: gl.constexpr) -> gl.tensor:
    d = first + column_index(layout, width_of(gl.num_warps()))
    return gl.load(p.decay + s.chunk * spec.padded_key + d % spec.padded_key)


@gluon.jit
def find_grads(
    x: Inputs, s: Span, first: gl.tensor, c: Chunk, v: Products, decay: gl.tensor, spec: gl.constexpr
) -> Grads:
    """The registers are all needed here, so whatever waits does so in shared memory."""
    square: gl.constexpr = pairs_layout(gl.num_warps())
    t, qs, ks, gates = token_index(), c.q, c.k, c.gates
    pin()
    q_norm, k_norm, beta = by_row(c.q_norm), by_row(c.k_norm), by_row(c.beta)
    q_scale, w_norm = q_norm * x.scale, (k_norm * beta)[:, None]
    q_pairs, k_pairs = v.q_pairs * as_rows(q_scale, square)[:, None], v.k_pairs * -as_rows(k_norm, square)[:, None]
    all_pairs, carried = share_pairs(q_pairs, k_pairs, spec), shelve(decay * v.carried)
    publish(spec)

    # Reads of the incoming state: dq = 2^G scale dO S^T, dk = -2^G dV S^T
    factor = from_start(gates, spec)
    dq, dk = factor * v.q_reads * q_scale[:, None], factor * v.k_reads * -k_norm[:, None]
    dG = read(qs) * dq + times_erase(read(ks), x, s, first, spec) * dk if spec.delta else read(qs) * dq
    if spec.erase == "channel":  # Then what the erase key reads is kept apart, since beta's gradient needs it.
        de, dk = dk, gl.zeros_like(dk)

    # Writes to the outgoing state: dw = 2^(G_end - G) E dS^T. The diagonal has no decay, so it stays out of dG.
    pin()
    dw, diagonal = to_end(gates, spec) * v.writes, (by_row(v.diagonal) * q_scale)[:, None]
    q, k = read(qs), read(ks)
    written = share_parts(k * w_norm * dw, spec.operand_parts)
    dw += q * diagonal
    dq, dk, dbeta = dq + k * (w_norm * diagonal), dk + dw * w_norm, block_sums(k * dw)
    if spec.l2norm and v.along_q is not None:
        dq, dk = across(dq, q, by_row(v.along_q), q_norm), across(dk, k, by_row(v.along_k), k_norm)

    # Pairs within the chunk. dG takes the products' own rounded operands, so that a pair's two ends cancel.
    step, last = gl.to_tensor(0), gl.min(c.closed_at.load(vector_layout(gl.num_warps())), 0)
    while condition(SIDE >> step // spec.operand_parts >= last, disable_licm=True):  # What is hoisted out is spilled.
        half, which = SIDE >> step // spec.operand_parts, step % spec.operand_parts
        pin()
        start, count = level_columns(by_row(c.closed_at), half)
        mask = columns_before(gl.minimum(start + count, t), gl.bfloat16, square)
        mask -= columns_before(start, gl.bfloat16, square)
        level_q = share(all_pairs.index(which).load(square) * mask, gl.bfloat16)
        level_k = share(transposed(all_pairs.index(which)).load(square) * mask, gl.bfloat16)
        rows, columns = level_factors(gap_to_anchor(gates, half, spec), t[:, None], half, spec)
        queries, k = share(stretched(read(qs) * rows, which, spec), gl.bfloat16), read(ks)
        keys = share(stretched(times_erase(k, x, s, first, spec) * rows, which, spec), gl.bfloat16)
        writes = share(stretched(k * columns * w_norm, which, spec), gl.bfloat16)
        publish(spec)
        dw = start_product(transposed(level_q), queries, spec)
        dw = product(transposed(level_k), keys, spec, dw) if spec.delta else finish((dw,), spec)[0]
        dG -= read(writes) * dw
        dw *= columns
        dk, dbeta = dk + dw * w_norm, dbeta + block_sums(read(ks) * dw)
        if spec.delta:
            by_q, by_k = finish((start_product(level_q, writes, spec), start_product(level_k, writes, spec)), spec)
        else:
            by_q = product(level_q, writes, spec)
        dG, dq = dG + read(queries) * by_q, dq + rows * by_q
        if spec.erase == "channel":
            dG, de = dG + read(keys) * by_k, de + rows * by_k
        elif spec.delta:
            dG, dk = dG + read(keys) * by_k, dk + rows * by_k
        step += 1
    if spec.l2norm and v.along_q is None:
        q, q_norm = read(qs), by_row(c.q_norm)
        dq = across(dq, q, gl.sum(dq * q, 1), q_norm)
        k, k_norm = read(ks), by_row(c.k_norm)
        dk = across(dk, k, gl.sum(dk * k, 1), k_norm)
    return Grads(dq, dk, de if spec.erase == "channel" else dbeta, dG, written, carried)


@gluon.jit
def store_beta_grads(out: InputGrads, s: Span, part: gl.tensor, c: Chunk, grads: Grads, spec: gl.constexpr) -> None:
    t, width = token_index(), grads.k.shape[1]
    dbeta = gl.convert_layout(gl.sum(grads.beta, 1), t.type.layout) * by_row(c.beta_slope)
    gl.store(out.beta + (s.first + t * spec.heads) * ((spec.K + width - 1) // width) + part, dbeta, t < s.length)


@gluon.jit
def sum_terms(ends: "tuple", grads: Grads, spec: gl.constexpr) -> gl.tensor:
    """dg, in lines. `ends` are dG's published parts."""
    lines: gl.constexpr = lines_layout(width_of(gl.num_warps()), gl.num_warps())
    earlier = weights_before(token_index(), gl.bfloat16)
    dg = finish((start_sums(1 - earlier, ends, spec, start_sums(earlier, grads.written, spec, None)),), spec)[0]
    return gl.convert_layout(dg, lines) + grads.carried.load(gl.SliceLayout(0, lines))[None, :]


@gluon.jit
def store_gate_grads(
    out: InputGrads, s: Span, first: gl.tensor, dg: gl.tensor, gates: "tuple", spec: gl.constexpr
) -> None:
    """`gates` are from `load_gates`, a second time, since there was no room to keep them."""
    raw, gate, live = gates
    _, by_raw, by_A_log = floored_gate(widen(raw), gate, live, spec)
    store_lines(out.g, s, first, dg * by_raw)
    if out.gate is not None:
        channels = first + column_index(columns_layout(gl.num_warps()), dg.shape[1])
        sums = out.gate + s.chunk * (2 * spec.K) + channels
        gl.store(sums, column_sums(dg * by_A_log), channels < spec.K)
        gl.store(sums + spec.K, column_sums(dg * by_raw), channels < spec.K)


@kernel("T", jit=gluon.jit)
def channel_grads(
    x: Inputs, p: Prepared, y: Scanned, out: InputGrads, table: gl.tensor, T: int, spec: gl.constexpr
) -> None:
    parts: gl.constexpr = spec.level_blocks
    s, part = locate_chunk(table, gl.program_id(0) // parts, T, spec), gl.program_id(0) % parts
    if s.length <= 0:
        return
    first = part * SIDE
    decay, loaded = load_decay(p, s, first, columns_layout(4), spec), load_chunk(x, p, s, first, spec)
    q, k = fetch(x.q, s, first, SIDE), fetch(x.k, s, first, SIDE)
    room = start_values(x, y, s, first, spec)
    c = activate(x, s, first, q, k, loaded, spec)
    grads = find_grads(x, s, first, c, value_products(room, x, y, s, first, spec), decay, spec)
    gates = load_gates(x, s, first, SIDE, spec)
    pin()
    store_block(out.q, s, first, grads.q)
    if spec.erase == "channel":
        store_lines(out.beta, s, first, read(k) * grads.beta)
        store_block(out.k, s, first, grads.k + times_erase(grads.beta, x, s, first, spec))
    else:
        store_block(out.k, s, first, grads.k)
    if spec.erase == "beta":
        store_beta_grads(out, s, part, c, grads, spec)
    ends = share_parts(grads.ends, 2)
    publish(spec)
    store_gate_grads(out, s, first, sum_terms(ends, grads, spec), gates, spec)
