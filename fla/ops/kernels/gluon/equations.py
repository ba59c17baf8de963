"""The terms of a chunk that the stages and fused/ both compute. Their callers decide what waits for what.

A scan's tiles are transposed: they have a row for each value, and a column for each token or key channel.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.ops.kernels.gluon.products import start_product
from fla.ops.kernels.gluon.tiles import Shared


@gluon.jit
def weigh(
    tile: gl.tensor, decays: gl.tensor, sizes: gl.tensor, scale: gl.tensor = 1.0, MINUS: gl.constexpr = False
) -> gl.tensor:
    """Qg, Kg or Wd from q or k as they were given, and Aqw or Akw from their pairs; or the way back, for a gradient.

    Each row has a size, which may be shelved. The order of the factors decides the bits.
    """
    tile *= decays
    if isinstance(sizes, gl.shared_memory_descriptor):
        sizes = sizes.load(gl.SliceLayout(1, tile.type.layout))
    sizes *= scale
    return tile * (-sizes if MINUS else sizes)[:, None]


@gluon.jit
def scaled(tile: gl.tensor, factor: Shared, spec: gl.constexpr, MINUS: gl.constexpr = False) -> gl.tensor:
    """With one decay a head, q and k stand for Qg, Kg and Wd, and their factors go to the other operand."""
    row = 1.0 if spec.per_channel else factor.load(gl.SliceLayout(0, tile.type.layout))[None, :]
    return tile * (-row if MINUS else row)


@gluon.jit
def surprise_of(values: gl.tensor, predicted: gl.tensor, to_kg: Shared, spec: gl.constexpr) -> gl.tensor:
    """V - Kg S, which Y turns into E"""
    return values - scaled(predicted, to_kg, spec)


@gluon.jit
def start_error_grads(do: Shared, scores: Shared, carried: gl.tensor, to_wd: Shared, spec: gl.constexpr) -> gl.tensor:
    """dE = Aqw^T dO + Wd dS, which Y^T turns into dV"""
    return start_product(do, scores, spec, scaled(carried, to_wd, spec))
