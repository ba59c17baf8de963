"""Prepare and the forward scan in one kernel, for one decay a head. Only a backward needs more than O to reach memory.

Eight warps scan a chunk while four prepare the next. Three more, one for each job, bring the keys with their gates,
bring the values, and send off the results.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import condition

from fla.ops.kernels.activations import Inputs, activate_beta, floored_gate, load_beta, load_gate
from fla.ops.kernels.configs import WIDE
from fla.ops.kernels.decays import head_sums
from fla.ops.kernels.gluon.fused.copies import (
    LONE,
    TILE,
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
)
from fla.ops.kernels.gluon.fused.runs import enter, leave
from fla.ops.kernels.gluon.inverse import invert
from fla.ops.kernels.gluon.pipeline import tile_at
from fla.ops.kernels.gluon.prepare import norm_of, pair_weights, start_pairs
from fla.ops.kernels.gluon.products import finish, publish, start_product, transposed
from fla.ops.kernels.gluon.tiles import (
    PLAIN,
    PRODUCT,
    SIDE,
    block_of,
    by_row,
    columns_of,
    new_tile,
    new_tiles,
    read,
    vector,
)
from fla.ops.kernels.prepare import Prepared, store_factors, store_norms
from fla.ops.kernels.schedule import Schedule, Work, count_runs, find_run
from fla.ops.kernels.tiles import Rows, States, advance
from fla.runtime.compiler import kernel
from fla.runtime.gluon import barrier

TO_QG, TO_KG, TO_WD, Q_NORM, K_NORM, W_NORM = map(gl.constexpr, range(6))
SUMS, FROM_START, TO_END, BETA = map(gl.constexpr, range(4))


class Tiles(NamedTuple):
    q: Any
    k: Any
    gates: Any
    v: Any  # And then O
    scores: Any
    inverse: Any
    factors: Any
    state: Any


class Signals(NamedTuple):
    keys_in: Any
    values_in: Any
    prepared: Any
    stored: Any  # The state is in its tile.
    kept: Any  # And has left it
    done: Any
    sent: Any


@gluon.jit
def step_forward(
    state: "tuple",
    step: gl.tensor,
    t: Tiles,
    signals: Signals,
    spec: gl.constexpr,
    HALF: gl.constexpr,
    STATES: gl.constexpr,
) -> tuple:
    q, k, f = tile_at(t.q, step), tile_at(t.k, step), tile_at(t.factors, step)
    v, predicted, recalled = transposed(block_of(tile_at(t.v, step), HALF)), None, None
    await_signal(signals.keys_in, step)
    for b in gl.static_range(2):  # The registers hold one rounded block at a time.
        rounded = state[b].to(spec.operand)
        if b == 1:
            decay = (
                tile_at(t.gates, step).slice(FROM_START * SIDE + SIDE - 1, 1).load(gl.SliceLayout(0, PRODUCT))[None, :]
            )
            decayed = state[0] * decay, state[1] * decay
        predicted = start_product(rounded, transposed(block_of(k, b)), spec, predicted)
        recalled = start_product(rounded, transposed(block_of(q, b)), spec, recalled)
        if STATES:
            if b == 0:
                await_room(signals.kept, step)
            block_of(t.state, b).slice(HALF * SIDE, SIDE).store(rounded)
            if b == 1:
                publish(spec)
                give(signals.stored, step)
        if b == 1:
            await_signal(signals.values_in, step)
            await_signal(signals.prepared, step)
        predicted, recalled = finish((predicted, recalled), spec)

    # E = Y (V - Kg S);  O = Qg S + Aqw E;  S = decay S + Wd^T E
    surprise = read(v) - predicted * columns_of(f, TO_KG, PRODUCT)
    errors = start_product(surprise, transposed(tile_at(t.inverse, step)), spec)
    recalled *= columns_of(f, TO_QG, PRODUCT)
    errors = finish((errors,), spec)[0]
    written = (errors * columns_of(f, TO_WD, PRODUCT)).to(spec.operand)
    o = start_product(errors, transposed(tile_at(t.scores, step)), spec, recalled)
    state = (
        start_product(written, block_of(k, 0), spec, decayed[0]),
        start_product(written, block_of(k, 1), spec, decayed[1]),
    )
    v.store(finish((o,), spec, but=2)[0].to(spec.operand))
    state = finish(state, spec)
    publish(spec)
    give(signals.done, step)
    return state


@gluon.jit
def scan_runs(
    work: Work,
    start: States,
    end: States,
    t: Tiles,
    signals: Signals,
    spec: gl.constexpr,
    HALF: gl.constexpr,
    STATES: gl.constexpr,
) -> None:
    step, index = gl.to_tensor(0), gl.to_tensor(0)
    while condition(index < count_runs(work), disable_licm=True):
        run = find_run(work, index, spec, BACK=False)
        state, last = enter(work, run, start, HALF * SIDE, spec), step + gl.cdiv(run.span.length, SIDE)
        while condition(step < last, disable_licm=True):
            state = step_forward(state, step, t, signals, spec, HALF, STATES)
            step += 1
        leave(work, find_run(work, index, spec, BACK=False), end, HALF * SIDE, state, spec)
        index += 1


@gluon.jit
def prepare_runs(work: Work, scale: gl.tensor, t: Tiles, signals: Signals, spec: gl.constexpr) -> None:
    step, last = gl.to_tensor(0), 0
    for index in range(count_runs(work)):
        last += gl.cdiv(find_run(work, index, spec, BACK=False).span.length, SIDE)
    while condition(step < last, disable_licm=True):
        q, k, g, f = tile_at(t.q, step), tile_at(t.k, step), tile_at(t.gates, step), tile_at(t.factors, step)
        await_signal(signals.keys_in, step)
        q_norm, k_norm, reads = norm_of(q, spec), norm_of(k, spec), by_row(vector(g, FROM_START))
        qk, kk = start_pairs(q, k, spec), start_pairs(k, k, spec)
        q_size, w_norm = q_norm * scale, k_norm * by_row(vector(g, BETA))
        factors = q_size * reads, k_norm * reads, w_norm * by_row(vector(g, TO_END)), q_norm, k_norm, w_norm
        await_room(signals.sent, step + signals.sent.shape[0] - t.scores.shape[0])
        for n in gl.static_range(len(factors)):
            vector(f, n).store(factors[n])
        qk, kk = finish((qk, kk), spec)
        weights = pair_weights(vector(g, SUMS), vector(f, W_NORM))
        tile_at(t.scores, step).store((qk * weights * q_size[:, None]).to(spec.operand))
        kk = kk * weights * k_norm[:, None]
        tile_at(t.inverse, step).store(invert(kk, spec).to(spec.operand))
        publish(spec)
        give(signals.prepared, step)
        step += 1


@gluon.jit
def bring_keys(
    work: Work, x: Inputs, Q: Described, K: Described, t: Tiles, signals: Signals, spec: gl.constexpr
) -> None:
    step, tokens = 0, gl.arange(0, SIDE, LONE)
    for index in range(count_runs(work)):
        span = find_run(work, index, spec, BACK=False).span
        for passed in range(gl.cdiv(span.length, SIDE)):
            s = advance(span, passed, spec)
            raw, gate, live = load_gate(x, s, tokens, None, spec)
            beta = load_beta(x, s, tokens, spec)
            await_room(signals.done, step + signals.done.shape[0] - t.k.shape[0])
            signal = expect(signals.keys_in, step, 2 * TILE)
            copy_in(tile_at(t.k, step), K, chunk_box(x.k, s), signal)
            copy_in(tile_at(t.q, step), Q, chunk_box(x.q, s), signal)
            sums, end = head_sums(floored_gate(raw, gate, live, spec)[0], tokens, spec)
            vectors = sums, gl.exp2(sums), gl.exp2(end - sums), activate_beta(beta, spec)[0]
            await_room(signals.sent, step + signals.sent.shape[0] - t.k.shape[0])
            for n in gl.static_range(len(vectors)):
                vector(tile_at(t.gates, step), n).store(vectors[n])
            barrier()
            give(signals.keys_in, step)
            step += 1


@gluon.jit
def bring_values(work: Work, v: Rows, V: Described, t: Tiles, signals: Signals, spec: gl.constexpr) -> None:
    step = 0
    for index in range(count_runs(work)):
        span = find_run(work, index, spec, BACK=False).span
        for passed in range(gl.cdiv(span.length, SIDE)):
            await_room(signals.sent, step + signals.sent.shape[0] - t.v.shape[0])
            copy_in(
                tile_at(t.v, step), V, chunk_box(v, advance(span, passed, spec)), expect(signals.values_in, step, TILE)
            )
            step += 1


@gluon.jit
def send_results(
    work: Work,
    p: Prepared,
    o: Rows,
    O: Described,
    S: Described,
    A: Described,
    Y: Described,
    t: Tiles,
    signals: Signals,
    spec: gl.constexpr,
) -> None:
    step, tokens = 0, gl.arange(0, SIDE, LONE)
    for index in range(count_runs(work)):
        span = find_run(work, index, spec, BACK=False).span
        for passed in range(gl.cdiv(span.length, SIDE)):
            s, f = advance(span, passed, spec), tile_at(t.factors, step)
            if Y is not None:
                await_signal(signals.prepared, step)
                copy_out(A, matrix_box(s), tile_at(t.scores, step))
                copy_out(Y, matrix_box(s), tile_at(t.inverse, step))
                factors = vector(f, TO_QG).load(LONE), vector(f, TO_KG).load(LONE), vector(f, TO_WD).load(LONE)
                store_factors(p, s, tokens, factors[0], factors[1], factors[2])
                decays = vector(tile_at(t.gates, step), FROM_START).load(LONE)
                gl.store(p.decay + s.chunk + 0 * tokens, decays, tokens == SIDE - 1)
                store_norms(p, s, tokens, vector(f, Q_NORM).load(LONE), vector(f, K_NORM).load(LONE))
            if S is not None:
                await_signal(signals.stored, step)
                copy_out(S, matrix_box(s), t.state)
                await_copies_out()
                give(signals.kept, step)
            await_signal(signals.done, step)
            copy_out(O, chunk_box(o, s), tile_at(t.v, step))
            await_copies_out()
            barrier()
            give(signals.sent, step)
            step += 1


@kernel("T", "size", "rows", jit=gluon.jit)
def head_forward(
    x: Inputs,
    p: Prepared,
    o: Rows,
    start: States,
    end: States,
    Q: Described,
    K: Described,
    V: Described,
    O: Described,
    S: Described,
    A: Described,
    Y: Described,
    schedule: Schedule,
    table: gl.tensor,
    T: int,
    size: int,
    rows: int,
    spec: gl.constexpr,
    KEYS: gl.constexpr,
    VALUES: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    """The names in capitals describe tensors to the copy engine."""
    work = Work(schedule, table, T, size, rows)
    t = Tiles(
        new_tiles(KEYS, WIDE, spec),
        new_tiles(KEYS, WIDE, spec),
        gl.allocate_shared_memory(gl.float32, [KEYS, 4 * SIDE], PLAIN),
        new_tiles(VALUES, WIDE, spec),
        new_tiles(2, SIDE, spec),
        new_tiles(2, SIDE, spec),
        gl.allocate_shared_memory(gl.float32, [2, 8 * SIDE], PLAIN),
        new_tile(8 if S is None else WIDE, SIDE if S is None else WIDE, spec),
    )
    signals = Signals(
        new_signals(KEYS, 2),
        new_signals(VALUES),
        new_signals(2),
        new_signals(1, 2),
        new_signals(1),
        new_signals(4, 2),
        new_signals(4),
    )
    states: gl.constexpr = S is not None
    gl.warp_specialize(
        [
            (scan_runs, (work, start, end, t, signals, spec, 0, states)),
            (scan_runs, (work, start, end, t, signals, spec, 1, states)),
            (prepare_runs, (work, x.scale, t, signals, spec)),
            (bring_keys, (work, x, Q, K, t, signals, spec)),
            (bring_values, (work, x.v, V, t, signals, spec)),
            (send_results, (work, p, o, O, S, A, Y, t, signals, spec)),
        ],
        [4, 4, 1, 1, 1],
        [176, REGISTERS, 40, 40, 40],
    )
