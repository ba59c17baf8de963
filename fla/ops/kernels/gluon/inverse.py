"""Y = (I + L)^-1 for the part of L below the diagonal, by doubling the inverted diagonal blocks.

Those blocks keep the corners of L apart, so the corners can be cut from a product with all of L. Blocks of up to 16
tokens lie within one warp, which doubles them in its registers and waits for no other.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.ops.kernels.gluon.products import BLOCKS, block_indices, block_products, product, publish
from fla.ops.kernels.gluon.tiles import PRODUCT, SIDE, column_parts, only_before, row_index, share


@gluon.jit
def halved(tile: gl.tensor) -> gl.tensor:
    """As float16. Before a product with a mask, the compiler would round one number at a time."""
    if tile.dtype == gl.float16:
        return tile
    else:
        return gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0,$2,$1;", "=r,r,r", [tile], gl.float16, True, pack=2)


@gluon.jit
def corners(tile: gl.tensor, i: gl.tensor, j: gl.tensor, bit: gl.constexpr) -> gl.tensor:
    """What lies between each diagonal block of 2^bit tokens and its neighbour."""
    return halved(tile) * (i >> bit == (j >> bit ^ 1)).to(gl.float16)


@gluon.jit
def invert_blocks(negated: gl.tensor) -> gl.tensor:
    """The diagonal blocks of 16 tokens, and zeros around them."""
    own = row_index(PRODUCT)[:, None] >> 4 == column_parts()[0] >> 4
    own = gl.reshape(own.to(gl.float16), [4, 16, 4, 16])
    gathered = gl.sum(gl.reshape(negated, [4, 16, 4, 16]) * own, 2)
    blocks = gl.convert_layout(gathered, BLOCKS, assert_trivial=True)
    i, j = block_indices()
    identity = (i == j).to(gl.float16)
    inverse = corners(blocks, i, j, 0) + identity
    for bit in gl.static_range(1, 4):
        inverse = block_products(corners(block_products(inverse, blocks), i, j, bit) + identity, inverse)
    spread = gl.convert_layout(inverse, gathered.type.layout, assert_trivial=True).expand_dims(2) * own
    return gl.convert_layout(gl.reshape(spread, [SIDE, SIDE]), PRODUCT, assert_trivial=True)


@gluon.jit
def invert(L: gl.tensor, spec: gl.constexpr) -> gl.tensor:
    j, L = column_parts()[0], only_before(row_index(PRODUCT), halved(-L))
    negated, inverse = share(L, gl.float16), invert_blocks(L)
    for bit in gl.static_range(4, 6):
        blocks = share(inverse, gl.float16)
        publish(spec)
        step = corners(product(inverse, negated, spec), row_index(PRODUCT)[:, None], j, bit)
        inverse = product(step, blocks, spec, inverse.to(gl.float32))
    return inverse
