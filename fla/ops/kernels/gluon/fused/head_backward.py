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
from fla.ops.kernels.gluon.decays import decay_ratios, head_decays
from fla.ops.kernels.gluon.equations import weigh
from fla.ops.kernels.gluon.fused.copies import (
    LONE,
    TILE,
    Described,
    Descriptions,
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
    state_box,
    warm_part,
)
from fla.ops.kernels.gluon.fused.runs import enter, leave
from fla.ops.kernels.gluon.fused.step_back import STATE, Values, finish_back, start_back
from fla.ops.kernels.gluon.grads import across, start_pair_grads
from fla.ops.kernels.gluon.head_grads import store_gate_grads
from fla.ops.kernels.gluon.pipeline import tile_at
from fla.ops.kernels.gluon.products import finish, publish, start_product, transposed
from fla.ops.kernels.gluon.scan_back import from_end
from fla.ops.kernels.gluon.tiles import (
    PLAIN,
    SIDE,
    Shared,
    by_row,
    column_index,
    columns_of,
    keys_layout,
    new_tile,
    new_tiles,
    pairs_layout,
    read,
    row_index,
    rows_of,
    vector,
)
from fla.ops.kernels.grads import InputGrads
from fla.ops.kernels.prepare import Prepared, load_norms
from fla.ops.kernels.scan import ScanResults
from fla.ops.kernels.schedule import Schedule, Work, count_runs, find_run
from fla.ops.kernels.tiles import Rows, States, state_slot, store_scalars
from fla.runtime.compiler import kernel
from fla.runtime.gluon import barrier

KEYS, PAIRS = gl.constexpr(keys_layout(8)), gl.constexpr(pairs_layout(8))  # Each has a half for every four warps.
THREADS = gl.constexpr(
    gl.DistributedLinearLayout(
        [[8, 0, 0]],
        [[0, 0, 1], [0, 0, 2], [1, 0, 0], [2, 0, 0], [4, 0, 0]],
        [[16, 0, 0], [32, 0, 0], [0, 1, 0]],
        [],
        [64, 2, 4],
    )
)
MOVING = gl.constexpr(24)  # Registers a thread. With more, Triton 3.6 leaves the eight too few to overlap products.

# A chunk's vectors
TO_QG, TO_KG, TO_WD = map(gl.constexpr, range(3))
DECAY, SUMS, Q_SIZE, K_SIZE, BETA, TO_END, Q_SQUARE, BY_RAW, BY_A_LOG, BY_BETA = map(gl.constexpr, range(3, 13))


class Tiles(NamedTuple):
    q: Any  # This and k are rings of two, and end up holding their gradients.
    k: Any
    vectors: Any
    q_pairs: Any
    k_pairs: Any
    y: Values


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
def thread_sums(tile: gl.tensor) -> gl.tensor:
    """Of a row's entries in KEYS or PAIRS, as [rows, half, thread]."""
    sums = gl.sum(gl.sum(gl.reshape(tile, [SIDE, 2, tile.shape[1] // 16, 4, 2]), 4), 2)
    return gl.convert_layout(sums, THREADS, assert_trivial=True)


@gluon.jit
def put_halves(ring: Shared, step: gl.tensor, sums: gl.tensor) -> None:
    tile_at(ring, step).store(gl.reshape(gl.sum(sums, 2).trans(), [2 * SIDE]))


@gluon.jit
def total_of(ring: Shared, step: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    parts = tile_at(ring, step)
    total = vector(parts, 0).load(layout)
    for index in gl.static_range(1, parts.shape[0] // SIDE):
        total += vector(parts, index).load(layout)
    return total


@gluon.jit
def step_back(
    grad: gl.tensor, step: gl.tensor, t: Tiles, parts: Parts, signals: Signals, spec: gl.constexpr
) -> gl.tensor:
    q, k, f = tile_at(t.q, step), tile_at(t.k, step), tile_at(t.vectors, step)
    await_signal(signals.keys_in, step)
    grad, carried = start_back(grad, f.slice(DECAY * SIDE, 1).load(gl.SliceLayout(0, STATE)), k, t.y, spec)
    await_signal(signals.values_in, step)
    factors = vector(f, TO_QG), vector(f, TO_KG), vector(f, TO_WD)
    grad = finish_back(grad, carried, q, k, factors, t.y, tile_at(parts.carried, step), spec)
    qk, kk = start_product(q, transposed(k), spec), start_product(k, transposed(k), spec)
    publish(spec)
    give(signals.scanned, step)

    # The pairs within the chunk. Their two ends take the same numbers, so that those cancel in dg.
    q_pairs, k_pairs = start_pair_grads(t.y.do, t.y.dv, t.y.v, spec)
    dq = start_product(t.y.do, t.y.state, spec)
    i, j = row_index(PAIRS)[:, None], column_index(PAIRS)[None, :]
    between = decay_ratios(vector(f, SUMS)) * columns_of(f, K_SIZE, PAIRS)
    grad, qk, kk, q_pairs, k_pairs = finish((grad, qk, kk, q_pairs, k_pairs), spec, but=1)
    along_k = thread_sums(gl.where(i == j, k_pairs, 0.0))  # What a token's write adds to k.dk is dV.E.
    q_pairs = gl.where(j <= i, weigh(q_pairs, between, vector(f, Q_SIZE)), 0.0)
    k_pairs = gl.where(j < i, weigh(k_pairs, between, vector(f, K_SIZE), MINUS=True), 0.0)
    beta = columns_of(f, BETA, PAIRS)
    t.q_pairs.store((q_pairs * beta).to(spec.operand))
    t.k_pairs.store((k_pairs * beta).to(spec.operand))
    by_q, by_k = q_pairs * qk, k_pairs * kk
    dk = start_product(t.y.dv, t.y.state, spec)
    pairs = gl.where(j < i, by_q + by_k, 0.0)
    put_halves(parts.own, step, thread_sums(gl.where(i == j, by_q, 0.0)))
    tile_at(parts.writes, step).store(gl.reshape(gl.sum(gl.reshape(pairs, [4, 16, SIDE]), 1), [4 * SIDE]))
    along_q, along_k, reads = thread_sums(by_q * beta), along_k + thread_sums(by_k * beta), thread_sums(pairs * beta)

    # The incoming state's reads, and the writes to the outgoing one
    dw = start_product(t.y.v, t.y.state_grad, spec)
    dq = finish((dq,), spec, but=2)[0] * rows_of(f, TO_QG, KEYS)
    q_reads = thread_sums(dq * read(q))
    dk = finish((dk,), spec, but=1)[0] * -rows_of(f, TO_KG, KEYS)
    keys = read(k)
    k_reads = thread_sums(dk * keys)
    put_halves(parts.reads, step, reads + q_reads + k_reads)
    if spec.l2norm:
        put_halves(parts.along_q, step, along_q + q_reads)
        put_halves(parts.along_k, step, along_k + k_reads)
    dw = finish((dw,), spec)[0]
    publish(spec)
    give(signals.summed, step)
    dq = start_product(t.q_pairs, k, spec, dq)
    dk = start_product(t.k_pairs, k, spec, dk + dw * rows_of(f, TO_WD, KEYS))
    dk = start_product(transposed(t.q_pairs), q, spec, start_product(transposed(t.k_pairs), k, spec, dk))
    put_halves(parts.written, step, thread_sums(dw * keys))
    dq = finish((dq,), spec, but=3)[0]
    if spec.l2norm:
        along_q = total_of(parts.along_q, step, gl.SliceLayout(1, KEYS))[:, None] * rows_of(f, Q_SQUARE, KEYS)
        dq -= read(q) * along_q
    dq = dq.to(spec.operand)
    dk = finish((dk,), spec)[0]
    if spec.l2norm:
        k_size = by_row(vector(f, K_SIZE))
        dk = across(dk, keys, total_of(parts.along_k, step, gl.SliceLayout(1, KEYS)), k_size)
    barrier()
    q.store(dq)
    k.store(dk.to(spec.operand))
    publish(spec)
    give(signals.done, step)
    return grad


@gluon.jit
def differentiate(
    work: Work, start: States, end: States, t: Tiles, parts: Parts, signals: Signals, spec: gl.constexpr
) -> None:
    step, index = gl.to_tensor(0), gl.to_tensor(0)
    while condition(index < count_runs(work), disable_licm=True):
        run = find_run(work, index, spec, BACK=True)
        grad, last = enter(work, run, start, 0, spec)[0], step + gl.cdiv(run.span.length, SIDE)
        while condition(step < last, disable_licm=True):
            grad = step_back(grad, step, t, parts, signals, spec)
            step += 1
        leave(work, find_run(work, index, spec, BACK=True), end, 0, (grad,), spec)
        index += 1


@gluon.jit
def bring_keys(
    work: Work,
    x: Inputs,
    p: Prepared,
    scanned: ScanResults,
    d: Descriptions,
    t: Tiles,
    signals: Signals,
    spec: gl.constexpr,
) -> None:
    step, tokens = 0, gl.arange(0, SIDE, LONE)
    for index in range(count_runs(work)):
        span = find_run(work, index, spec, BACK=True).span
        for passed in range(gl.cdiv(span.length, SIDE)):
            s, f = from_end(span, passed, spec), tile_at(t.vectors, step)
            raw, gate, live = load_gate(x, s, tokens, None, spec, PAST_L1=True)
            q_norm, k_norm = load_norms(p, s, tokens, spec)
            beta, beta_slope = activate_beta(load_beta(x, s, tokens, spec, PAST_L1=True), spec)
            await_room(signals.sent, step)
            signal = expect(signals.keys_in, step, 2 * TILE)
            copy_in(tile_at(t.k, step), d.k, chunk_box(x.k, s), signal)
            copy_in(tile_at(t.q, step), d.q, chunk_box(x.q, s), signal)
            g, by_raw, by_A_log = floored_gate(raw, gate, live, spec)
            sums, end = head_sums(g, tokens, spec)
            reads, writes = head_decays(sums, end)
            q_size, zero = q_norm * x.scale, 0 * q_norm
            vectors = (
                q_size * reads,
                k_norm * reads,
                k_norm * beta * writes,  # In the forward's order, since the run-ups take its bits
                zero + gl.exp2(end),
                sums,
                q_size,
                k_norm,
                beta,
                k_norm * writes,
                q_norm * q_norm,
                zero + by_raw,
                zero + by_A_log,
                zero + beta_slope,
            )
            for n in gl.static_range(len(vectors)):
                vector(f, n).store(vectors[n])
            barrier()
            give(signals.keys_in, step)
            warm_part(scanned.states, state_slot(s, spec, scanned.compact)[0], spec.V * spec.K, WIDE * WIDE)
            step += 1


@gluon.jit
def bring_values(
    work: Work,
    v: Rows,
    do: Rows,
    scanned: ScanResults,
    d: Descriptions,
    t: Tiles,
    signals: Signals,
    spec: gl.constexpr,
) -> None:
    step = 0
    for index in range(count_runs(work)):
        span = find_run(work, index, spec, BACK=True).span
        for passed in range(gl.cdiv(span.length, SIDE)):
            s, signal = from_end(span, passed, spec), expect(signals.values_in, step, 5 * TILE)
            copy_in(t.y.scores, d.scores, matrix_box(s), signal)
            copy_in(t.y.inverse, d.inverse, matrix_box(s), signal)
            await_copies_out()
            await_room(signals.summed, step)
            copy_in(t.y.do, d.o, chunk_box(do, s), signal)
            copy_in(t.y.state, d.states, state_box(s, spec, scanned.compact), signal)
            copy_in(t.y.v, d.v, chunk_box(v, s), signal)
            await_signal(signals.scanned, step)
            copy_out(d.dv, chunk_box(scanned.tokens, s), t.y.dv)
            step += 1
    await_copies_out()


@gluon.jit
def send_grads(
    work: Work,
    out: InputGrads,
    d: Descriptions,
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
            copy_out(d.dq, chunk_box(out.q, s), tile_at(t.q, step))
            copy_out(d.dk, chunk_box(out.k, s), tile_at(t.k, step))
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
def head_backward(
    x: Inputs,
    p: Prepared,
    do: Rows,
    start: States,
    scanned: ScanResults,
    out: InputGrads,
    Q: Described,
    K: Described,
    V: Described,
    DO: Described,
    S: Described,
    A: Described,
    Y: Described,
    DQ: Described,
    DK: Described,
    DV: Described,
    schedule: Schedule,
    table: gl.tensor,
    T: int,
    size: int,
    rows: int,
    spec: gl.constexpr,
) -> None:
    work, d = Work(schedule, table, T, size, rows), Descriptions(Q, K, V, DO, S, A, Y, DQ, DK, DV)
    y = Values(
        new_tile(SIDE, WIDE, spec),
        new_tile(SIDE, WIDE, spec),
        new_tile(SIDE, WIDE, spec),
        new_tile(WIDE, WIDE, spec),
        new_tile(WIDE, WIDE, spec),
        new_tile(SIDE, SIDE, spec),
        new_tile(SIDE, SIDE, spec),
    )
    q, k = new_tiles(2, WIDE, spec), new_tiles(2, WIDE, spec)
    t = Tiles(q, k, new_vectors(16 * SIDE), new_tile(SIDE, SIDE, spec), new_tile(SIDE, SIDE, spec), y)
    parts = Parts(
        new_vectors(WIDE),
        new_vectors(2 * SIDE),
        new_vectors(2 * SIDE),
        new_vectors(2 * SIDE),
        new_vectors(2 * SIDE),
        new_vectors(4 * SIDE),
        new_vectors(2 * SIDE),
    )
    signals = Signals(new_signals(2, 2), new_signals(1), new_signals(1), new_signals(1), new_signals(2), new_signals(2))
    gl.warp_specialize(
        [
            (differentiate, (work, start, scanned.end, t, parts, signals, spec)),
            (bring_keys, (work, x, p, scanned, d, t, signals, spec)),
            (bring_values, (work, x.v, do, scanned, d, t, signals, spec)),
            (send_grads, (work, out, d, t, parts, signals, spec)),
        ],
        [1, 1, 1],
        [MOVING, MOVING, MOVING],
    )
