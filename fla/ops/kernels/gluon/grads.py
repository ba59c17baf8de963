"""What channel_grads.py and head_grads.py start with: every product that sums over the values.

In both, one program takes a block of a chunk's key channels. q and k stay as they were given, and their norms go
into the factors. ../grads.py explains the gate's gradient.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.ops.kernels.activations import Inputs
from fla.ops.kernels.gluon.products import await_fetches, finish, start_product, transposed
from fla.ops.kernels.gluon.tiles import (
    LINES,
    PRODUCT,
    SIDE,
    Shared,
    by_row,
    close_group,
    column_index,
    column_sums,
    fetch,
    fetch_into,
    new_tiles,
    pin_loads,
    row_index,
    token_indices,
    widen,
)
from fla.ops.kernels.grads import Scanned
from fla.ops.kernels.tiles import Span, load_tile, only_if, state_mask
from fla.runtime.gluon import async_load, barrier


class Values(NamedTuple):
    """Room in shared memory for the tiles of DEPTH blocks of values."""

    do: Any
    dv: Any
    errors: Any
    state: Any
    state_grad: Any


class Fetched(NamedTuple):
    q: Any  # Shared
    k: Any
    room: Values
    o_and_v: Any  # In registers, for the same blocks


class Products(NamedTuple):
    q_pairs: Any  # dO E^T
    k_pairs: Any  # dV E^T
    q_reads: Any  # dO S^T
    k_reads: Any  # dV S^T
    writes: Any  # E dS^T
    carried: Any  # S.dS for each channel
    diagonal: Any  # Of q_pairs
    along_q: Any  # q.dq = dO.O
    along_k: Any  # k.dk = dV.(2E - V)


@gluon.jit
def fetch_values(room: Values, block: gl.tensor, y: Scanned, s: Span, first: gl.tensor, spec: gl.constexpr) -> None:
    slot = block % room.do.shape[0]
    fetch_into(room.do.index(slot), y.do, s, block * SIDE)
    fetch_into(room.errors.index(slot), y.errors, s, block * SIDE)
    if spec.delta:
        fetch_into(room.dv.index(slot), y.dv, s, block * SIDE)
    e, d = block * SIDE + row_index(LINES)[:, None], first + column_index(LINES)[None, :]
    at, exists = s.chunk * (spec.V * spec.K) + (e * spec.K + d), state_mask(e, d, spec.V, spec.K)
    async_load(room.state.index(slot), y.states + at, exists)
    async_load(room.state_grad.index(slot), y.state_grads + at, exists)


@gluon.jit
def load_o_and_v(block: gl.tensor, x: Inputs, y: Scanned, s: Span, spec: gl.constexpr) -> tuple:
    t, e = row_index(LINES)[:, None], block * SIDE + column_index(LINES)[None, :]
    return (load_tile(y.o, s, t, e), load_tile(x.v, s, t, e)) if spec.l2norm else (t, t)


@gluon.jit
def fetch_all(x: Inputs, y: Scanned, s: Span, first: gl.tensor, spec: gl.constexpr, DEPTH: gl.constexpr) -> Fetched:
    """Load after this what is only needed later: it may be spilled, and that would hold up the fetches until it came.

    A tuple cannot hold None here, so what a rule lacks gets a dummy.
    """
    q, k, do, o_and_v = fetch(x.q, s, first, SIDE), fetch(x.k, s, first, SIDE), new_tiles(DEPTH, spec), ()
    dv = new_tiles(DEPTH, spec) if spec.delta else do
    room = Values(do, dv, new_tiles(DEPTH, spec), new_tiles(DEPTH, spec), new_tiles(DEPTH, spec))
    for block in gl.static_range(DEPTH):
        fetch_values(room, block, y, s, first, spec)
    for block in gl.static_range(DEPTH):
        o_and_v += (load_o_and_v(block, x, y, s, spec),)
    close_group()
    return Fetched(q, k, room, o_and_v)


@gluon.jit
def times(a: Shared, b: gl.tensor) -> gl.tensor:
    return widen(a.load(LINES)) * widen(b)


@gluon.jit
def value_sums(room: Values, block: gl.tensor, o_and_v: "tuple", spec: gl.constexpr) -> tuple:
    """dO.O, dV.V and S.dS, over as many blocks of values from this one on as there are tiles of O."""
    along_q, along_v, carried = row_index(LINES) * 0.0, row_index(LINES) * 0.0, 0.0
    for n in gl.static_range(len(o_and_v)):
        slot = (block + n) % room.do.shape[0]
        if spec.l2norm:
            along_q += gl.sum(times(room.do.index(slot), o_and_v[n][0]), 1)
            along_v += gl.sum(times(room.dv.index(slot), o_and_v[n][1]), 1)
        carried += times(room.state.index(slot), room.state_grad.index(slot).load(LINES))
    return by_row(along_q), by_row(along_v), column_sums(carried)


@gluon.jit
def add_products(
    totals: "tuple", room: Values, block: gl.tensor, y: Scanned, s: Span, first: gl.tensor, spec: gl.constexpr
) -> tuple:
    """Add a block of values to the first five of `Products`, and fetch a later block in its place."""
    depth: gl.constexpr = room.do.shape[0]
    do, dv, errors = room.do.index(block % depth), room.dv.index(block % depth), room.errors.index(block % depth)
    state, state_grad = room.state.index(block % depth), room.state_grad.index(block % depth)
    q_pairs, k_pairs, q_reads, k_reads, writes = totals
    q_pairs, q_reads = start_product(do, transposed(errors), spec, q_pairs), start_product(do, state, spec, q_reads)
    writes = start_product(errors, state_grad, spec, writes)
    if spec.delta:
        k_pairs, k_reads = start_product(dv, transposed(errors), spec, k_pairs), start_product(dv, state, spec, k_reads)
        q_pairs, k_pairs, q_reads, k_reads, writes = finish((q_pairs, k_pairs, q_reads, k_reads, writes), spec)
    else:
        q_pairs, q_reads, writes = finish((q_pairs, q_reads, writes), spec)
    if block + depth < spec.value_blocks:
        barrier()
        fetch_values(room, block + depth, y, s, first, spec)
    close_group()
    return q_pairs, k_pairs, q_reads, k_reads, writes


@gluon.jit
def value_products(f: Fetched, x: Inputs, y: Scanned, s: Span, first: gl.tensor, spec: gl.constexpr) -> Products:
    depth: gl.constexpr = f.room.do.shape[0]
    zero = gl.zeros([SIDE, SIDE], gl.float32, PRODUCT)
    await_fetches(spec)
    along_q, along_v, carried = value_sums(f.room, 0, f.o_and_v, spec)  # Before the products take most registers
    if spec.value_blocks > depth:
        o_and_v = load_o_and_v(depth, x, y, s, spec)
        pin_loads()
    totals = zero, zero, zero, zero, zero
    for slot in gl.static_range(depth):
        totals = add_products(totals, f.room, slot, y, s, first, spec)
    if spec.value_blocks > depth:
        for block in range(depth, spec.value_blocks):
            await_fetches(spec, but=depth - 1)
            sums = value_sums(f.room, block, (o_and_v,), spec)
            along_q, along_v, carried = along_q + sums[0], along_v + sums[1], carried + sums[2]
            o_and_v = load_o_and_v(block + 1, x, y, only_if(block + 1 < spec.value_blocks, s), spec)
            totals = add_products(totals, f.room, block, y, s, first, spec)
    _, i, j = token_indices()
    q_pairs, k_pairs, q_reads, k_reads, writes = totals
    along_k = 2 * gl.sum(gl.where(i == j, k_pairs, 0.0), 1) - along_v
    diagonal = gl.sum(gl.where(i == j, q_pairs, 0.0), 1)
    return Products(q_pairs, k_pairs, q_reads, k_reads, writes, carried, diagonal, along_q, along_k)
