"""Products of tiles: on Hopper by the warpgroup, while it does other work, and on other cards by each warp at once.

Either way a warp holds 16 rows of the result, in the same registers. The compiler takes a product for done when it
starts, and reuses a buffer after its last mention. So between `start_product` and `finish` a kernel may fill only
buffers that the product cannot be reading: that is, where its operands are mentioned again later.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper

from fla.ops.kernels.gluon.moves import pin
from fla.ops.kernels.gluon.tiles import PRODUCT, SIDE, Shared
from fla.runtime.gluon import barrier

BY_WARPS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))  # PRODUCT, as other cards name it


@gluon.jit
def transposed(tile: Shared) -> Shared:
    return tile.permute((1, 0))


@gluon.jit
def left_operand(a: gl.tensor, dtype: gl.constexpr, spec: gl.constexpr) -> gl.tensor:
    """A tile in the layout of a product's result stays in the same registers."""
    layout: gl.constexpr = gl.DotOperandLayout(0, PRODUCT if spec.warpgroups else BY_WARPS, 2)
    if isinstance(a, gl.shared_memory_descriptor):
        return a if spec.warpgroups else a.load(layout)
    else:
        return gl.convert_layout(a.to(dtype), layout, assert_trivial=True)


@gluon.jit
def start_product(a: gl.tensor, b: Shared, spec: gl.constexpr, total: gl.tensor = None) -> gl.tensor:
    """total + a @ b, once it is through `finish`. a is shared too, or else is rounded to b's dtype."""
    left = left_operand(a, b.dtype, spec)
    start = gl.zeros([SIDE, SIDE], gl.float32, PRODUCT) if total is None else total
    if spec.warpgroups:
        return hopper.warpgroup_mma(left, b, start, use_acc=total is not None, is_async=True)
    else:
        right = b.load(gl.DotOperandLayout(1, BY_WARPS, 2))
        result = ampere.mma_v2(left, right, gl.convert_layout(start, BY_WARPS, assert_trivial=True))
        return gl.convert_layout(result, PRODUCT, assert_trivial=True)


@gluon.jit
def finish(products: "tuple", spec: gl.constexpr) -> tuple:
    if not spec.warpgroups:
        return products
    elif len(products) == 1:
        return (hopper.warpgroup_mma_wait(0, products),)
    else:
        return hopper.warpgroup_mma_wait(0, products)


@gluon.jit
def product(a: gl.tensor, b: Shared, spec: gl.constexpr, total: gl.tensor = None) -> gl.tensor:
    return finish((start_product(a, b, spec, total),), spec)[0]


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
