"""How a scan gets its inputs into shared memory ahead of time.

A chunk's work has two halves, and so have its inputs. There is room for DEPTH of each half. As soon as one has been
used, the fetch of a later chunk's takes its place, so that even at a depth of 1 a fetch is always on its way.

With one decay a head, both halves read the keys, so those need room for one more chunk. A DEPTH of 0 does without it:
all else is as at 1, but a chunk fetches its own keys and waits for them.

A program's tiles have 16 channels for each of its warps. With eight warps it is *wide*: it fetches q, k and the gates,
at a depth of 2, and operands.py makes Qg, Kg and Wd of them.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.ops.kernels.activations import Inputs
from fla.ops.kernels.gluon.moves import await_fetches, close_group, fetch_into, square_at, tokens_at
from fla.ops.kernels.gluon.tiles import (
    PLAIN,
    SIDE,
    Shared,
    by_column,
    by_row,
    column_index,
    lines_layout,
    new_tiles,
    product_layout,
    row_index,
    vector,
    width_of,
)
from fla.ops.kernels.prepare import Prepared
from fla.ops.kernels.tiles import Rows, Span, only_if
from fla.runtime.gluon import barrier


class Room(NamedTuple):
    """Each is a ring of tiles. What nothing reads takes no memory."""

    queries: Any
    keys: Any
    writes: Any
    gates: Any  # As they were given
    tokens: Any  # V or dO
    scores: Any
    inverse: Any
    factors: Any  # The three, and then the head's decay
    decays: Any  # Each channel's


@gluon.constexpr_function
def blocks_of(channels: int, warps: int) -> int:
    return -(-channels // width_of(warps))


@gluon.constexpr_function
def is_wide(warps: int) -> bool:
    return warps > 4


@gluon.jit
def new_room(x: Inputs, spec: gl.constexpr, DEPTH: gl.constexpr) -> Room:
    """What both halves read stays for one more chunk: with one decay a head, the factors and the keys."""
    slots: gl.constexpr = DEPTH if DEPTH else 1
    width: gl.constexpr = width_of(gl.num_warps())
    blocks: gl.constexpr = blocks_of(spec.K, gl.num_warps())
    keys = new_tiles((slots if spec.per_channel else DEPTH + 1) * blocks, width, spec)
    writes, gates = keys, keys
    if is_wide(gl.num_warps()):
        dtype: gl.constexpr = x.g.data.dtype.element_ty
        gates = gl.allocate_shared_memory(dtype, [1, SIDE, width], gl.NVMMASharedLayout(128, dtype.primitive_bitwidth))
        writes = new_tiles(1, width, spec)
    elif spec.per_channel:
        writes = new_tiles(slots * blocks, width, spec)
    return Room(
        new_tiles(slots * blocks, width, spec),
        keys,
        writes,
        gates,
        new_tiles(slots, width, spec),
        new_tiles(slots, SIDE, spec),
        new_tiles(slots, SIDE, spec),
        gl.allocate_shared_memory(gl.float32, [slots + (not spec.per_channel), 4 * SIDE], PLAIN),
        gl.allocate_shared_memory(gl.float32, [slots, max(spec.whole_key, 2 * SIDE)], PLAIN),
    )


@gluon.jit
def tile_at(ring: Shared, step: gl.tensor) -> Shared:
    return ring.index(step % ring.shape[0])


@gluon.jit
def block_at(ring: Shared, step: gl.tensor, block: gl.constexpr, spec: gl.constexpr) -> Shared:
    blocks: gl.constexpr = blocks_of(spec.K, gl.num_warps())
    return ring.index(step % (ring.shape[0] // blocks) * blocks + block)


@gluon.jit
def fetch_keys(ring: Shared, step: gl.tensor, x: Rows, s: Span, spec: gl.constexpr) -> None:
    width: gl.constexpr = ring.shape[2]
    for block in gl.static_range(blocks_of(spec.K, gl.num_warps())):
        fetch_into(block_at(ring, step, block, spec), tokens_at(x, s, block * width, width))


@gluon.jit
def fetch_square(ring: Shared, step: gl.tensor, x: gl.tensor, s: Span, spec: gl.constexpr) -> None:
    """The quarter above the diagonal is known to be zero. Skipping it pays, except on Hopper past 128 keys."""
    layout: gl.constexpr = lines_layout(SIDE, gl.num_warps())
    i, j = row_index(layout)[:, None], column_index(layout)[None, :]
    at, needed = square_at(x, s)[0], s.length > 0
    if spec.K <= 128 or not spec.warpgroups:
        needed = needed & ((i & 32 != 0) | (j < 32))
    fetch_into(tile_at(ring, step), (at, needed))


@gluon.jit
def fetch_values(
    room: Room, step: gl.tensor, p: Prepared, x: Rows, first: gl.tensor, s: Span, spec: gl.constexpr
) -> None:
    """With the vectors, and that ends a first half. Values past the last are zero."""
    spread: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    fetch_into(tile_at(room.tokens, step), tokens_at(x, only_if(first < spec.V, s), first, room.tokens.shape[2]))
    if spec.per_channel:
        d = gl.arange(0, room.decays.shape[1], spread)
        at = p.decay + s.chunk * spec.padded_key + d
        fetch_into(tile_at(room.decays, step), (at, (s.length > 0) & (d < spec.padded_key)))
    if is_wide(gl.num_warps()) or not spec.per_channel:
        n = gl.arange(0, 4 * SIDE, spread)
        at = gl.where(n < 3 * SIDE, p.factors + s.chunk * (3 * SIDE) + n, p.decay + s.chunk + 0 * n)
        fetch_into(tile_at(room.factors, step), (at, s.length > 0))
    close_group()


@gluon.jit
def await_half(room: Room) -> None:
    """Then every warp has also finished with the half before."""
    await_fetches(but=2 * room.tokens.shape[0] - 2)


@gluon.jit
def await_first_half(
    room: Room, step: gl.tensor, p: Prepared, s: Span, spec: gl.constexpr, DEPTH: gl.constexpr
) -> None:
    if DEPTH == 0:
        barrier()
        fetch_keys(room.keys, step, p.keys, s, spec)
        close_group()
    await_half(room)


@gluon.jit
def factors_at(room: Room, step: gl.tensor, index: gl.constexpr) -> Shared:
    """What turns q, k and k into Qg, Kg and Wd, for an index of 0, 1 and 2."""
    return vector(tile_at(room.factors, step), index)


@gluon.jit
def decay(room: Room, step: gl.tensor, block: gl.constexpr, spec: gl.constexpr) -> gl.tensor:
    if spec.per_channel:
        width: gl.constexpr = room.keys.shape[2]
        decays = tile_at(room.decays, step).slice(block * width, width)
        return by_column(decays, product_layout(width, width))[None, :]
    else:
        return by_row(factors_at(room, step, 3))[:, None]
