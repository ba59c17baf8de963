"""The forward scan of ../scan.py, which has the equations, for the delta rule. A program takes a block of values.

A chunk's products wait on each other, so all else is kept out of their way: the fetches and the stores go on while the
tensor cores work.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.ops.kernels.activations import Inputs
from fla.ops.kernels.gluon.equations import scaled, surprise_of
from fla.ops.kernels.gluon.moves import await_fetches, close_group, store_block
from fla.ops.kernels.gluon.operands import make_operands, sum_weights
from fla.ops.kernels.gluon.pipeline import (
    Room,
    await_first_half,
    await_half,
    block_at,
    blocks_of,
    decay,
    factors_at,
    fetch_keys,
    fetch_square,
    fetch_values,
    is_wide,
    new_room,
    tile_at,
)
from fla.ops.kernels.gluon.products import finish, product, start_product, transposed
from fla.ops.kernels.gluon.relay import find_work, legs
from fla.ops.kernels.gluon.state import keep_state, load_state, start_update, store_state
from fla.ops.kernels.gluon.tiles import SIDE, product_layout, widen
from fla.ops.kernels.prepare import Prepared
from fla.ops.kernels.scan import ScanResults
from fla.ops.kernels.tiles import Rows, Span, States, advance, locate
from fla.runtime.compiler import kernel


@gluon.jit
def fetch_first_half(
    room: Room,
    step: gl.tensor,
    p: Prepared,
    v: Rows,
    first: gl.tensor,
    segment: Span,
    spec: gl.constexpr,
    DEPTH: gl.constexpr,
    READS: gl.constexpr,
) -> None:
    """Without READS, it leaves out what only the outputs need."""
    s = advance(segment, step, spec)
    if DEPTH > 0:
        fetch_keys(room.keys, step, p.keys, s, spec)
    if READS:
        fetch_keys(room.queries, step, p.queries, s, spec)
    fetch_values(room, step, p, v, first, s, spec)


@gluon.jit
def fetch_second_half(
    room: Room, step: gl.tensor, x: Inputs, p: Prepared, segment: Span, spec: gl.constexpr, READS: gl.constexpr
) -> None:
    s = advance(segment, step, spec)
    fetch_square(room.inverse, step, p.inverse, s, spec)
    if READS:
        fetch_square(room.scores, step, p.scores, s, spec)
    if is_wide(gl.num_warps()):
        fetch_keys(room.gates, step, x.g, s, spec)
    elif spec.per_channel:
        fetch_keys(room.writes, step, p.writes, s, spec)
    close_group()


@gluon.jit
def carry(
    state: "tuple",
    segment: Span,
    first: gl.tensor,
    x: Inputs,
    p: Prepared,
    out: ScanResults,
    spec: gl.constexpr,
    DEPTH: gl.constexpr,
    RESULTS: gl.constexpr,
) -> tuple:
    """The state after the segment."""
    reads: gl.constexpr = RESULTS and out.tokens is not None
    wide: gl.constexpr = is_wide(gl.num_warps())
    blocks: gl.constexpr = len(state)
    room, weights = new_room(x, spec, DEPTH), sum_weights(spec) if wide else None
    ahead: gl.constexpr = room.tokens.shape[0]
    for early in gl.static_range(ahead):
        if early > 0:
            fetch_second_half(room, early - 1, x, p, segment, spec, reads)
        fetch_first_half(room, early, p, x.v, first, segment, spec, DEPTH, reads)
    for step in range(gl.cdiv(segment.length, SIDE)):
        s, predicted, recalled = advance(segment, step, spec), None, None
        decayed: "tuple" = ()
        if wide:
            make_operands(room, step, x, s, weights, spec, reads)
        else:
            await_first_half(room, step, p, s, spec, DEPTH)
        for b in gl.static_range(blocks):
            rounded = state[b].to(spec.operand)
            predicted = start_product(rounded, transposed(block_at(room.keys, step, b, spec)), spec, predicted)
            if reads:
                recalled = start_product(rounded, transposed(block_at(room.queries, step, b, spec)), spec, recalled)
            if b == 0:
                fetch_second_half(room, step + ahead - 1, x, p, segment, spec, reads)
            decayed += (state[b] * decay(room, step, b, spec),)
            if RESULTS:
                keep_state(out, s, first, b, rounded, spec)
            if b == blocks - 1:
                values = transposed(tile_at(room.tokens, step)).load(product_layout(state[b].shape[0], SIDE))
            if b == blocks - 1 or blocks > 2:  # Else the rounded tiles would be spilled.
                if reads:
                    predicted, recalled = finish((predicted, recalled), spec)
                else:
                    predicted = finish((predicted,), spec)[0]

        # E = Y (V - Kg S);  O = Qg S + Aqw E;  S = decay S + Wd^T E
        surprise = surprise_of(widen(values), predicted, factors_at(room, step, 1), spec)
        await_half(room)
        errors = start_product(surprise, transposed(tile_at(room.inverse, step)), spec)
        fetch_first_half(room, step + ahead, p, x.v, first, segment, spec, DEPTH, reads)
        errors = finish((errors,), spec)[0]
        if reads:
            scores = transposed(tile_at(room.scores, step))
            o = product(errors, scores, spec, scaled(recalled, factors_at(room, step, 0), spec))
        updated = start_update(decayed, scaled(errors, factors_at(room, step, 2), spec), room.writes, step, spec)
        if reads:
            store_block(out.tokens, s, first, o.trans())
        if RESULTS and out.errors is not None:
            store_block(out.errors, s, first, errors.trans())
        state = finish(updated, spec)
    await_fetches()
    return state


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
    LEAD: gl.constexpr,
) -> None:
    identity: gl.constexpr = 0 if out.transitions is None else spec.level_blocks
    lane, first, last = find_work(blocks_of(spec.V, gl.num_warps()) + identity, LEAD)
    segment, state = locate(table, lane, T, size, spec), load_state(start, out, lane, first, spec)
    if LEAD:
        run_up, segment = legs(segment, last, spec, LEAD, BACK=False)
        state = carry(state, run_up, first, x, p, out, spec, DEPTH, RESULTS=False)
    state = carry(state, segment, first, x, p, out, spec, DEPTH, RESULTS=True)
    if last:
        store_state(out, lane, first, state, spec)
