"""A scan's state, or its gradient: a block of values, with a square tile for each block of keys."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.ops.kernels.gluon.moves import state_at, store
from fla.ops.kernels.gluon.pipeline import block_at, blocks_of
from fla.ops.kernels.gluon.products import start_product
from fla.ops.kernels.gluon.tiles import SIDE, Shared, column_index, product_layout, row_index, width_of
from fla.ops.kernels.scan import ScanResults, load_start, store_end, store_transitions
from fla.ops.kernels.tiles import Span, States, state_slot


@gluon.jit
def state_indices(first: gl.tensor, block: gl.constexpr) -> tuple:
    width: gl.constexpr = width_of(gl.num_warps())
    layout: gl.constexpr = product_layout(width, width)
    return first + row_index(layout, width)[:, None], block * width + column_index(layout, width)[None, :]


@gluon.jit
def load_state(start: States, out: ScanResults, lane: gl.tensor, first: gl.tensor, spec: gl.constexpr) -> tuple:
    """For the transitions, the identity follows the last block of values."""
    state: "tuple" = ()
    for block in gl.static_range(blocks_of(spec.K, gl.num_warps())):
        values, d = state_indices(first, block)
        if out.transitions is not None:
            state += (gl.where(values - spec.value_blocks * SIDE == d, 1.0, 0.0),)
        else:
            state += (load_start(start, lane, values, d, spec),)
    return state


@gluon.jit
def store_state(out: ScanResults, lane: gl.tensor, first: gl.tensor, state: "tuple", spec: gl.constexpr) -> None:
    for block in gl.static_range(len(state)):
        values, d = state_indices(first, block)
        store_end(out.end, lane, values, d, state[block], spec)
        if out.transitions is not None:
            store_transitions(out.transitions, lane, values - spec.value_blocks * SIDE, d, state[block], spec)


@gluon.jit
def keep_state(
    out: ScanResults, s: Span, first: gl.tensor, block: gl.constexpr, tile: gl.tensor, spec: gl.constexpr
) -> None:
    if out.states is not None:
        slot, kept = state_slot(s, spec, out.compact)
        at, exists = state_at(out.states, slot, first, block * tile.shape[1], tile.shape, spec)
        store((at, exists & kept), tile)


@gluon.jit
def start_update(state: "tuple", a: gl.tensor, ring: Shared, step: gl.tensor, spec: gl.constexpr) -> tuple:
    updated: "tuple" = ()
    for block in gl.static_range(blocks_of(spec.K, gl.num_warps())):
        updated += (start_product(a, block_at(ring, step, block, spec), spec, state[block]),)
    return updated
