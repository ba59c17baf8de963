"""The gradients of q, k, g and beta for a decay per channel, through the norms and the gate."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import condition

from fla.ops.kernels.activations import Inputs, activate_beta, floored_gate, load_beta
from fla.ops.kernels.decays import level_factors
from fla.ops.kernels.gluon.decays import from_start, gap_to_anchor, level_columns, portions, stretched, to_end
from fla.ops.kernels.gluon.grads import start_values, value_products
from fla.ops.kernels.gluon.moves import fetch, load_gates, pin, store_block, store_lines, times_erase
from fla.ops.kernels.gluon.products import finish, product, publish, start_product, transposed
from fla.ops.kernels.gluon.tiles import (
    COLUMNS,
    LINES,
    PRODUCT,
    SIDE,
    SWIZZLED,
    VECTOR,
    Shared,
    by_row,
    column_index,
    column_sums,
    columns_before,
    read,
    row_and_column,
    row_index,
    share,
    shelve,
    widen,
)
from fla.ops.kernels.grads import InputGrads, Scanned
from fla.ops.kernels.prepare import Prepared, load_norms
from fla.ops.kernels.tiles import locate_chunk, vector_at
from fla.runtime.compiler import kernel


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
        above = transposed(share(of_k[part], gl.bfloat16)).load(PRODUCT)
        tiles.index(part).store(gl.where(j < i, of_q[part], above))
    return tiles


@kernel("T", jit=gluon.jit)
def channel_grads(
    x: Inputs, p: Prepared, y: Scanned, out: InputGrads, table: gl.tensor, T: int, spec: gl.constexpr
) -> None:
    parts: gl.constexpr = spec.level_blocks
    s, part = locate_chunk(table, gl.program_id(0) // parts, T, spec), gl.program_id(0) % parts
    if s.length <= 0:
        return
    t, tokens = row_index(PRODUCT), gl.arange(0, SIDE, VECTOR)
    first = part * SIDE
    channels = first + column_index(COLUMNS)
    raw_gates, gate, live = load_gates(x, s, first, SIDE, spec)
    q_norm, k_norm = load_norms(p, s, tokens, spec)
    beta, decay = load_beta(x, s, tokens, spec), gl.load(p.decay + s.chunk * spec.padded_key + channels)
    closed_at = gl.load(vector_at(p.closed_at, s, part, parts, tokens)).to(gl.int32)
    qs, ks = fetch(x.q, s, first, SIDE), fetch(x.k, s, first, SIDE)
    room = start_values(x, y, s, first, spec)
    pin()
    gates = share(floored_gate(raw_gates, gate, live, spec)[0], gl.float16)
    beta, beta_slope = activate_beta(beta, spec)
    q_norm, k_norm, beta, beta_slope = shelve(q_norm), shelve(k_norm), shelve(beta), shelve(k_norm * beta_slope)
    closed_at = shelve(closed_at)
    v = value_products(room, x, y, s, first, spec)

    # The registers are all needed below, so whatever waits does so in shared memory.
    pin()
    q_norm, k_norm, beta = by_row(q_norm), by_row(k_norm), by_row(beta)
    q_scale, w_norm = q_norm * x.scale, (k_norm * beta)[:, None]
    all_pairs = share_pairs(v.q_pairs * q_scale[:, None], v.k_pairs * -k_norm[:, None], spec)
    carried = shelve(decay * v.carried)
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
    dq, dk, dbeta = dq + k * (w_norm * diagonal), dk + dw * w_norm, gl.sum(k * dw, 1)
    if spec.l2norm:
        dq -= q * (by_row(v.along_q) * q_norm * q_norm)[:, None]
        dk -= k * (by_row(v.along_k) * k_norm * k_norm)[:, None]

    # Pairs within the chunk. dG takes the products' own rounded operands, so that a pair's two ends cancel.
    step, last = gl.to_tensor(0), gl.min(closed_at.load(VECTOR), 0)
    while condition(SIDE >> step // spec.operand_parts >= last, disable_licm=True):  # What is hoisted out is spilled.
        half, which = SIDE >> step // spec.operand_parts, step % spec.operand_parts
        pin()
        start, count = level_columns(by_row(closed_at), half)
        mask = columns_before(gl.minimum(start + count, t), gl.bfloat16) - columns_before(start, gl.bfloat16)
        level_q = share(all_pairs.index(which).load(PRODUCT) * mask, gl.bfloat16)
        level_k = share(transposed(all_pairs.index(which)).load(PRODUCT) * mask, gl.bfloat16)
        rows, columns = level_factors(gap_to_anchor(gates, half, spec), t[:, None], half, spec)
        queries, k = share(stretched(read(qs) * rows, which, spec), gl.bfloat16), read(ks)
        keys = share(stretched(times_erase(k, x, s, first, spec) * rows, which, spec), gl.bfloat16)
        writes = share(stretched(k * columns * w_norm, which, spec), gl.bfloat16)
        publish(spec)
        dw = start_product(transposed(level_q), queries, spec)
        dw = product(transposed(level_k), keys, spec, dw) if spec.delta else finish((dw,), spec)[0]
        dG -= read(writes) * dw
        dw *= columns
        dk, dbeta = dk + dw * w_norm, dbeta + gl.sum(read(ks) * dw, 1)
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
    raw_gates, gate, live = load_gates(x, s, first, SIDE, spec)  # Again, since there was no room to keep them
    pin()
    store_block(out.q, s, first, dq)
    if spec.erase == "channel":
        store_lines(out.beta, s, first, read(ks) * de)
        dk += times_erase(de, x, s, first, spec)
    store_block(out.k, s, first, dk)
    if spec.erase == "beta":
        gl.store(out.beta + (s.first + t * spec.heads) * parts + part, dbeta * by_row(beta_slope), t < s.length)

    ends = share_parts(dG, 2)
    publish(spec)
    earlier = columns_before(t, gl.bfloat16)
    dg = finish((start_sums(1 - earlier, ends, spec, start_sums(earlier, written, spec, None)),), spec)[0]
    dg = gl.convert_layout(dg, LINES) + carried.load(gl.SliceLayout(0, LINES))[None, :]
    _, by_raw, by_A_log = floored_gate(raw_gates, gate, live, spec)
    store_lines(out.g, s, first, dg * by_raw)
    if out.gate is not None:
        sums = out.gate + s.chunk * (2 * spec.K) + channels
        gl.store(sums, column_sums(dg * by_A_log), channels < spec.K)
        gl.store(sums + spec.K, column_sums(dg * by_raw), channels < spec.K)
