"""The backward scan of ../scan.py, in the manner of scan.py."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.ops.kernels.activations import Inputs
from fla.ops.kernels.gluon.equations import scaled, start_error_grads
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
from fla.ops.kernels.gluon.products import finish, start_product, transposed
from fla.ops.kernels.gluon.relay import find_work, legs
from fla.ops.kernels.gluon.state import keep_state, load_state, start_update, store_state
from fla.ops.kernels.gluon.tiles import SIDE, read
from fla.ops.kernels.prepare import Prepared
from fla.ops.kernels.scan import ScanResults
from fla.ops.kernels.tiles import Rows, Span, States, advance, locate
from fla.runtime.compiler import kernel


@gluon.jit
def from_end(segment: Span, step: gl.tensor, spec: gl.constexpr) -> Span:
    """A segment's chunks, last to first, and then empty ones."""
    count = gl.cdiv(segment.length, SIDE)
    return advance(segment, gl.where(step < count, count - 1 - step, count), spec)


@gluon.jit
def fetch_first_half(
    room: Room,
    step: gl.tensor,
    p: Prepared,
    do: Rows,
    first: gl.tensor,
    segment: Span,
    spec: gl.constexpr,
    DEPTH: gl.constexpr,
) -> None:
    s = from_end(segment, step, spec)
    if DEPTH > 0 and not is_wide(gl.num_warps()):
        fetch_keys(room.writes, step, p.writes, s, spec)
    fetch_square(room.scores, step, p.scores, s, spec)
    fetch_keys(room.queries, step, p.queries, s, spec)
    fetch_values(room, step, p, do, first, s, spec)


@gluon.jit
def fetch_second_half(room: Room, step: gl.tensor, x: Inputs, p: Prepared, segment: Span, spec: gl.constexpr) -> None:
    s = from_end(segment, step, spec)
    fetch_square(room.inverse, step, p.inverse, s, spec)
    if spec.per_channel:
        fetch_keys(room.keys, step, p.keys, s, spec)
    if is_wide(gl.num_warps()):
        fetch_keys(room.gates, step, x.g, s, spec)
    close_group()


@gluon.jit
def carry_back(
    state_grad: "tuple",
    segment: Span,
    first: gl.tensor,
    do: Rows,
    x: Inputs,
    p: Prepared,
    out: ScanResults,
    spec: gl.constexpr,
    DEPTH: gl.constexpr,
    RESULTS: gl.constexpr,
) -> tuple:
    """The gradient of the state before the segment."""
    wide: gl.constexpr = is_wide(gl.num_warps())
    blocks: gl.constexpr = len(state_grad)
    room, weights = new_room(x, spec, DEPTH), sum_weights(spec) if wide else None
    ahead: gl.constexpr = room.tokens.shape[0]
    for early in gl.static_range(ahead):
        if early > 0:
            fetch_second_half(room, early - 1, x, p, segment, spec)
        fetch_first_half(room, early, p, do, first, segment, spec, DEPTH)
    for step in range(gl.cdiv(segment.length, SIDE)):
        s, carried = from_end(segment, step, spec), None
        decayed: "tuple" = ()
        if wide:
            make_operands(room, step, x, s, weights, spec, READS=True)
        else:
            await_first_half(room, step, p, s, spec, DEPTH)

        # dV = Y^T (Aqw^T dO + Wd dS);  dS = decay dS + Qg^T dO - Kg^T dV
        output_grad = transposed(tile_at(room.tokens, step))
        for b in gl.static_range(blocks):
            rounded = state_grad[b].to(spec.operand)
            carried = start_product(rounded, transposed(block_at(room.writes, step, b, spec)), spec, carried)
            if b == 0:
                fetch_second_half(room, step + ahead - 1, x, p, segment, spec)
            decayed += (state_grad[b] * decay(room, step, b, spec),)
            if RESULTS:
                keep_state(out, s, first, b, rounded, spec)
            if b == blocks - 1 or blocks > 2:
                carried = finish((carried,), spec)[0]
        total = start_error_grads(output_grad, tile_at(room.scores, step), carried, factors_at(room, step, 2), spec)
        read_grad = scaled(read(output_grad), factors_at(room, step, 0), spec)
        updated = start_update(decayed, read_grad, room.queries, step, spec)
        done = finish(updated + (total,), spec)
        await_half(room)
        dv = start_product(done[blocks], tile_at(room.inverse, step), spec)
        fetch_first_half(room, step + ahead, p, do, first, segment, spec, DEPTH)
        dv = finish((dv,), spec)[0]
        erased = scaled(dv, factors_at(room, step, 1), spec, MINUS=True)
        updated = start_update(done, erased, room.keys, step, spec)
        if RESULTS and out.tokens is not None:
            store_block(out.tokens, s, first, dv.trans())
        state_grad = finish(updated, spec)
    await_fetches()
    return state_grad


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
    LEAD: gl.constexpr,
) -> None:
    lane, first, last = find_work(blocks_of(spec.V, gl.num_warps()), LEAD)
    segment, state_grad = locate(table, lane, T, size, spec), load_state(start, out, lane, first, spec)
    if LEAD:
        run_up, segment = legs(segment, last, spec, LEAD, BACK=True)
        state_grad = carry_back(state_grad, run_up, first, do, x, p, out, spec, DEPTH, RESULTS=False)
    state_grad = carry_back(state_grad, segment, first, do, x, p, out, spec, DEPTH, RESULTS=True)
    if last:
        store_state(out, lane, first, state_grad, spec)
