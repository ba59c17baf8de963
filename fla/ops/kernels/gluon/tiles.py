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
def lines_layout(columns: int, warps: int) -> Any:
    """For global memory: eight numbers in a row to a thread."""
    return gl.BlockedLayout([1, 8], [4, 8] if columns >= 64 else [8, 4], [warps, 1], [1, 0])


SIDE = gl.constexpr(64)  # Tokens in a chunk, and channels in a block
PRODUCT = gl.constexpr(product_layout(64, 64))
LINES = gl.constexpr(lines_layout(64, 4))
COLUMNS = gl.constexpr(gl.BlockedLayout([16, 1], [1, 32], [1, 4], [1, 0]))  # One column a thread
VECTOR = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))  # One number a token, all of them in each warp
LONE = gl.constexpr(gl.BlockedLayout([2], [32], [1], [0]))  # The same, for a warp that works alone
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
def row_and_column() -> tuple:
    """An entry's i and j, only to compare with each other. Both lack the thread's own part, so j takes no registers."""
    fixed, own = column_parts()
    return row_index(PRODUCT)[:, None] - own, fixed


@gluon.jit
def shelve(vector: gl.tensor) -> Shared:
    """Where a vector waits, or changes its layout. Left in registers it would be spilled, once for each thread."""
    return gl.allocate_shared_memory(vector.dtype, vector.shape, PLAIN, vector)


@gluon.jit
def by_row(vector: Shared) -> gl.tensor:
    return vector.load(gl.SliceLayout(1, PRODUCT))


@gluon.jit
def by_column(vector: Shared, layout: gl.constexpr = PRODUCT) -> gl.tensor:
    return vector.load(gl.SliceLayout(0, layout))


@gluon.jit
def own_sums(tile: gl.tensor) -> gl.tensor:
    """Add up the rows that a thread holds in LINES, which leaves 16."""
    return gl.sum(gl.reshape(tile, [tile.shape[0] // 16, 16, tile.shape[1]]), 0)


@gluon.jit
def column_sums(tile: gl.tensor) -> gl.tensor:
    """From LINES to COLUMNS. Each sum stays within a thread, which is far faster than `gl.sum` across warps."""
    return gl.sum(gl.convert_layout(own_sums(tile), COLUMNS), 0)


@gluon.jit
def share(tile: gl.tensor, dtype: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(dtype, tile.shape, SWIZZLED, tile.to(dtype))


@gluon.jit
def new_tiles(count: gl.constexpr, columns: gl.constexpr, spec: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(spec.operand, [count, SIDE, columns], SWIZZLED)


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
def columns_before(bound: gl.tensor, dtype: gl.constexpr, layout: gl.constexpr = PRODUCT) -> gl.tensor:
    """1 where j < bound[i] and 0 elsewhere, two entries to an instruction.

    It is marked impure so that it stays inside loops: kept across one, it would take 16 registers.
    """
    fixed, own = column_parts(layout)
    j, bound = gl.broadcast(fixed.to(gl.float16), (bound[:, None] - own).to(gl.float16))
    if dtype == gl.float16:
        return gl.inline_asm_elementwise("set.lt.f16x2.f16x2 $0,$1,$2;", "=r,r,r", [j, bound], gl.float16, False, 2)
    else:  # Cards before Hopper cannot compare bfloat16.
        code: gl.constexpr = "set.lt.u32.f16x2 $0,$1,$2; and.b32 $0,$0,0x3f803f80;"
        return gl.inline_asm_elementwise(code, "=r,r,r", [j, bound], gl.bfloat16, is_pure=False, pack=2)
