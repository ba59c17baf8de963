"""../scan.py, which has the equations, for the delta rule. One program takes 64 values, with a tile for each 64 keys.

A chunk's products wait on each other, so all else is kept out of their way: the fetches and the stores go on while the
tensor cores work.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.ops.kernels.activations import Inputs
from fla.ops.kernels.gluon.moves import await_fetches, close_group, state_at, store, store_block
from fla.ops.kernels.gluon.pipeline import (
    Room,
    await_half,
    block_at,
    decay,
    factor,
    fetch_keys,
    fetch_square,
    fetch_values,
    new_room,
    tile_at,
)
from fla.ops.kernels.gluon.products import finish, product, start_product, transposed
from fla.ops.kernels.gluon.tiles import (
    PRODUCT,
    SIDE,
    Shared,
    column_index,
    read,
    row_index,
    widen,
)
from fla.ops.kernels.prepare import Prepared
from fla.ops.kernels.scan import ScanResults, load_start, store_end, store_transitions
from fla.ops.kernels.tiles import Rows, Span, States, advance, locate
from fla.runtime.compiler import kernel


@gluon.jit
def from_end(segment: Span, step: gl.tensor, spec: gl.constexpr) -> Span:
    """A segment's chunks, last to first, and then empty ones."""
    count = gl.cdiv(segment.length, SIDE)
    return advance(segment, gl.where(step < count, count - 1 - step, count), spec)


@gluon.jit
def state_indices(first: gl.tensor, block: gl.constexpr) -> tuple:
    return first + row_index(PRODUCT)[:, None], block * SIDE + column_index(PRODUCT)[None, :]


@gluon.jit
def keep_state(
    states: gl.tensor, s: Span, first: gl.tensor, block: gl.constexpr, tile: gl.tensor, spec: gl.constexpr
) -> None:
    if states is not None:
        store(state_at(states, s, first, block * SIDE, SIDE, spec), tile)


@gluon.jit
def start_update(state: "tuple", a: gl.tensor, ring: Shared, step: gl.tensor, spec: gl.constexpr) -> tuple:
    updated: "tuple" = ()
    for block in gl.static_range(spec.level_blocks):
        updated += (start_product(a, block_at(ring, step, block, spec), spec, state[block]),)
    return updated


@gluon.jit
def fetch_half(
    room: Room,
    step: gl.tensor,
    p: Prepared,
    v: Rows,
    first: gl.tensor,
    segment: Span,
    spec: gl.constexpr,
    HALF: gl.constexpr,
    READS: gl.constexpr,
) -> None:
    """Without READS, it leaves out what only the outputs need."""
    s = advance(segment, step, spec)
    if HALF == 0:
        fetch_keys(room.keys, step, p.keys, s, spec)
        if READS:
            fetch_keys(room.queries, step, p.queries, s, spec)
        fetch_values(room, step, p, v, first, s, spec)
    else:
        fetch_square(room.inverse, step, p.inverse, s)
        if READS:
            fetch_square(room.scores, step, p.scores, s)
        if spec.per_channel:
            fetch_keys(room.writes, step, p.writes, s, spec)
        close_group()


@kernel("T", "size", jit=gluon.jit)
def scan(
    x: Inputs,
    p: Prepared,
    start: States,
    out: ScanResults,
    table: gl.tensor,
    T: int,
    size: int,
    spec: gl.constexpr,
    DEPTH: gl.constexpr,
) -> None:
    identity: gl.constexpr = out.transitions is not None
    reads: gl.constexpr = out.tokens is not None
    blocks: gl.constexpr = spec.value_blocks + (spec.level_blocks if identity else 0)
    lane, first = gl.program_id(0) // blocks, gl.program_id(0) % blocks * SIDE
    segment, room = locate(table, lane, T, size, spec), new_room(spec, DEPTH)
    state: "tuple" = ()
    for half in gl.static_range(2 * DEPTH - 1):
        fetch_half(room, half // 2, p, x.v, first, segment, spec, half % 2, reads)
    for block in gl.static_range(spec.level_blocks):
        values, d = state_indices(first, block)
        if identity:
            state += (gl.where(values - spec.value_blocks * SIDE == d, 1.0, 0.0),)
        else:
            state += (load_start(start, lane, values, d, spec),)
    for step in range(gl.cdiv(segment.length, SIDE)):
        s, predicted, recalled = advance(segment, step, spec), None, None
        decayed: "tuple" = ()
        await_half(DEPTH)
        for b in gl.static_range(spec.level_blocks):
            rounded = state[b].to(spec.operand)
            predicted = start_product(rounded, transposed(block_at(room.keys, step, b, spec)), spec, predicted)
            if reads:
                recalled = start_product(rounded, transposed(block_at(room.queries, step, b, spec)), spec, recalled)
            if b == 0:
                fetch_half(room, step + DEPTH - 1, p, x.v, first, segment, spec, 1, reads)
            decayed += (state[b] * decay(room, step, b, spec),)
            keep_state(out.states, s, first, b, rounded, spec)
            if b == spec.level_blocks - 1:
                v = transposed(tile_at(room.tokens, step)).load(PRODUCT)
            if b == spec.level_blocks - 1 or spec.level_blocks > 2:  # Else the rounded tiles would be spilled.
                if reads:
                    predicted, recalled = finish((predicted, recalled), spec)
                else:
                    predicted = finish((predicted,), spec)[0]

        # E = Y (V - Kg S);  O = Qg S + Aqw E;  S = decay S + Wd^T E
        surprise = widen(v) - predicted * factor(room, step, 1, spec)
        await_half(DEPTH)
        errors = start_product(surprise, transposed(tile_at(room.inverse, step)), spec)
        fetch_half(room, step + DEPTH, p, x.v, first, segment, spec, 0, reads)
        errors = finish((errors,), spec)[0]
        if reads:
            o = product(errors, transposed(tile_at(room.scores, step)), spec, recalled * factor(room, step, 0, spec))
        updated = start_update(decayed, errors * factor(room, step, 2, spec), room.writes, step, spec)
        if reads:
            store_block(out.tokens, s, first, o.trans())
        if out.errors is not None:
            store_block(out.errors, s, first, errors.trans())
        state = finish(updated, spec)
    await_fetches()
    for block in gl.static_range(spec.level_blocks):
        values, d = state_indices(first, block)
        store_end(out.end, lane, values, d, state[block], spec)
        if identity:
            store_transitions(out.transitions, lane, values - spec.value_blocks * SIDE, d, state[block], spec)


@gluon.jit
def fetch_half_back(
    room: Room,
    step: gl.tensor,
    p: Prepared,
    do: Rows,
    first: gl.tensor,
    segment: Span,
    spec: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    s = from_end(segment, step, spec)
    if HALF == 0:
        fetch_keys(room.writes, step, p.writes, s, spec)
        fetch_square(room.scores, step, p.scores, s)
        fetch_keys(room.queries, step, p.queries, s, spec)
        fetch_values(room, step, p, do, first, s, spec)
    else:
        fetch_square(room.inverse, step, p.inverse, s)
        if spec.per_channel:
            fetch_keys(room.keys, step, p.keys, s, spec)
        close_group()


@kernel("T", "size", jit=gluon.jit)
def scan_back(
    x: Inputs,
    p: Prepared,
    do: Rows,
    start: States,
    out: ScanResults,
    table: gl.tensor,
    T: int,
    size: int,
    spec: gl.constexpr,
    DEPTH: gl.constexpr,
) -> None:
    lane, first = gl.program_id(0) // spec.value_blocks, gl.program_id(0) % spec.value_blocks * SIDE
    segment, room = locate(table, lane, T, size, spec), new_room(spec, DEPTH)
    state_grad: "tuple" = ()
    for half in gl.static_range(2 * DEPTH - 1):
        fetch_half_back(room, half // 2, p, do, first, segment, spec, half % 2)
    for block in gl.static_range(spec.level_blocks):
        values, d = state_indices(first, block)
        state_grad += (load_start(start, lane, values, d, spec),)
    for step in range(gl.cdiv(segment.length, SIDE)):
        s, carried = from_end(segment, step, spec), None
        decayed: "tuple" = ()
        await_half(DEPTH)

        # dV = Y^T (Aqw^T dO + Wd dS);  dS = decay dS + Qg^T dO - Kg^T dV
        output_grad = transposed(tile_at(room.tokens, step))
        for b in gl.static_range(spec.level_blocks):
            rounded = state_grad[b].to(spec.operand)
            carried = start_product(rounded, transposed(block_at(room.writes, step, b, spec)), spec, carried)
            if b == 0:
                fetch_half_back(room, step + DEPTH - 1, p, do, first, segment, spec, 1)
            decayed += (state_grad[b] * decay(room, step, b, spec),)
            keep_state(out.states, s, first, b, rounded, spec)
            if b == spec.level_blocks - 1 or spec.level_blocks > 2:
                carried = finish((carried,), spec)[0]
        total = start_product(output_grad, tile_at(room.scores, step), spec, carried * factor(room, step, 2, spec))
        updated = start_update(decayed, read(output_grad) * factor(room, step, 0, spec), room.queries, step, spec)
        done = finish(updated + (total,), spec)
        await_half(DEPTH)
        dv = start_product(done[spec.level_blocks], tile_at(room.inverse, step), spec)
        fetch_half_back(room, step + DEPTH, p, do, first, segment, spec, 0)
        dv = finish((dv,), spec)[0]
        updated = start_update(done, dv * -factor(room, step, 1, spec), room.keys, step, spec)
        if out.tokens is not None:
            store_block(out.tokens, s, first, dv.trans())
        state_grad = finish(updated, spec)
    await_fetches()
    for block in gl.static_range(spec.level_blocks):
        values, d = state_indices(first, block)
        store_end(out.end, lane, values, d, state_grad[block], spec)
