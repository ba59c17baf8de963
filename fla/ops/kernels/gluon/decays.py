"""../decays.py for Gluon's tiles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.ops.kernels.decays import anchor_of
from fla.ops.kernels.gluon.products import product
from fla.ops.kernels.gluon.tiles import (
    PRODUCT,
    Shared,
    columns_before,
    columns_of,
    keys_layout,
    pairs_layout,
    row_and_column,
    rows_of,
    token_index,
    widen,
)

STRETCH = gl.constexpr(16.0)


@gluon.jit
def decay_ratios(sums: Shared) -> gl.tensor:
    """With one decay a head: 2^(G[i] - G[j]), which may overflow above the diagonal."""
    layout: gl.constexpr = pairs_layout(gl.num_warps())
    return gl.exp2(rows_of(sums, 0, layout) - columns_of(sums, 0, layout))


@gluon.jit
def decays_between(sums: Shared) -> gl.tensor:
    i, j = row_and_column()
    return gl.where(j <= i, decay_ratios(sums), 0.0)


@gluon.jit
def head_decays(G: gl.tensor, end: gl.tensor) -> tuple:
    """From `head_sums`: 2^G and 2^(G_end - G)."""
    return gl.exp2(G), gl.exp2(end - G)


@gluon.jit
def weights_before(bound: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """The left operand that sums each token's rows before its `bound`. Every four warps need all of it."""
    warps: gl.constexpr = gl.num_warps()
    return columns_before(bound, dtype, PRODUCT if warps == 4 else gl.DotOperandLayout(0, keys_layout(warps), 2))


@gluon.jit
def from_start(gates: Shared, spec: gl.constexpr) -> gl.tensor:
    """2^G"""
    return gl.exp2(product(weights_before(token_index() + 1, gl.float16), gates, spec))


@gluon.jit
def to_end(gates: Shared, spec: gl.constexpr) -> gl.tensor:
    """2^(G_end - G)"""
    return gl.exp2(product(1 - weights_before(token_index() + 1, gl.float16), gates, spec))


@gluon.jit
def gap_to_anchor(gates: Shared, half: gl.tensor, spec: gl.constexpr) -> gl.tensor:
    """G - G[anchor], summed from only the gates between the two."""
    t = token_index()
    weights = weights_before(t + 1, gl.float16) - weights_before(anchor_of(t, half, spec) + 1, gl.float16)
    return product(weights, gates, spec)


@gluon.jit
def level_columns(closed_at: gl.tensor, half: gl.tensor) -> tuple:
    """The run of columns that this level pairs each row with, as a start and a count. It may pass the diagonal."""
    t = token_index()
    return t & -(2 * half), gl.where(closed_at == half, 2 * half, gl.where(closed_at < half, t & half, 0))


@gluon.jit
def portions(x: gl.tensor, spec: gl.constexpr) -> tuple:
    """A level's operands need bfloat16's range. Float16's precision then takes two products, or parts, for each a b.

    The first has 15/16 of a, and b. The second has what is left of a, and b with its rounding error stretched 16 times
    the other way, so that the errors cancel. This gives a's parts, and `stretched` one of b or any further factor.
    """
    if spec.operand_parts == 1:
        return (x.to(gl.bfloat16),)
    else:
        most = (x * (1 - 1 / STRETCH)).to(gl.bfloat16)
        return most, (x - widen(most)).to(gl.bfloat16)


@gluon.jit
def stretched(x: gl.tensor, part: gl.tensor, spec: gl.constexpr) -> gl.tensor:
    if spec.operand_parts > 1 and part == 1:
        x += (STRETCH - 1) * (x - widen(x.to(gl.bfloat16)))
    return x.to(gl.bfloat16)
