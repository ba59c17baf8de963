"""../decays.py for a warpgroup's tiles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.ops.kernels.decays import anchor_of, head_sums
from fla.ops.kernels.hopper.tiles import (
    PRODUCT,
    SIDE,
    VECTOR,
    Shared,
    by_column,
    by_row,
    columns_before,
    left,
    product,
    row_index,
    token_indices,
)


@gluon.jit
def head_decays(g: gl.tensor, spec: gl.constexpr) -> tuple:
    """With one decay a head: 2^G, 2^(G_end - G), 2^G_end, and 2^(G[i] - G[j]) for j <= i, zero above."""
    _, i, j = token_indices()
    sums, end = head_sums(g, gl.arange(0, SIDE, VECTOR), spec)
    G = by_row(sums)
    between = gl.where(j <= i, gl.exp2(G[:, None] - by_column(sums)[None, :]), 0.0)
    return gl.exp2(G), gl.exp2(end - G), gl.exp2(end), between


@gluon.jit
def from_start(gates: Shared) -> gl.tensor:
    """2^G"""
    return gl.exp2(product(left(columns_before(row_index(PRODUCT) + 1, gl.float16), gl.float16), gates))


@gluon.jit
def to_end(gates: Shared) -> gl.tensor:
    """2^(G_end - G)"""
    return gl.exp2(product(left(1 - columns_before(row_index(PRODUCT) + 1, gl.float16), gl.float16), gates))


@gluon.jit
def gap_to_anchor(gates: Shared, half: gl.tensor, spec: gl.constexpr) -> gl.tensor:
    """G - G[anchor], summed from only the gates between the two."""
    t = row_index(PRODUCT)
    weights = columns_before(t + 1, gl.float16) - columns_before(anchor_of(t, half, spec) + 1, gl.float16)
    return product(left(weights, gl.float16), gates)


@gluon.jit
def level_columns(closed_at: gl.tensor, half: gl.tensor) -> tuple:
    """The run of columns that this level pairs each row with, as a start and a count. It may pass the diagonal."""
    t = row_index(PRODUCT)
    return t & -(2 * half), gl.where(closed_at == half, 2 * half, gl.where(closed_at < half, t & half, 0))
