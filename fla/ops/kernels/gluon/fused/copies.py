"""Hopper's copy engine, and the signals by which a program's warps of different roles wait for it and for each other.

Signals come in rings, like the tiles that they guard, and each is given once in a step.
"""

from typing import Any, NamedTuple, TypeAlias

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fla.ops.kernels.configs import WIDE
from fla.ops.kernels.gluon.tiles import SIDE, Shared, vector_layout
from fla.ops.kernels.tiles import Rows, Span, row_offset, state_slot
from fla.runtime.gluon import barrier, reinterpret, tma_load, tma_store
from fla.runtime.recorder import Address

BOX = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=4))  # SWIZZLED, as the engine sees it
LONE = gl.constexpr(vector_layout(1))  # For a role of one warp
TILE = gl.constexpr(SIDE * WIDE)
GRAIN = gl.constexpr(8)  # Numbers in 16 bytes
FAR = gl.constexpr(2**30)  # Rows
# Where a box sticks out, the engine still touches some of the first so many bytes of what it was told about.
TOUCHED = gl.constexpr(2**17)

Described: TypeAlias = tma.tensor_descriptor


class Descriptions(NamedTuple):
    """A kernel takes these one by one: Triton's launcher finds no description inside a tuple."""

    q: Any
    k: Any
    v: Any
    o: Any  # Or dO
    states: Any
    scores: Any
    inverse: Any
    dq: Any = None
    dk: Any = None
    dv: Any = None


def describe_rows(x: Rows) -> Any:
    """As [a way back by FAR rows, where a chunk ends, FAR rows, channels]. The way back is by wrapping past 2^64.

    So the rows end with the chunk, and a shorter chunk's box sticks out. The engine then reads zeros and writes
    nothing, where a plain description would reach into the next sequence.
    """
    token, far = x.token.value, FAR.value
    shape, strides = [far + 1, 2**31 - 1, far, x.width.value], [2**64 // far - token, GRAIN.value, token, 1]
    base = Address(x.data, TOUCHED.value)  # Memory is mapped in larger pages, so all of that exists.
    return TensorDescriptor(base, shape, strides, [1, 1, SIDE.value, WIDE.value], BOX.value)


def describe_matrices(x: Tensor | None, side: int) -> Any:
    """For a [slots,HV,...] tensor of matrices, in tiles of `side` by `side`."""
    if x is None:
        return None
    slots, heads, rows, columns = x.shape
    shape, strides = [1, slots * heads, rows, columns], [x.numel(), rows * columns, columns, 1]
    return TensorDescriptor(Address(x, 1), shape, strides, [1, 1, side, side], BOX.value)


@gluon.jit
def chunk_box(x: Rows, s: Span) -> tuple:
    length = gl.minimum(s.length, SIDE)
    end = (x.data.to(gl.int64) & (TOUCHED - 1)) // 2 + row_offset(x, s.batch, s.head, s.start + length)
    return FAR, (end >> 3).to(gl.int32), FAR - length, 0


@gluon.jit
def matrix_box(s: Span) -> tuple:
    return 0, s.chunk.to(gl.int32), 0, 0


@gluon.jit
def state_box(s: Span, spec: gl.constexpr, COMPACT: gl.constexpr) -> tuple:
    """Past the end, if the state is a zero that is not kept."""
    slot, kept = state_slot(s, spec, COMPACT)
    return 0, gl.where(kept, slot.to(gl.int32), FAR), 0, 0


@gluon.jit
def as_box(tile: Shared) -> Shared:
    return reinterpret(tile, tile.dtype, [1, 1, tile.shape[0], tile.shape[1]], BOX)


@gluon.jit
def copy_in(tile: Shared, described: Described, box: "tuple", signal: Shared) -> None:
    tma_load(described, box, signal, as_box(tile))


@gluon.jit
def copy_out(described: Described, box: "tuple", tile: Shared) -> None:
    tma_store(described, box, as_box(tile))


@gluon.jit
def await_copies_out() -> None:
    """Until their tiles have been read."""
    tma.store_wait(0)


@gluon.jit
def new_signals(count: gl.constexpr, givers: gl.constexpr = 1) -> Shared:
    """Make none that goes unused. The compiler lays a tile over it, which the GPU spoils when it switches processes."""
    signals = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(count):
        mbarrier.init(signals.index(index), givers)
    return signals


@gluon.jit
def expect(signals: Shared, step: gl.tensor, numbers: gl.constexpr) -> Shared:
    """Give this step's signal once copies have brought so many 16-bit numbers."""
    signal = signals.index(step % signals.shape[0])
    barrier()
    mbarrier.expect(signal, 2 * numbers)
    return signal


@gluon.jit
def give(signals: Shared, step: gl.tensor) -> None:
    """After a barrier."""
    mbarrier.arrive(signals.index(step % signals.shape[0]))


@gluon.jit
def await_signal(signals: Shared, step: gl.tensor) -> None:
    mbarrier.wait(signals.index(step % signals.shape[0]), step // signals.shape[0] & 1)


@gluon.jit
def await_room(signals: Shared, step: gl.tensor) -> None:
    """Wait for the signal of the step that last used this one's place in the ring, if there is one."""
    await_signal(signals, step + signals.shape[0])


@gluon.jit
def warm(at: gl.tensor) -> None:
    """Start to bring the 64 bytes at each pointer into the L2 cache."""
    gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [at], gl.int32, is_pure=False, pack=1)


@gluon.jit
def warm_part(x: gl.tensor, slot: gl.tensor, size: gl.constexpr, most: gl.constexpr) -> None:
    """A chunk's `size` numbers in a [slots,HV,...] tensor. `most` is a power of two that is no smaller."""
    if x is not None:
        grain: gl.constexpr = 512 // x.dtype.element_ty.primitive_bitwidth
        n = gl.arange(0, most // grain, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        warm(x + slot * size + gl.minimum(n * grain, size - 1))
