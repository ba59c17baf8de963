"""How a scan gets its inputs into shared memory ahead of time.

A chunk's work has two halves, and so have its inputs. There is room for DEPTH of each half. As soon as one has been
used, the fetch of a later chunk's takes its place, so that even at a depth of 1 a fetch is always on its way.

With one decay a head, both halves read the keys, so those need room for one more chunk. A DEPTH of 0 does without it:
all else is as at 1, but a chunk fetches its own keys and waits for them.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.ops.kernels.gluon.moves import await_fetches, close_group, fetch_into, square_at, tokens_at
from fla.ops.kernels.gluon.tiles import PLAIN, PRODUCT, SIDE, SPREAD, Shared, new_tiles
from fla.ops.kernels.prepare import Prepared
from fla.ops.kernels.tiles import Rows, Span, only_if
from fla.runtime.gluon import barrier


class Room(NamedTuple):
    """Each is a ring of tiles. What no product reads takes no memory."""

    queries: Any
    keys: Any
    writes: Any
    tokens: Any  # V or dO
    scores: Any
    inverse: Any
    vectors: Any  # Each channel's decay, or else the three factors and the head's decay


@gluon.jit
def new_room(spec: gl.constexpr, DEPTH: gl.constexpr) -> Room:
    """What both halves read stays for one more chunk: the vectors, and the keys if they are the writes too."""
    slots: gl.constexpr = DEPTH if DEPTH else 1
    keys = new_tiles((slots if spec.per_channel else DEPTH + 1) * spec.level_blocks, spec)
    return Room(
        new_tiles(slots * spec.level_blocks, spec),
        keys,
        new_tiles(slots * spec.level_blocks, spec) if spec.per_channel else keys,
        new_tiles(slots, spec),
        new_tiles(slots, spec),
        new_tiles(slots, spec),
        gl.allocate_shared_memory(gl.float32, [slots + 1, 4 * SIDE], PLAIN),
    )


@gluon.jit
def tile_at(ring: Shared, step: gl.tensor) -> Shared:
    return ring.index(step % ring.shape[0])


@gluon.jit
def block_at(ring: Shared, step: gl.tensor, block: gl.constexpr, spec: gl.constexpr) -> Shared:
    return ring.index(step % (ring.shape[0] // spec.level_blocks) * spec.level_blocks + block)


@gluon.jit
def fetch_keys(ring: Shared, step: gl.tensor, x: Rows, s: Span, spec: gl.constexpr) -> None:
    for block in gl.static_range(spec.level_blocks):
        fetch_into(block_at(ring, step, block, spec), tokens_at(x, s, block * SIDE, SIDE))


@gluon.jit
def fetch_square(ring: Shared, step: gl.tensor, x: gl.tensor, s: Span) -> None:
    fetch_into(tile_at(ring, step), (square_at(x, s)[0], s.length > 0))


@gluon.jit
def fetch_values(
    room: Room, step: gl.tensor, p: Prepared, x: Rows, first: gl.tensor, s: Span, spec: gl.constexpr
) -> None:
    """With the vectors, and that ends a first half. Values past the last are zero."""
    n = gl.arange(0, 4 * SIDE, SPREAD)
    fetch_into(tile_at(room.tokens, step), tokens_at(x, only_if(first < spec.V, s), first, SIDE))
    if spec.per_channel:
        at, exists = p.decay + s.chunk * spec.padded_key + n, (s.length > 0) & (n < spec.padded_key)
    else:
        at, exists = (
            gl.where(n < 3 * SIDE, p.factors + s.chunk * (3 * SIDE) + n, p.decay + s.chunk + 0 * n),
            s.length > 0,
        )
    fetch_into(tile_at(room.vectors, step), (at, exists))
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
def vector(room: Room, step: gl.tensor, index: gl.constexpr, axis: gl.constexpr) -> gl.tensor:
    return tile_at(room.vectors, step).slice(index * SIDE, SIDE).load(gl.SliceLayout(axis, PRODUCT)).expand_dims(axis)


@gluon.jit
def factor(room: Room, step: gl.tensor, index: gl.constexpr, spec: gl.constexpr) -> gl.tensor:
    """What turns q, k and k into Qg, Kg and Wd, for an index of 0, 1 and 2."""
    return 1.0 if spec.per_channel else vector(room, step, index, 0)


@gluon.jit
def decay(room: Room, step: gl.tensor, block: gl.constexpr, spec: gl.constexpr) -> gl.tensor:
    return vector(room, step, block, 0) if spec.per_channel else vector(room, step, 3, 1)
