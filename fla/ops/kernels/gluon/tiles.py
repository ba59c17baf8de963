"""The layouts of a program's tiles, in registers and in shared memory. The compiler places the barriers."""

from typing import Any, TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.runtime.gluon import reinterpret


@gluon.constexpr_function
def product_layout(rows: int, columns: int, warps: int = 0) -> Any:
    """Of a product's result. Each warp has 16 rows, and if there are more `warps` they share the columns."""
    across = max(16 * warps // rows, 1)
    return gl.NVMMADistributedLayout([3, 0], [rows // 16, across], [16, columns // across, 16])


@gluon.constexpr_function
def width_of(warps: int) -> int:
    """The channels in a program's tiles."""
    return 16 * warps


@gluon.constexpr_function
def keys_layout(warps: int) -> Any:
    """A row for each of a chunk's tokens, and a column for each of the program's channels"""
    return product_layout(64, width_of(warps), warps)


@gluon.constexpr_function
def pairs_layout(warps: int) -> Any:
    """A row and a column for each token"""
    return product_layout(64, 64, warps)


@gluon.constexpr_function
def line_threads(columns: int, warps: int) -> int:
    return min(columns // 8, 2 * warps)


@gluon.constexpr_function
def lines_layout(columns: int, warps: int) -> Any:
    """For global memory: eight numbers in a row to a thread."""
    across = line_threads(columns, warps)
    return gl.BlockedLayout([1, 8], [32 // across, across], [warps, 1], [1, 0])


@gluon.constexpr_function
def columns_layout(warps: int) -> Any:
    """One column a thread"""
    return gl.BlockedLayout([16, 1], [1, 32], [1, warps], [1, 0])


@gluon.constexpr_function
def vector_layout(warps: int) -> Any:
    """One number a token, all of them in each warp"""
    return gl.BlockedLayout([2], [32], [warps], [0])


SIDE = gl.constexpr(64)  # Tokens in a chunk, and channels in a block
PRODUCT = gl.constexpr(product_layout(64, 64))
LINES = gl.constexpr(lines_layout(64, 4))
VECTOR = gl.constexpr(vector_layout(4))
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
def column_parts(layout: gl.constexpr = PRODUCT) -> tuple:
    """The row j, which takes 16 registers, as a sum with no common bits: constants, and one number for each thread."""
    j = column_index(layout)[None, :]
    return j & ~6, j & 6


@gluon.jit
def token_index() -> gl.tensor:
    return row_index(keys_layout(gl.num_warps()))


@gluon.jit
def row_and_column() -> tuple:
    """An entry's i and j, only to compare with each other. Both lack the thread's own part, so j takes no registers."""
    layout: gl.constexpr = pairs_layout(gl.num_warps())
    fixed, own = column_parts(layout)
    return row_index(layout)[:, None] - own, fixed


@gluon.jit
def shelve(numbers: gl.tensor) -> Shared:
    """Where a vector waits, or changes its layout. Left in registers it would be spilled, once for each thread."""
    return gl.allocate_shared_memory(numbers.dtype, numbers.shape, PLAIN, numbers)


@gluon.jit
def by_row(shelf: Shared) -> gl.tensor:
    return shelf.load(gl.SliceLayout(1, keys_layout(gl.num_warps())))


@gluon.jit
def as_rows(numbers: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    """All layouts of products with 64 rows give a thread the same two."""
    return gl.convert_layout(numbers, gl.SliceLayout(1, layout), assert_trivial=True)


@gluon.jit
def by_column(shelf: Shared, layout: gl.constexpr = PRODUCT) -> gl.tensor:
    return shelf.load(gl.SliceLayout(0, layout))


@gluon.jit
def own_sums(tile: gl.tensor) -> gl.tensor:
    """Add up the rows that a thread holds in lines, which leaves 16."""
    return gl.sum(gl.reshape(tile, [tile.shape[0] // 16, 16, tile.shape[1]]), 0)


@gluon.jit
def column_sums(tile: gl.tensor) -> gl.tensor:
    """From lines to a column a thread. Sums within a thread are far faster than `gl.sum` across warps."""
    return gl.sum(gl.convert_layout(own_sums(tile), columns_layout(gl.num_warps())), 0)


@gluon.jit
def share(tile: gl.tensor, dtype: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(dtype, tile.shape, SWIZZLED, tile.to(dtype))


@gluon.jit
def new_tiles(count: gl.constexpr, columns: gl.constexpr, spec: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(spec.operand, [count, SIDE, columns], SWIZZLED)


@gluon.jit
def new_tile(rows: gl.constexpr, columns: gl.constexpr, spec: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(spec.operand, [rows, columns], SWIZZLED)


@gluon.jit
def vector(vectors: Shared, index: gl.constexpr) -> Shared:
    """One of several, each with a number for every token."""
    return vectors.slice(index * SIDE, SIDE)


@gluon.jit
def rows_of(vectors: Shared, index: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    return vector(vectors, index).load(gl.SliceLayout(1, layout))[:, None]


@gluon.jit
def columns_of(vectors: Shared, index: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    return by_column(vector(vectors, index), layout)[None, :]


@gluon.jit
def block_of(tile: Shared, block: gl.tensor) -> Shared:
    """64 columns of a wider tile. The layout stores such blocks one after another."""
    return reinterpret(tile, tile.dtype, [tile.shape[1] // SIDE, tile.shape[0], SIDE], tile.layout).index(block)


@gluon.jit
def widen(tile: gl.tensor) -> gl.tensor:
    """As float32. A pair of bfloat16 takes two instructions, where the compiler takes three."""
    if tile.dtype == gl.bfloat16:
        code: gl.constexpr = "{.reg .b32 pair; mov.b32 pair,$2; shl.b32 $0,pair,16; and.b32 $1,pair,0xffff0000;}"
        return gl.inline_asm_elementwise(code, "=r,=r,r", [tile], gl.float32, is_pure=True, pack=2)
    else:
        return tile.to(gl.float32)


@gluon.jit
def read(tile: Shared) -> gl.tensor:
    return widen(tile.load(product_layout(tile.shape[0], tile.shape[1], gl.num_warps())))


@gluon.jit
def to_compare(bound: gl.tensor, layout: gl.constexpr) -> tuple:
    """j and bound[i] in float16, of which one instruction compares two pairs."""
    fixed, own = column_parts(layout)
    return gl.broadcast(fixed.to(gl.float16), (as_rows(bound, layout)[:, None] - own).to(gl.float16))


@gluon.jit
def columns_before(bound: gl.tensor, dtype: gl.constexpr, layout: gl.constexpr = PRODUCT) -> gl.tensor:
    """1 where j < bound[i] and 0 elsewhere.

    It is marked impure so that it stays inside loops: kept across one, it would take 16 registers.
    """
    j, bound = to_compare(bound, layout)
    if dtype == gl.float16:
        return gl.inline_asm_elementwise("set.lt.f16x2.f16x2 $0,$1,$2;", "=r,r,r", [j, bound], gl.float16, False, 2)
    else:  # Cards before Hopper cannot compare bfloat16.
        code: gl.constexpr = "set.lt.u32.f16x2 $0,$1,$2; and.b32 $0,$0,0x3f803f80;"
        return gl.inline_asm_elementwise(code, "=r,r,r", [j, bound], gl.bfloat16, is_pure=False, pack=2)


@gluon.jit
def only_before(bound: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """A 16-bit tile where j < bound[i], and 0 elsewhere."""
    j, bound = to_compare(bound, PRODUCT)
    code: gl.constexpr = "{.reg .b32 kept; set.lt.u32.f16x2 kept,$1,$2; and.b32 $0,kept,$3;}"
    return gl.inline_asm_elementwise(code, "=r,r,r,r", [j, bound, tile], tile.dtype, is_pure=False, pack=2)
