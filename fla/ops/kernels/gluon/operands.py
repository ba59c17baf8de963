"""Qg, Kg and Wd in a wide scan, which makes them in shared memory with the same bits as prepare.py would store.

Writing them and reading them back is a fifth of a step's traffic. But making them doubles the time from one chunk to
the next, so it pays only where the card has enough scans to be bound by its memory.

Here a row is a channel and a column is a token. The gates are then a left operand, and stay in the registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.ops.kernels.activations import Inputs, bias_index, floored_gate, load_parameters
from fla.ops.kernels.configs import WIDE
from fla.ops.kernels.gluon.moves import await_fetches
from fla.ops.kernels.gluon.pipeline import Room, factors_at, tile_at
from fla.ops.kernels.gluon.products import finish, publish, start_product, transposed
from fla.ops.kernels.gluon.tiles import (
    SIDE,
    Shared,
    by_column,
    column_index,
    columns_before,
    lines_layout,
    product_layout,
    read,
    row_index,
    share,
)
from fla.ops.kernels.tiles import Span

CHANNELS = gl.constexpr(product_layout(WIDE, SIDE))
SQUARE = gl.constexpr(lines_layout(SIDE, 8))


@gluon.jit
def sum_weights(spec: gl.constexpr) -> tuple:
    """Those that sum the gates up to each token, and those that sum the gates after it."""
    so_far = row_index(SQUARE)[:, None] <= column_index(SQUARE)[None, :]
    weights = share(so_far, gl.float16), share(~so_far, gl.float16)
    publish(spec)
    return weights


@gluon.jit
def put(tile: Shared, decayed: gl.tensor, sizes: Shared) -> None:
    transposed(tile).store((decayed * by_column(sizes, CHANNELS)[None, :]).to(tile.dtype))


@gluon.jit
def make_operands(
    room: Room, step: gl.tensor, x: Inputs, s: Span, weights: "tuple", spec: gl.constexpr, READS: gl.constexpr
) -> None:
    """Waits for both halves of the chunk. Qg and Kg take the places of q and k."""
    d = row_index(CHANNELS, WIDE)
    gate = load_parameters(x.gate, s.head, bias_index(s.head, d[:, None], spec))
    await_fetches(but=1)
    g = floored_gate(read(transposed(room.gates.index(0))), gate, True, spec)[0].to(gl.float16)
    g *= columns_before(d * 0 + gl.minimum(s.length, SIDE), gl.float16, CHANNELS)
    sums = start_product(g, weights[0], spec), start_product(g, weights[1], spec)
    q, k = tile_at(room.queries, step), tile_at(room.keys, step)
    keys = read(transposed(k))
    so_far, after = finish(sums, spec)
    put(room.writes.index(0), keys * gl.exp2(after), factors_at(room, step, 2))
    from_start = gl.exp2(so_far)
    if READS:
        put(q, read(transposed(q)) * from_start, factors_at(room, step, 0))
    put(k, keys * from_start, factors_at(room, step, 1))
    publish(spec)
