"""The gradients of q, k, g and beta for a decay per channel, through the norms and the gate."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import condition

from fla.ops.kernels.activations import Inputs, activate_beta, floored_gate, load_gate, load_parameters
from fla.ops.kernels.decays import level_factors
from fla.ops.kernels.grads import InputGrads, Scanned
from fla.ops.kernels.hopper.decays import from_start, gap_to_anchor, level_columns, to_end
from fla.ops.kernels.hopper.grads import fetch_all, value_products
from fla.ops.kernels.hopper.tiles import (
    COLUMNS,
    LINES,
    PLAIN,
    PRODUCT,
    SIDE,
    VECTOR,
    column_index,
    column_sums,
    columns_before,
    finish,
    left,
    product,
    publish,
    read,
    row_index,
    share,
    start_product,
    store_block,
    token_indices,
    transposed,
    widen,
)
from fla.ops.kernels.prepare import Prepared, load_norms
from fla.ops.kernels.tiles import load_scalars, locate_chunk, store_tile, vector_at
from fla.runtime.compiler import kernel


@kernel("T", jit=gluon.jit)
def channel_grads(
    x: Inputs, p: Prepared, y: Scanned, out: InputGrads, table: gl.tensor, T: int, spec: gl.constexpr
) -> None:
    parts: gl.constexpr = spec.level_blocks
    s, part = locate_chunk(table, gl.program_id(0) // parts, T, spec), gl.program_id(0) % parts
    if s.length <= 0:
        return
    t, i, j = token_indices()
    lines, first = row_index(LINES)[:, None], part * SIDE
    d, channels = first + column_index(LINES)[None, :], first + column_index(COLUMNS)
    raw_gates, gate, live = load_gate(x, s, lines, d, spec)
    q_norm, k_norm = load_norms(p, s, t, spec)
    beta, decay = load_scalars(x.beta, s, t, spec), gl.load(p.decay + s.chunk * spec.K + channels)
    closed_at = gl.load(vector_at(p.closed_at, s, part, parts, t))
    all_closed_at = gl.load(vector_at(p.closed_at, s, part, parts, gl.arange(0, SIDE, VECTOR)))
    f = fetch_all(x, y, s, first, spec)
    gates = share(floored_gate(raw_gates, gate, live, spec)[0], gl.float16)
    beta, beta_slope = activate_beta(beta, spec)
    last = gl.min(all_closed_at.to(gl.int32), 0)
    v = value_products(f, spec)

    # The registers are all needed below, so whatever waits does so in shared memory.
    q_scale, w_norm = q_norm * x.scale, (k_norm * beta)[:, None]
    q_pairs = share(gl.where(j < i, v.q_pairs * q_scale[:, None], 0.0))
    k_pairs = share(gl.where(j < i, v.k_pairs * -k_norm[:, None], 0.0))
    kept_gates = share(raw_gates, raw_gates.dtype)
    carried = gl.allocate_shared_memory(gl.float32, [SIDE], PLAIN, decay * v.carried)

    # Reads of the incoming state: dq = 2^G scale dO S^T, dk = -2^G dV S^T
    factor = from_start(gates)
    dq, dk = factor * v.q_reads * q_scale[:, None], factor * v.k_reads * -k_norm[:, None]
    dG = read(f.q) * dq + read(f.k) * dk

    # Writes to the outgoing state: dw = 2^(G_end - G) E dS^T. The diagonal has no decay, so it stays out of dG.
    dw, diagonal = to_end(gates) * v.writes, (v.diagonal * q_scale)[:, None]
    q, k = read(f.q), read(f.k)
    written = share(k * w_norm * dw)
    dw += q * diagonal
    dq, dk, dbeta = dq + k * (w_norm * diagonal), dk + dw * w_norm, gl.sum(k * dw, 1)
    if spec.l2norm:
        dq -= q * (v.along_q * q_norm * q_norm)[:, None]
        dk -= k * (v.along_k * k_norm * k_norm)[:, None]

    # Pairs within the chunk. dG takes the products' own rounded operands, so that a pair's two ends cancel.
    half = gl.to_tensor(SIDE)
    while condition(half >= last, disable_licm=True):  # What is hoisted out of this loop is spilled.
        start, count = level_columns(closed_at.to(gl.int32), half)
        pairs = columns_before(start + count, gl.bfloat16) - columns_before(start, gl.bfloat16)
        level_q, level_k = share(q_pairs.load(PRODUCT) * pairs), share(k_pairs.load(PRODUCT) * pairs)
        rows, columns = level_factors(gap_to_anchor(gates, half, spec), i, half, spec)
        queries, k = share(read(f.q) * rows), read(f.k)
        keys, writes = share(k * rows), share(k * columns * w_norm)
        publish()
        dw = product(transposed(level_k), keys, start_product(transposed(level_q), queries))
        dG -= read(writes) * dw
        dw *= columns
        dk, dbeta = dk + dw * w_norm, dbeta + gl.sum(read(f.k) * dw, 1)
        by_q, by_k = finish((start_product(level_q, writes), start_product(level_k, writes)))
        dG, dq = dG + read(queries) * by_q, dq + rows * by_q
        dG, dk = dG + read(keys) * by_k, dk + rows * by_k
        half //= 2
    gate = load_parameters(x.gate, s.head, s.head * spec.K + d)  # Again, to free its registers in the loop
    store_block(out.q, s, first, dq)
    store_block(out.k, s, first, dk)
    gl.store(out.beta + (s.first + t * spec.heads) * parts + part, dbeta * k_norm * beta_slope, t < s.length)

    coarse, fine = share(dG), share(dG - widen(dG.to(gl.bfloat16)))
    publish()
    earlier = columns_before(t, gl.bfloat16)
    earlier, later = left(earlier), left(1 - earlier)
    dg = product(later, coarse, start_product(later, fine, start_product(earlier, written)))
    dg = gl.convert_layout(dg, LINES) + carried.load(gl.SliceLayout(0, LINES))[None, :]
    _, by_raw, by_A_log = floored_gate(kept_gates.load(LINES), gate, live, spec)
    store_tile(out.g, s, lines, d, dg * by_raw)
    if out.gate is not None:
        sums = out.gate + s.chunk * (2 * spec.K) + channels
        gl.store(sums, column_sums(dg * by_A_log))
        gl.store(sums + spec.K, column_sums(dg * by_raw))
