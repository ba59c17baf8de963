"""The layouts of a warpgroup's tiles, and how it moves and multiplies them.

The compiler places the barriers around shared memory, and reuses a buffer after its last mention. It takes an
asynchronous product for done when it starts. So between `start_product` and `finish` a kernel may fill only buffers
that the product cannot be reading: in the scans, whose operands are never freed.
"""

from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from fla.ops.kernels.tiles import Rows, Span, row_start, store_tile
from fla.runtime.gluon import async_load, barrier, reinterpret

SIDE = gl.constexpr(64)  # Tokens in a chunk, and channels in a block
PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))  # Of a product's result
LINES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # For global memory: 16 bytes a thread
COLUMNS = gl.constexpr(gl.BlockedLayout([16, 1], [1, 32], [1, 4], [1, 0]))  # One column a thread
VECTOR = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))  # One number a token, all of them in each warp
SPREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # One number a thread
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))  # In shared memory: a tile of 16-bit numbers
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))  # And a vector

Shared: TypeAlias = gl.shared_memory_descriptor


@gluon.jit
def row_index(layout: gl.constexpr, size: gl.constexpr = SIDE) -> gl.tensor:
    return gl.arange(0, size, gl.SliceLayout(1, layout))


@gluon.jit
def column_index(layout: gl.constexpr, size: gl.constexpr = SIDE) -> gl.tensor:
    return gl.arange(0, size, gl.SliceLayout(0, layout))


@gluon.jit
def token_indices() -> tuple:
    """A chunk's tokens as a vector t, a column i and a row j, all to go with products."""
    t = row_index(PRODUCT)
    return t, t[:, None], column_index(PRODUCT)[None, :]


@gluon.jit
def column_parts() -> tuple:
    """The row j, which takes 16 registers, as a sum with no common bits: constants, and one number for each thread."""
    j = column_index(PRODUCT)[None, :]
    return j & ~6, j & 6


@gluon.jit
def by_row(vector: gl.tensor) -> gl.tensor:
    return gl.convert_layout(vector, gl.SliceLayout(1, PRODUCT))


@gluon.jit
def by_column(vector: gl.tensor) -> gl.tensor:
    return gl.convert_layout(vector, gl.SliceLayout(0, PRODUCT))


@gluon.jit
def column_sums(tile: gl.tensor) -> gl.tensor:
    """From LINES to COLUMNS. Each sum stays within a thread, which is far faster than `gl.sum` across warps."""
    sixteen_rows = gl.sum(gl.reshape(tile, [tile.shape[0] // 16, 16, tile.shape[1]]), 0)
    return gl.sum(gl.convert_layout(sixteen_rows, COLUMNS), 0)


@gluon.jit
def share(tile: gl.tensor, dtype: gl.constexpr = gl.bfloat16) -> Shared:
    layout: gl.constexpr = gl.NVMMASharedLayout(128, dtype.primitive_bitwidth)
    return gl.allocate_shared_memory(dtype, tile.shape, layout, tile.to(dtype))


@gluon.jit
def new_shared(rows: gl.constexpr, columns: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(gl.bfloat16, [rows, columns], SWIZZLED)


@gluon.jit
def block_of(tile: Shared, block: gl.tensor) -> Shared:
    """64 columns of a wider tile. The layout stores such blocks one after another."""
    return reinterpret(tile, tile.dtype, [tile.shape[1] // SIDE, SIDE, SIDE], tile.layout).index(block)


@gluon.jit
def widen(tile: gl.tensor) -> gl.tensor:
    """bfloat16 as float32, in two instructions a pair where the compiler takes three."""
    code: gl.constexpr = "{.reg .b32 pair; mov.b32 pair,$2; shl.b32 $0,pair,16; and.b32 $1,pair,0xffff0000;}"
    return gl.inline_asm_elementwise(code, "=r,=r,r", [tile], gl.float32, is_pure=True, pack=2)


@gluon.jit
def read(tile: Shared) -> gl.tensor:
    return widen(tile.load(PRODUCT))


@gluon.jit
def fetch_into(tile: Shared, x: Rows, s: Span, first: gl.tensor) -> None:
    """Start to copy a chunk's channels from `first` on. Rows outside the span become zero."""
    t, d = row_index(LINES)[:, None], first + column_index(LINES, tile.shape[1])[None, :]
    at = row_start(x, s.batch, s.head, s.start) + (t * x.token + d)
    async_load(tile, at, t < s.length)


@gluon.jit
def fetch(x: Rows, s: Span, first: gl.tensor, width: gl.constexpr) -> Shared:
    tile = new_shared(SIDE, width)
    fetch_into(tile, x, s, first)
    return tile


@gluon.jit
def fetch_state(states: gl.tensor, s: Span, first: gl.tensor, spec: gl.constexpr) -> Shared:
    """Start to copy a block of key channels of a chunk's [V,K] state."""
    tile, e, d = new_shared(spec.V, SIDE), row_index(LINES, spec.V)[:, None], first + column_index(LINES)[None, :]
    async_load(tile, states + s.chunk * (spec.V * spec.K) + (e * spec.K + d))
    return tile


@gluon.jit
def pin_loads() -> None:
    """Start the loads above now. The assembler would put each off until its use, and then wait for them in turn.

    No load sinks past a barrier, and no arithmetic rises past a loop. This one never repeats.
    """
    code: gl.constexpr = "{.reg .pred p; again: setp.ne.b32 p,0,0; bar.red.or.pred p,0,p; @p bra.uni again;}"
    gl.inline_asm_elementwise(code, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def await_fetches() -> None:
    hopper.async_copy.commit_group()
    hopper.async_copy.wait_group(0)
    publish()


@gluon.jit
def publish() -> None:
    """Between writing shared memory and a product that reads it."""
    hopper.fence_async_shared()
    barrier()


@gluon.jit
def store_block(x: Rows, s: Span, first: gl.tensor, tile: gl.tensor) -> None:
    store_tile(x, s, row_index(LINES)[:, None], first + column_index(LINES)[None, :], share(tile).load(LINES))


@gluon.jit
def square_offsets(s: Span) -> gl.tensor:
    """Of a chunk's matrix in a [slots,HV,C,C] tensor."""
    return s.chunk * (SIDE * SIDE) + (row_index(LINES)[:, None] * SIDE + column_index(LINES)[None, :])


@gluon.jit
def store_square(x: gl.tensor, s: Span, tile: gl.tensor) -> None:
    gl.store(x + square_offsets(s), share(tile).load(LINES))


@gluon.jit
def left(tile: gl.tensor, dtype: gl.constexpr = gl.bfloat16, result: gl.constexpr = PRODUCT) -> gl.tensor:
    """One product's result as the next one's left operand, which stays in the same registers."""
    return gl.convert_layout(tile.to(dtype), gl.DotOperandLayout(0, result, 2), assert_trivial=True)


@gluon.jit
def transposed(tile: Shared) -> Shared:
    return tile.permute((1, 0))


@gluon.jit
def start_product(a: gl.tensor, b: Shared, total: gl.tensor = None) -> gl.tensor:
    """total + a @ b, once it is through `finish`. a is shared too, or comes from `left`."""
    if total is None:
        return hopper.warpgroup_mma(a, b, gl.zeros([SIDE, SIDE], gl.float32, PRODUCT), use_acc=False, is_async=True)
    else:
        return hopper.warpgroup_mma(a, b, total, is_async=True)


@gluon.jit
def finish(products: "tuple") -> tuple:
    return hopper.warpgroup_mma_wait(0, products)


@gluon.jit
def product(a: gl.tensor, b: Shared, total: gl.tensor = None) -> gl.tensor:
    return finish((start_product(a, b, total),))


@gluon.jit
def columns_before(bound: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """1 where j < bound[i] and 0 elsewhere, two entries to an instruction.

    It is marked impure so that it stays inside loops: kept across one, it would take 16 registers.
    """
    fixed, own = column_parts()
    j, bound = gl.broadcast(fixed.to(dtype), (bound[:, None] - own).to(dtype))
    code: gl.constexpr = "set.lt.f16x2.f16x2 $0,$1,$2;" if dtype == gl.float16 else "set.lt.bf16x2.bf16x2 $0,$1,$2;"
    return gl.inline_asm_elementwise(code, "=r,r,r", [j, bound], j.dtype, is_pure=False, pack=2)
