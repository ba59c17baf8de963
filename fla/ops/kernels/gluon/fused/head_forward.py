"""Prepare and the forward scan in one kernel, for one decay a head. Only a backward needs more than O to reach memory.

Eight warps scan a chunk, half of the values in each four, while four more find the next chunk's Aqw and Y. Three more,
one for each job, bring the keys with their gates, bring the values, and send off the results.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import condition

from fla.ops.kernels.activations import Inputs, activate_beta, floored_gate, load_beta, load_gate
from fla.ops.kernels.configs import WIDE
from fla.ops.kernels.decays import head_sums
from fla.ops.kernels.gluon.decays import head_decays
from fla.ops.kernels.gluon.equations import scaled, surprise_of, weigh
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
    new_tile,
    new_tiles,
    read,
    vector,
)
from fla.ops.kernels.prepare import Prepared, store_factors, store_norms
from fla.ops.kernels.scan import ScanResults
from fla.ops.kernels.schedule import Schedule, Work, count_chunks, count_runs, find_run
from fla.ops.kernels.tiles import Rows, States, advance
from fla.runtime.compiler import kernel
from fla.runtime.gluon import barrier

KEYS = gl.constexpr(3)  # Chunks of q and k: one on its way, one being prepared, and one being scanned
SCANNING, PREPARING, MOVING = map(gl.constexpr, (184, 120, 24))  # Registers a thread

# A chunk's vectors
SUMS, FROM_START, TO_END, BETA, Q_NORM, K_NORM, W_NORM, TO_QG, TO_KG, TO_WD = map(gl.constexpr, range(10))


class Tiles(NamedTuple):
    q: Any
    k: Any
    vectors: Any
    v: Any  # And then O
    scores: Any
    inverse: Any
    state: Any


class Signals(NamedTuple):
    keys_in: Any
    values_in: Any
    normed: Any
    prepared: Any
    stored: Any  # The state is in its tile.
    kept: Any  # And has left it
    done: Any
    sent: Any


@gluon.jit
def find_factors(
    step: gl.tensor, scale: gl.tensor, t: Tiles, signals: Signals, spec: gl.constexpr, HALF: gl.constexpr
) -> None:
    """The scanning warps have time for this, a step ahead. One half of them takes q, and the other k."""
    f = tile_at(t.vectors, step)
    await_signal(signals.keys_in, step)
    norm, reads = norm_of(tile_at(t.k if HALF else t.q, step), spec), by_row(vector(f, FROM_START))
    if HALF:
        w_norm = norm * by_row(vector(f, BETA))
        written = w_norm * by_row(vector(f, TO_END))
        vector(f, K_NORM).store(norm)
        vector(f, W_NORM).store(w_norm)
        vector(f, TO_KG).store(norm * reads)
        vector(f, TO_WD).store(written)
    else:
        vector(f, Q_NORM).store(norm)
        vector(f, TO_QG).store(norm * scale * reads)
    barrier()
    give(signals.normed, step)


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
    q, k, f = tile_at(t.q, step), tile_at(t.k, step), tile_at(t.vectors, step)
    v, predicted, recalled = transposed(block_of(tile_at(t.v, step), HALF)), None, None
    last: gl.constexpr = len(state) - 1
    decayed: "tuple" = ()
    for b in gl.static_range(len(state)):  # The registers hold one rounded block at a time.
        rounded = state[b].to(spec.operand)
        if b == last:
            decay = f.slice(FROM_START * SIDE + SIDE - 1, 1).load(gl.SliceLayout(0, PRODUCT))[None, :]
            for block in gl.static_range(len(state)):
                decayed += (state[block] * decay,)
        predicted = start_product(rounded, transposed(block_of(k, b)), spec, predicted)
        recalled = start_product(rounded, transposed(block_of(q, b)), spec, recalled)
        if STATES:
            if b == 0:
                await_room(signals.kept, step)
            block_of(t.state, b).slice(HALF * SIDE, SIDE).store(rounded)
            if b == last:
                publish(spec)
                give(signals.stored, step)
        if b == last:
            await_signal(signals.values_in, step)
            await_signal(signals.prepared, step)
        predicted, recalled = finish((predicted, recalled), spec)

    # E = Y (V - Kg S);  O = Qg S + Aqw E;  S = decay S + Wd^T E
    surprise = surprise_of(read(v), predicted, vector(f, TO_KG), spec)
    errors = start_product(surprise, transposed(tile_at(t.inverse, step)), spec)
    recalled = scaled(recalled, vector(f, TO_QG), spec)
    errors = finish((errors,), spec)[0]
    written = scaled(errors, vector(f, TO_WD), spec).to(spec.operand)
    o = start_product(errors, transposed(tile_at(t.scores, step)), spec, recalled)
    state = ()
    for b in gl.static_range(len(decayed)):
        state += (start_product(written, block_of(k, b), spec, decayed[b]),)
    v.store(finish((o,), spec, but=len(state))[0].to(spec.operand))
    state = finish(state, spec)
    publish(spec)
    give(signals.done, step)
    return state


@gluon.jit
def scan_runs(
    work: Work,
    start: States,
    end: States,
    scale: gl.tensor,
    t: Tiles,
    signals: Signals,
    spec: gl.constexpr,
    HALF: gl.constexpr,
    STATES: gl.constexpr,
) -> None:
    step, index, steps = gl.to_tensor(0), gl.to_tensor(0), count_chunks(work, spec)
    if steps > 0:
        find_factors(step, scale, t, signals, spec, HALF)
    while condition(index < count_runs(work), disable_licm=True):
        run = find_run(work, index, spec, BACK=False)
        state, last = enter(work, run, start, HALF * SIDE, spec), step + gl.cdiv(run.span.length, SIDE)
        while condition(step < last, disable_licm=True):
            if step + 1 < steps:
                find_factors(step + 1, scale, t, signals, spec, HALF)
            state = step_forward(state, step, t, signals, spec, HALF, STATES)
            step += 1
        leave(work, find_run(work, index, spec, BACK=False), end, HALF * SIDE, state, spec)
        index += 1


@gluon.jit
def prepare_runs(work: Work, scale: gl.tensor, t: Tiles, signals: Signals, spec: gl.constexpr) -> None:
    step, steps = gl.to_tensor(0), count_chunks(work, spec)
    while condition(step < steps, disable_licm=True):
        q, k, f = tile_at(t.q, step), tile_at(t.k, step), tile_at(t.vectors, step)
        await_signal(signals.normed, step)
        weights = pair_weights(vector(f, SUMS), vector(f, W_NORM))
        qk, kk = start_pairs(q, k, spec), start_pairs(k, k, spec)
        await_room(signals.sent, step + signals.sent.shape[0] - t.scores.shape[0])
        qk = finish((qk,), spec, but=spec.level_blocks)[0]
        tile_at(t.scores, step).store(weigh(qk, weights, vector(f, Q_NORM), scale).to(spec.operand))
        kk = weigh(finish((kk,), spec)[0], weights, vector(f, K_NORM))
        tile_at(t.inverse, step).store(invert(kk, spec).to(spec.operand))
        publish(spec)
        give(signals.prepared, step)
        step += 1


@gluon.jit
def bring_keys(work: Work, x: Inputs, d: Descriptions, t: Tiles, signals: Signals, spec: gl.constexpr) -> None:
    step, tokens = 0, gl.arange(0, SIDE, LONE)
    for index in range(count_runs(work)):
        span = find_run(work, index, spec, BACK=False).span
        for passed in range(gl.cdiv(span.length, SIDE)):
            s = advance(span, passed, spec)
            raw, gate, live = load_gate(x, s, tokens, None, spec, PAST_L1=True)
            beta = load_beta(x, s, tokens, spec, PAST_L1=True)
            await_room(signals.done, step + signals.done.shape[0] - t.k.shape[0])
            signal = expect(signals.keys_in, step, 2 * TILE)
            copy_in(tile_at(t.k, step), d.k, chunk_box(x.k, s), signal)
            copy_in(tile_at(t.q, step), d.q, chunk_box(x.q, s), signal)
            sums, end = head_sums(floored_gate(raw, gate, live, spec)[0], tokens, spec)
            reads, writes = head_decays(sums, end)
            vectors = sums, reads, writes, activate_beta(beta, spec)[0]
            await_room(signals.sent, step + signals.sent.shape[0] - t.k.shape[0])
            for n in gl.static_range(len(vectors)):
                vector(tile_at(t.vectors, step), n).store(vectors[n])
            barrier()
            give(signals.keys_in, step)
            step += 1


@gluon.jit
def bring_values(work: Work, v: Rows, d: Descriptions, t: Tiles, signals: Signals, spec: gl.constexpr) -> None:
    step = 0
    for index in range(count_runs(work)):
        span = find_run(work, index, spec, BACK=False).span
        for passed in range(gl.cdiv(span.length, SIDE)):
            await_room(signals.sent, step + signals.sent.shape[0] - t.v.shape[0])
            copy_in(
                tile_at(t.v, step),
                d.v,
                chunk_box(v, advance(span, passed, spec)),
                expect(signals.values_in, step, TILE),
            )
            step += 1


@gluon.jit
def send_results(
    work: Work,
    p: Prepared,
    out: ScanResults,
    d: Descriptions,
    t: Tiles,
    signals: Signals,
    spec: gl.constexpr,
) -> None:
    step, tokens = 0, gl.arange(0, SIDE, LONE)
    for index in range(count_runs(work)):
        span = find_run(work, index, spec, BACK=False).span
        for passed in range(gl.cdiv(span.length, SIDE)):
            s, f = advance(span, passed, spec), tile_at(t.vectors, step)
            if d.inverse is not None:
                await_signal(signals.prepared, step)
                copy_out(d.scores, matrix_box(s), tile_at(t.scores, step))
                copy_out(d.inverse, matrix_box(s), tile_at(t.inverse, step))
                factors = vector(f, TO_QG).load(LONE), vector(f, TO_KG).load(LONE), vector(f, TO_WD).load(LONE)
                store_factors(p, s, tokens, factors[0], factors[1], factors[2])
                decays = vector(f, FROM_START).load(LONE)
                gl.store(p.decay + s.chunk + 0 * tokens, decays, tokens == SIDE - 1)
                store_norms(p, s, tokens, vector(f, Q_NORM).load(LONE), vector(f, K_NORM).load(LONE))
            if d.states is not None:
                await_signal(signals.stored, step)
                copy_out(d.states, state_box(s, spec, out.compact), t.state)
                await_copies_out()
                give(signals.kept, step)
            await_signal(signals.done, step)
            copy_out(d.o, chunk_box(out.tokens, s), tile_at(t.v, step))
            await_copies_out()
            barrier()
            give(signals.sent, step)
            step += 1


@kernel("T", "size", "rows", jit=gluon.jit)
def head_forward(
    x: Inputs,
    p: Prepared,
    start: States,
    out: ScanResults,
    Q: Described,
    K: Described,
    V: Described,
    OUT: Described,
    S: Described,
    A: Described,
    Y: Described,
    schedule: Schedule,
    table: gl.tensor,
    T: int,
    size: int,
    rows: int,
    spec: gl.constexpr,
    VALUES: gl.constexpr,
) -> None:
    work, d = Work(schedule, table, T, size, rows), Descriptions(Q, K, V, OUT, S, A, Y)
    t = Tiles(
        new_tiles(KEYS, WIDE, spec),
        new_tiles(KEYS, WIDE, spec),
        gl.allocate_shared_memory(gl.float32, [KEYS, 16 * SIDE], PLAIN),
        new_tiles(VALUES, WIDE, spec),
        new_tiles(2, SIDE, spec),
        new_tiles(2, SIDE, spec),
        new_tile(8 if S is None else WIDE, SIDE if S is None else WIDE, spec),
    )
    states: gl.constexpr = S is not None
    signals = Signals(
        new_signals(KEYS, 2),
        new_signals(VALUES),
        new_signals(KEYS, 2),
        new_signals(2),
        new_signals(1, 2) if states else None,
        new_signals(1) if states else None,
        new_signals(4, 2),
        new_signals(4),
    )
    gl.warp_specialize(
        [
            (scan_runs, (work, start, out.end, x.scale, t, signals, spec, 0, states)),
            (scan_runs, (work, start, out.end, x.scale, t, signals, spec, 1, states)),
            (prepare_runs, (work, x.scale, t, signals, spec)),
            (bring_keys, (work, x, d, t, signals, spec)),
            (bring_values, (work, x.v, d, t, signals, spec)),
            (send_results, (work, p, out, d, t, signals, spec)),
        ],
        [4, 4, 1, 1, 1],
        [SCANNING, PREPARING, MOVING, MOVING, MOVING],
    )
