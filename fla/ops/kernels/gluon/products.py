"""Products of tiles: on Hopper by the warpgroup, while it does other work, and on other cards by each warp at once.

Either way a warp holds 16 rows of the result, in the same registers. The compiler takes a product for done when it
starts, and reuses a buffer after its last mention. So between `start_product` and `finish` a kernel may fill only
buffers that the product cannot be reading: that is, where its operands are mentioned again later.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper

from fla.ops.kernels.gluon.moves import pin, unknown_zero
from fla.ops.kernels.gluon.tiles import (
    PRODUCT,
    SIDE,
    Shared,
    as_rows,
    block_of,
    column_index,
    product_layout,
    row_index,
)
from fla.runtime.gluon import barrier, reinterpret

BY_WARPS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))  # PRODUCT, as other cards name it
BLOCKS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8]))  # A [16,16] matrix in each warp


@gluon.jit
def transposed(tile: Shared) -> Shared:
    return tile.permute((1, 0))


@gluon.jit
def left_operand(a: gl.tensor, dtype: gl.constexpr, result: gl.constexpr, spec: gl.constexpr) -> gl.tensor:
    """A tile in the layout of a product's result stays in the same registers."""
    layout: gl.constexpr = gl.DotOperandLayout(0, result if spec.warpgroups else BY_WARPS, 2)
    if isinstance(a, gl.shared_memory_descriptor):
        return a if spec.warpgroups else a.load(layout)
    else:
        return gl.convert_layout(a.to(dtype), layout, assert_trivial=True)


@gluon.jit
def afresh(tile: Shared) -> Shared:
    """The same tile. Else the tensor cores' description of it would be made once, and spilled between products."""
    return reinterpret(tile, tile.dtype, [1, tile.shape[0], tile.shape[1]], tile.layout).index(unknown_zero())


@gluon.jit
def start_product(a: gl.tensor, b: Shared, spec: gl.constexpr, total: gl.tensor = None) -> gl.tensor:
    """total + a @ b, once it is through `finish`. a is shared too, or else is rounded to b's dtype."""
    rows: gl.constexpr = a.shape[0]
    columns: gl.constexpr = b.shape[1]
    layout: gl.constexpr = product_layout(rows, columns, gl.num_warps())
    if spec.fused:
        b = afresh(b)
        if isinstance(a, gl.shared_memory_descriptor):
            a = afresh(a)
    left = left_operand(a, b.dtype, layout, spec)
    start = gl.zeros([rows, columns], gl.float32, layout) if total is None else total
    if spec.warpgroups:
        return hopper.warpgroup_mma(left, b, start, use_acc=total is not None, is_async=True)
    else:
        right = b.load(gl.DotOperandLayout(1, BY_WARPS, 2))
        result = ampere.mma_v2(left, right, gl.convert_layout(start, BY_WARPS, assert_trivial=True))
        return gl.convert_layout(result, PRODUCT, assert_trivial=True)


@gluon.jit
def finish(products: "tuple", spec: gl.constexpr, but: gl.constexpr = 0) -> tuple:
    """Wait for all products `but` the last so many that were started."""
    if not spec.warpgroups:
        return products
    elif len(products) == 1:
        return (hopper.warpgroup_mma_wait(but, products),)
    else:
        return hopper.warpgroup_mma_wait(but, products)


@gluon.jit
def product(a: gl.tensor, b: Shared, spec: gl.constexpr, total: gl.tensor = None) -> gl.tensor:
    return finish((start_product(a, b, spec, total),), spec)[0]


@gluon.jit
def block_products(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Each warp's own a @ b, for float16 in BLOCKS. Transposing b twice gives it a right operand's layout."""
    turn: gl.constexpr = "movmatrix.sync.aligned.m8n8.trans.b16 "
    code: gl.constexpr = turn + "$0,$4;" + turn + "$1,$6;" + turn + "$2,$5;" + turn + "$3,$7;"
    turned = gl.inline_asm_elementwise(code, "=&r,=&r,=&r,=&r,r,r,r,r", [b], gl.float16, is_pure=True, pack=8)
    left = gl.convert_layout(a, gl.DotOperandLayout(0, BLOCKS, 2), assert_trivial=True)
    right = gl.convert_layout(turned.permute((0, 2, 1)), gl.DotOperandLayout(1, BLOCKS, 2), assert_trivial=True)
    return ampere.mma_v2(left, right, gl.zeros(a.shape, gl.float32, BLOCKS)).to(gl.float16)


@gluon.jit
def block_indices() -> tuple:
    square: gl.constexpr = gl.SliceLayout(0, BLOCKS)
    return row_index(square, 16)[:, None][None, :, :], column_index(square, 16)[None, :][None, :, :]


@gluon.jit
def row_squares(tile: Shared, spec: gl.constexpr) -> gl.tensor:
    """Each row's dot product with itself. Multiplying a warp's 16 rows by each other takes far fewer instructions."""
    products = gl.zeros([4, 16, 16], gl.float32, BLOCKS)
    for block in gl.static_range(spec.level_blocks):
        rows = gl.reshape(block_of(tile, block).load(PRODUCT), [4, 16, SIDE])
        left = gl.convert_layout(rows, gl.DotOperandLayout(0, BLOCKS, 2), assert_trivial=True)
        right = gl.convert_layout(rows.permute((0, 2, 1)), gl.DotOperandLayout(1, BLOCKS, 2), assert_trivial=True)
        products = ampere.mma_v2(left, right, products)
    i, j = block_indices()
    return as_rows(gl.reshape(gl.sum(gl.where(i == j, products, 0.0), 2), [SIDE]), PRODUCT)


@gluon.jit
def next_operand(spec: gl.constexpr) -> None:
    """Each warp loads the right operand into registers. Keep the next from coming while the last is still there."""
    if not spec.warpgroups:
        pin()


@gluon.jit
def publish(spec: gl.constexpr) -> None:
    """Between writing shared memory and a product that reads it."""
    if spec.warpgroups:
        hopper.fence_async_shared()
    barrier()
