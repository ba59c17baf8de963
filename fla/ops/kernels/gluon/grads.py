"""What channel_grads.py and head_grads.py start with: every product that sums over the values.

In both, one program takes a block of a chunk's key channels. q and k stay as they were given, and their norms go
into the factors. ../grads.py explains the gate's gradient.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import condition

from fla.ops.kernels.activations import Inputs
from fla.ops.kernels.gluon.moves import await_fetches, close_group, fetch_into, state_at, tokens_at
from fla.ops.kernels.gluon.products import finish, next_operand, start_product, transposed
from fla.ops.kernels.gluon.tiles import (
    LINES,
    PRODUCT,
    SIDE,
    Shared,
    by_row,
    column_sums,
    own_sums,
    row_and_column,
    row_index,
    shelve,
    widen,
)
from fla.ops.kernels.grads import Scanned
from fla.ops.kernels.tiles import Span
from fla.runtime.gluon import barrier

WIDTH = gl.constexpr(32)  # Values at a time. With 64 their tiles and the five sums would not fit in the registers.
DEPTH = gl.constexpr(2)
ROWS = gl.constexpr(gl.BlockedLayout([1, 16], [16, 2], [4, 1], [1, 0]))  # Half a row of values in each thread


class Room(NamedTuple):
    """Rings of DEPTH tiles, each for WIDTH values. What no one reads takes no memory."""

    do: Any
    dv: Any
    errors: Any
    o: Any
    v: Any
    state: Any
    state_grad: Any


class Products(NamedTuple):
    q_pairs: Any  # dO E^T
    k_pairs: Any  # dV E^T
    q_reads: Any  # dO S^T
    k_reads: Any  # dV S^T
    writes: Any  # E dS^T
    carried: Any  # S.dS for each channel
    diagonal: Any  # Of q_pairs. This and the next two are shelved.
    along_q: Any  # q.dq = dO.O. A program that has all channels needs neither this nor the next.
    along_k: Any  # k.dk = dV.(2E - V)


@gluon.jit
def new_ring(rows: gl.constexpr, columns: gl.constexpr, spec: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(spec.operand, [DEPTH, rows, columns], gl.NVMMASharedLayout(2 * columns, 16))


@gluon.jit
def fetch_values(
    room: Room, step: gl.tensor, x: Inputs, y: Scanned, s: Span, key: gl.tensor, spec: gl.constexpr
) -> None:
    slot, value = step % DEPTH, step * WIDTH
    if step * WIDTH < spec.V:  # Decided at once for a constant step: Triton 3.6 and 3.7 fail on a copy in dead code.
        fetch_into(room.do.index(slot), tokens_at(y.do, s, value, WIDTH))
        fetch_into(room.errors.index(slot), tokens_at(y.errors, s, value, WIDTH))
        if spec.delta:
            fetch_into(room.dv.index(slot), tokens_at(y.dv, s, value, WIDTH))
        if spec.l2norm:
            fetch_into(room.o.index(slot), tokens_at(y.o, s, value, WIDTH))
            fetch_into(room.v.index(slot), tokens_at(x.v, s, value, WIDTH))
        fetch_into(room.state.index(slot), state_at(y.states, s.chunk, value, key, (WIDTH, SIDE), spec))
        fetch_into(room.state_grad.index(slot), state_at(y.state_grads, s.chunk, value, key, (WIDTH, SIDE), spec))
    close_group()


@gluon.jit
def start_values(x: Inputs, y: Scanned, s: Span, first: gl.tensor, spec: gl.constexpr) -> Room:
    """The caller's earlier fetches join the first group."""
    do, dv, errors = new_ring(SIDE, WIDTH, spec), new_ring(SIDE, WIDTH, spec), new_ring(SIDE, WIDTH, spec)
    o, v = new_ring(SIDE, WIDTH, spec), new_ring(SIDE, WIDTH, spec)
    room = Room(do, dv, errors, o, v, new_ring(WIDTH, SIDE, spec), new_ring(WIDTH, SIDE, spec))
    for step in gl.static_range(DEPTH):
        fetch_values(room, step, x, y, s, first, spec)
    return room


@gluon.jit
def times(a: Shared, b: Shared, layout: gl.constexpr) -> gl.tensor:
    return widen(a.load(layout)) * widen(b.load(layout))


@gluon.jit
def diagonal_of(pairs: gl.tensor) -> gl.tensor:
    i, j = row_and_column()
    return gl.sum(gl.where(i == j, pairs, 0.0), 1)


@gluon.jit
def across(grad: gl.tensor, x: gl.tensor, along: gl.tensor, norm: gl.tensor) -> gl.tensor:
    """Without its part along x, which l2norm takes away. `along` is x.grad."""
    return grad - x * (along * norm * norm)[:, None]


@gluon.jit
def start_pair_grads(
    do: Shared, dv: Shared, errors: Shared, spec: gl.constexpr, q_pairs: gl.tensor = None, k_pairs: gl.tensor = None
) -> tuple:
    """Add to the first two `Products`."""
    q_pairs = start_product(do, transposed(errors), spec, q_pairs)
    return q_pairs, start_product(dv, transposed(errors), spec, k_pairs) if spec.delta else k_pairs


@gluon.jit
def start_key_grads(
    do: Shared, dv: Shared, errors: Shared, state: Shared, state_grad: Shared, totals: "tuple", spec: gl.constexpr
) -> tuple:
    """And to the next three."""
    q_reads = start_product(do, state, spec, totals[0])
    k_reads = start_product(dv, state, spec, totals[1]) if spec.delta else totals[1]
    next_operand(spec)
    return q_reads, k_reads, start_product(errors, state_grad, spec, totals[2])


@gluon.jit
def value_products(room: Room, x: Inputs, y: Scanned, s: Span, first: gl.tensor, spec: gl.constexpr) -> Products:
    zero = gl.zeros([SIDE, SIDE], gl.float32, PRODUCT)
    q_pairs, k_pairs, q_reads, k_reads, writes = zero, zero, zero, zero, zero
    along_q, along_v = row_index(ROWS) * 0.0, row_index(ROWS) * 0.0
    carried = own_sums(gl.zeros([WIDTH, SIDE], gl.float32, LINES))
    step = gl.to_tensor(0)
    while condition(step * WIDTH < spec.V, disable_licm=True):
        await_fetches(but=DEPTH - 1)
        slot = step % DEPTH
        do, errors, state = room.do.index(slot), room.errors.index(slot), room.state.index(slot)
        dv, state_grad = room.dv.index(slot), room.state_grad.index(slot)
        q_pairs, k_pairs = start_pair_grads(do, dv, errors, spec, q_pairs, k_pairs)
        next_operand(spec)
        q_reads, k_reads, writes = start_key_grads(do, dv, errors, state, state_grad, (q_reads, k_reads, writes), spec)
        carried += own_sums(times(state, state_grad, LINES))
        if spec.l2norm:
            along_q += gl.sum(times(do, room.o.index(slot), ROWS), 1)
            along_v += gl.sum(times(dv, room.v.index(slot), ROWS), 1)
        if spec.delta:
            q_pairs, k_pairs, q_reads, k_reads, writes = finish((q_pairs, k_pairs, q_reads, k_reads, writes), spec)
        else:
            q_pairs, q_reads, writes = finish((q_pairs, q_reads, writes), spec)
        barrier()
        fetch_values(room, step + DEPTH, x, y, s, first, spec)
        step += 1
    diagonal, own_errors = diagonal_of(q_pairs), diagonal_of(k_pairs)
    along_k = shelve(2 * own_errors - by_row(shelve(along_v)))
    diagonal, along_q = shelve(diagonal), shelve(along_q)
    return Products(q_pairs, k_pairs, q_reads, k_reads, writes, column_sums(carried), diagonal, along_q, along_k)
