"""The backward scan and all gradients in one kernel, for one decay a head. Neither dS nor E reaches memory.

Eight warps do the arithmetic. Three more, one for each job, bring the keys with their vectors, bring the values, and
send off the results. So the eight never wait for global memory, as a fence would make them.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import condition

from fla.ops.kernels.activations import Inputs, activate_beta, floored_gate, load_beta, load_gate
from fla.ops.kernels.configs import WIDE
from fla.ops.kernels.decays import head_sums
from fla.ops.kernels.gluon.copies import (
    Described,
    await_copies_out,
    await_room,
    await_signal,
    chunk_box,
    copy_in,
    copy_out,
    expect,
    give,
    matrix_box,
    new_signals,
    warm_cache,
)
from fla.ops.kernels.gluon.head_grads import store_gate_grads
from fla.ops.kernels.gluon.moves import afresh
from fla.ops.kernels.gluon.pipeline import tile_at
from fla.ops.kernels.gluon.products import finish, publish, start_product, transposed
from fla.ops.kernels.gluon.runs import enter, leave
from fla.ops.kernels.gluon.scan_back import from_end
from fla.ops.kernels.gluon.tiles import (
    LONE,
    PLAIN,
    PRODUCT,
    SIDE,
    SWIZZLED,
    Shared,
    block_of,
    by_row,
    new_tiles,
    product_layout,
    read,
    row_and_column,
)
from fla.ops.kernels.grads import InputGrads
from fla.ops.kernels.prepare import Prepared, load_norms
from fla.ops.kernels.schedule import Schedule, Work, count_runs, find_run
from fla.ops.kernels.tiles import Rows, States, row_start, store_scalars
from fla.runtime.compiler import kernel
from fla.runtime.gluon import barrier

STATE = gl.constexpr(product_layout(WIDE, WIDE, 8))
VALUES = gl.constexpr(product_layout(WIDE, SIDE, 8))  # A column for each token
KEYS = gl.constexpr(product_layout(SIDE, WIDE, 8))  # This and the next have a half for each four warps.
PAIRS = gl.constexpr(product_layout(SIDE, SIDE, 8))
TILE = gl.constexpr(SIDE * WIDE)

# A chunk's vectors
TO_QG, TO_KG, TO_WD, DECAY, SUMS, Q_SIZE, K_SIZE, BETA, TO_END, Q_SQUARE, BY_RAW, BY_A_LOG, BY_BETA = map(
    gl.constexpr, range(13)
)


class Tiles(NamedTuple):
    q: Any  # This and k are rings of two, and end up holding their gradients.
    k: Any
    vectors: Any
    do: Any
    v: Any  # And then E
    dv: Any
    state: Any
    state_grad: Any
    scores: Any
    inverse: Any
    q_pairs: Any
    k_pairs: Any


class Parts(NamedTuple):
    """Rings of sums that the warps leave in parts. Those that dbeta needs lack beta, which may be 0."""

    carried: Any  # S.dS
    along_q: Any  # q.dq
    along_k: Any
    reads: Any  # What a token reads of earlier ones, and of the incoming state
    own: Any  # Of itself
    writes: Any  # What later tokens read of it
    written: Any  # And what the outgoing state does


class Signals(NamedTuple):
    keys_in: Any
    values_in: Any
    scanned: Any  # dV is ready, and the scores and the inverse are free.
    summed: Any  # All products over the values are done.
    done: Any
    sent: Any


@gluon.jit
def new_vectors(size: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(gl.float32, [2, size], PLAIN)


@gluon.jit
def new_tile(rows: gl.constexpr, columns: gl.constexpr, spec: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(spec.operand, [rows, columns], SWIZZLED)


@gluon.jit
def vector(vectors: Shared, index: gl.constexpr) -> Shared:
    return vectors.slice(index * SIDE, SIDE)


@gluon.jit
def rows_of(vectors: Shared, index: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    return vector(vectors, index).load(gl.SliceLayout(1, layout))[:, None]


@gluon.jit
def columns_of(vectors: Shared, index: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    return vector(vectors, index).load(gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def put(ring: Shared, step: gl.tensor, sums: gl.tensor, HALF: gl.constexpr) -> None:
    tile_at(ring, step).slice(HALF * sums.shape[0], sums.shape[0]).store(sums)


@gluon.jit
def total_of(ring: Shared, step: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    parts = tile_at(ring, step)
    total = vector(parts, 0).load(layout)
    for index in gl.static_range(1, parts.shape[0] // SIDE):
        total += vector(parts, index).load(layout)
    return total


@gluon.jit
def step_back(
    grad: "tuple", step: gl.tensor, t: Tiles, parts: Parts, signals: Signals, spec: gl.constexpr, HALF: gl.constexpr
) -> tuple:
    q, k, f = tile_at(t.q, step), tile_at(t.k, step), tile_at(t.vectors, step)
    do, v = transposed(block_of(t.do, HALF)), transposed(block_of(t.v, HALF))
    state = block_of(t.state, 0).slice(HALF * SIDE, SIDE), block_of(t.state, 1).slice(HALF * SIDE, SIDE)

    # E = Y (V - Kg S);  dV = Y^T (Aqw^T dO + Wd dS);  dS = decay dS + Qg^T dO - Kg^T dV
    rounded = grad[0].to(spec.operand), grad[1].to(spec.operand)
    await_signal(signals.keys_in, step)
    decay = f.slice(DECAY * SIDE, 1).load(gl.SliceLayout(0, PRODUCT))[None, :]
    grad, carried, predicted = (grad[0] * decay, grad[1] * decay), None, None
    for b in gl.static_range(2):
        carried = start_product(rounded[b], transposed(block_of(k, b)), spec, carried)
    for b in gl.static_range(2):
        block_of(t.state_grad, b).slice(HALF * SIDE, SIDE).store(rounded[b])
    await_signal(signals.values_in, step)
    carried = finish((carried,), spec)[0]
    total = start_product(do, t.scores, spec, carried * columns_of(f, TO_WD, PRODUCT))
    for b in gl.static_range(2):
        predicted = start_product(state[b], transposed(block_of(k, b)), spec, predicted)
    put(parts.carried, step, gl.sum(grad[0] * read(state[0]), 1) + gl.sum(grad[1] * read(state[1]), 1), HALF)
    read_grads = (read(do) * columns_of(f, TO_QG, PRODUCT)).to(spec.operand)
    low, high = (
        start_product(read_grads, block_of(q, 0), spec, grad[0]),
        start_product(read_grads, block_of(q, 1), spec, grad[1]),
    )
    total, predicted = finish((total, predicted), spec, but=2)
    surprise = (read(v) - predicted * columns_of(f, TO_KG, PRODUCT)).to(spec.operand)
    dv = start_product(total, t.inverse, spec)
    errors = start_product(surprise, transposed(t.inverse), spec)
    low, high, dv = finish((low, high, dv), spec, but=1)
    erased = (dv * -columns_of(f, TO_KG, PRODUCT)).to(spec.operand)
    low, high = start_product(erased, block_of(k, 0), spec, low), start_product(erased, block_of(k, 1), spec, high)
    transposed(block_of(t.dv, HALF)).store(dv.to(spec.operand))
    v.store(finish((errors,), spec, but=2)[0].to(spec.operand))
    step = afresh(step)
    q, k, f = tile_at(t.q, step), tile_at(t.k, step), tile_at(t.vectors, step)
    products = start_product(k if HALF else q, transposed(k), spec)
    publish(spec)
    give(signals.scanned, step)

    # The pairs within the chunk: one half takes q's, and the other k's. A pair's two ends cancel in dg.
    i, j = row_and_column()
    size = -rows_of(f, K_SIZE, PRODUCT) if HALF else rows_of(f, Q_SIZE, PRODUCT)
    await_signal(signals.scanned, step)
    pairs = start_product(t.dv if HALF else t.do, transposed(t.v), spec)
    low, high, products, pairs = finish((low, high, products, pairs), spec)
    if HALF:
        along = gl.sum(gl.where(i == j, pairs, 0.0), 1)  # What a token's write adds to k.dk is dV.E.
    between = gl.exp2(rows_of(f, SUMS, PRODUCT) - columns_of(f, SUMS, PRODUCT)) * columns_of(f, K_SIZE, PRODUCT)
    pairs = gl.where(j + HALF <= i, pairs * between * size, 0.0)
    beta = columns_of(f, BETA, PRODUCT)
    (t.k_pairs if HALF else t.q_pairs).store((pairs * beta).to(spec.operand))
    pairs *= products
    dq = start_product(t.do, block_of(t.state, HALF), spec)
    if not HALF:
        along = gl.sum(gl.where(i == j, pairs, 0.0), 1)
        put(parts.own, step, along, 0)
        along *= by_row(vector(f, BETA))
        pairs = gl.where(i == j, 0.0, pairs)
    put(parts.writes, step, gl.reshape(gl.sum(gl.reshape(pairs, [4, 16, SIDE]), 1), [4 * SIDE]), HALF)
    reads = gl.sum(pairs * beta, 1)
    along += reads

    # The incoming state's reads, and the writes to the outgoing one
    step = afresh(step)
    q, k, f = tile_at(t.q, step), tile_at(t.k, step), tile_at(t.vectors, step)
    q, k = block_of(q, HALF), block_of(k, HALF)
    dk = start_product(t.dv, block_of(t.state, HALF), spec)
    dw = start_product(t.v, block_of(t.state_grad, HALF), spec)
    dq = finish((dq,), spec, but=2)[0] * rows_of(f, TO_QG, PRODUCT)
    q_reads = gl.sum(dq * read(q), 1)
    dk = finish((dk,), spec, but=1)[0] * -rows_of(f, TO_KG, PRODUCT)
    keys = read(k)
    k_reads = gl.sum(dk * keys, 1)
    put(parts.reads, step, reads + q_reads + k_reads, HALF)
    if spec.l2norm:
        put(parts.along_q, step, q_reads if HALF else q_reads + along, HALF)
        put(parts.along_k, step, k_reads + along if HALF else k_reads, HALF)
    dw = finish((dw,), spec)[0]
    publish(spec)
    give(signals.summed, step)
    put(parts.written, step, gl.sum(dw * read(k), 1), HALF)
    dk += dw * rows_of(f, TO_WD, PRODUCT)
    await_signal(signals.summed, step)
    dq, dk = start_product(t.q_pairs, k, spec, dq), start_product(t.k_pairs, k, spec, dk)
    dk = start_product(transposed(t.q_pairs), q, spec, start_product(transposed(t.k_pairs), k, spec, dk))
    dq = finish((dq,), spec, but=3)[0]
    if spec.l2norm:
        along_q = total_of(parts.along_q, step, gl.SliceLayout(1, PRODUCT))[:, None] * rows_of(f, Q_SQUARE, PRODUCT)
        dq -= read(q) * along_q
    dq = dq.to(spec.operand)
    dk = finish((dk,), spec)[0]
    if spec.l2norm:
        k_size = rows_of(f, K_SIZE, PRODUCT)
        dk -= read(k) * (total_of(parts.along_k, step, gl.SliceLayout(1, PRODUCT))[:, None] * k_size * k_size)
    barrier()
    q.store(dq)
    k.store(dk.to(spec.operand))
    publish(spec)
    give(signals.done, step)
    return low, high


@gluon.jit
def differentiate(
    work: Work,
    start: States,
    end: States,
    t: Tiles,
    parts: Parts,
    signals: Signals,
    spec: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    step, index = gl.to_tensor(0), gl.to_tensor(0)
    while condition(index < count_runs(work), disable_licm=True):
        run = find_run(work, index, spec, BACK=True)
        grad, last = enter(work, run, start, HALF * SIDE, spec), step + gl.cdiv(run.span.length, SIDE)
        while condition(step < last, disable_licm=True):
            grad = step_back(grad, step, t, parts, signals, spec, HALF)
            step += 1
        leave(work, find_run(work, index, spec, BACK=True), end, HALF * SIDE, grad, spec)
        index += 1


@gluon.jit
def bring_keys(
    work: Work,
    x: Inputs,
    p: Prepared,
    do: Rows,
    states: gl.tensor,
    Q: Described,
    K: Described,
    t: Tiles,
    signals: Signals,
    spec: gl.constexpr,
    WARM: gl.constexpr,
) -> None:
    step, tokens = 0, gl.arange(0, SIDE, LONE)
    for index in range(count_runs(work)):
        span = find_run(work, index, spec, BACK=True).span
        for passed in range(gl.cdiv(span.length, SIDE)):
            s, f = from_end(span, passed, spec), tile_at(t.vectors, step)
            raw, gate, live = load_gate(x, s, tokens, None, spec)
            q_norm, k_norm = load_norms(p, s, tokens, spec)
            beta, beta_slope = activate_beta(load_beta(x, s, tokens, spec), spec)
            await_room(signals.sent, step)
            signal = expect(signals.keys_in, step, 2 * TILE)
            copy_in(tile_at(t.k, step), K, chunk_box(x.k, s), signal)
            copy_in(tile_at(t.q, step), Q, chunk_box(x.q, s), signal)
            g, by_raw, by_A_log = floored_gate(raw, gate, live, spec)
            sums, end = head_sums(g, tokens, spec)
            reads, writes, q_size, zero = gl.exp2(sums), gl.exp2(end - sums) * k_norm, q_norm * x.scale, 0 * q_norm
            vectors = (
                q_size * reads,
                k_norm * reads,
                writes * beta,
                zero + gl.exp2(end),
                sums,
                q_size,
                k_norm,
                beta,
                writes,
                q_norm * q_norm,
                zero + by_raw,
                zero + by_A_log,
                zero + beta_slope,
            )
            for n in gl.static_range(len(vectors)):
                vector(f, n).store(vectors[n])
            barrier()
            give(signals.keys_in, step)
            if WARM == 1:
                present = gl.minimum(tokens, s.length - 1)
                warm_cache(row_start(do, s.batch, s.head, s.start) + present * do.token, 2 * spec.V)
                warm_cache(row_start(x.v, s.batch, s.head, s.start) + present * x.v.token, 2 * spec.V)
            if WARM > 0:
                part = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
                warm_cache(states + (s.chunk * 32 + part) * (spec.V * spec.K // 32), spec.V * spec.K // 16)
            step += 1


@gluon.jit
def bring_values(
    work: Work,
    v: Rows,
    do: Rows,
    dv: Rows,
    V: Described,
    DO: Described,
    DV: Described,
    S: Described,
    A: Described,
    Y: Described,
    t: Tiles,
    signals: Signals,
    spec: gl.constexpr,
) -> None:
    step = 0
    for index in range(count_runs(work)):
        span = find_run(work, index, spec, BACK=True).span
        for passed in range(gl.cdiv(span.length, SIDE)):
            s, signal = from_end(span, passed, spec), expect(signals.values_in, step, 5 * TILE)
            copy_in(t.scores, A, matrix_box(s), signal)
            copy_in(t.inverse, Y, matrix_box(s), signal)
            await_copies_out()
            await_room(signals.summed, step)
            copy_in(t.do, DO, chunk_box(do, s), signal)
            copy_in(t.state, S, matrix_box(s), signal)
            copy_in(t.v, V, chunk_box(v, s), signal)
            await_signal(signals.scanned, step)
            copy_out(DV, chunk_box(dv, s), t.dv)
            step += 1
    await_copies_out()


@gluon.jit
def send_grads(
    work: Work,
    out: InputGrads,
    DQ: Described,
    DK: Described,
    t: Tiles,
    parts: Parts,
    signals: Signals,
    spec: gl.constexpr,
) -> None:
    step, tokens = 0, gl.arange(0, SIDE, LONE)
    for index in range(count_runs(work)):
        span = find_run(work, index, spec, BACK=True).span
        for passed in range(gl.cdiv(span.length, SIDE)):
            s, f = from_end(span, passed, spec), tile_at(t.vectors, step)
            await_signal(signals.done, step)
            copy_out(DQ, chunk_box(out.q, s), tile_at(t.q, step))
            copy_out(DK, chunk_box(out.k, s), tile_at(t.k, step))
            beta, writes = vector(f, BETA).load(LONE), total_of(parts.writes, step, LONE)
            written = total_of(parts.written, step, LONE) * vector(f, TO_END).load(LONE)
            dbeta = (writes + total_of(parts.own, step, LONE) + written) * vector(f, BY_BETA).load(LONE)
            store_scalars(out.beta, s, tokens, dbeta, spec)
            dG = total_of(parts.reads, step, LONE) - beta * writes
            carried = gl.sum(total_of(parts.carried, step, LONE), 0)
            slopes = vector(f, BY_RAW).load(LONE), vector(f, BY_A_LOG).load(LONE)
            store_gate_grads(out, s, tokens, dG, beta * written, carried, slopes, 0, 1, spec)
            await_copies_out()
            barrier()
            give(signals.sent, step)
            step += 1


@kernel("T", "size", "rows", jit=gluon.jit)
def fused_backward2(
    x: Inputs,
    p: Prepared,
    do: Rows,
    dv: Rows,
    states: gl.tensor,
    start: States,
    end: States,
    out: InputGrads,
    Q: Described,
    K: Described,
    V: Described,
    DO: Described,
    DQ: Described,
    DK: Described,
    DV: Described,
    S: Described,
    A: Described,
    Y: Described,
    schedule: Schedule,
    table: gl.tensor,
    T: int,
    size: int,
    rows: int,
    spec: gl.constexpr,
    WARM: gl.constexpr,
) -> None:
    """The names in capitals describe tensors to the copy engine."""
    work = Work(schedule, table, T, size, rows)
    t = Tiles(
        new_tiles(2, WIDE, spec),
        new_tiles(2, WIDE, spec),
        new_vectors(16 * SIDE),
        new_tile(SIDE, WIDE, spec),
        new_tile(SIDE, WIDE, spec),
        new_tile(SIDE, WIDE, spec),
        new_tile(WIDE, WIDE, spec),
        new_tile(WIDE, WIDE, spec),
        new_tile(SIDE, SIDE, spec),
        new_tile(SIDE, SIDE, spec),
        new_tile(SIDE, SIDE, spec),
        new_tile(SIDE, SIDE, spec),
    )
    parts = Parts(
        new_vectors(WIDE),
        new_vectors(2 * SIDE),
        new_vectors(2 * SIDE),
        new_vectors(2 * SIDE),
        new_vectors(SIDE),
        new_vectors(8 * SIDE),
        new_vectors(2 * SIDE),
    )
    signals = Signals(
        new_signals(2, 2), new_signals(1), new_signals(1, 2), new_signals(1, 2), new_signals(2, 2), new_signals(2)
    )
    gl.warp_specialize(
        [
            (differentiate, (work, start, end, t, parts, signals, spec, 0)),
            (differentiate, (work, start, end, t, parts, signals, spec, 1)),
            (bring_keys, (work, x, p, do, states, Q, K, t, signals, spec, WARM)),
            (bring_values, (work, x.v, do, dv, V, DO, DV, S, A, Y, t, signals, spec)),
            (send_grads, (work, out, DQ, DK, t, parts, signals, spec)),
        ],
        [4, 1, 1, 1],
        [232, 40, 40, 40],
    )
