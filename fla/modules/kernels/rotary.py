"""Turn the first 2 * HALF channels of each head in pairs (i, i + HALF), and copy the others."""

import triton
import triton.language as tl
from torch import Tensor

from fla.modules.kernels.common import gather
from fla.ops.kernels.tiles import cdiv, like
from fla.runtime.compiler import kernel
from fla.runtime.replay import launch, replayed

TILE = 2048


@kernel("rows", "places")
def rotate_kernel(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    y: tl.tensor,
    rows: int,
    places: int,
    BACK: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    HALF: tl.constexpr,
    R: tl.constexpr,
    BH: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """A row is one head of one token. The tables have `places` rows, and repeat for each sequence that has none."""
    row, i = tl.program_id(0).to(tl.int64) * R + tl.arange(0, R)[:, None], tl.arange(0, BH)[None, :]
    at, angle, mask = row * D + i, row // H % places * (2 * HALF) + i, (row < rows) & (i < HALF)
    first, second = tl.load(x + at, mask).to(tl.float32), tl.load(x + at + HALF, mask).to(tl.float32)
    to_first, to_second = -tl.load(sin + angle, mask).to(tl.float32), tl.load(sin + angle + HALF, mask).to(tl.float32)
    if BACK:
        to_first, to_second = to_second, to_first
    tl.store(y + at, first * tl.load(cos + angle, mask).to(tl.float32) + second * to_first, mask)
    tl.store(y + at + HALF, second * tl.load(cos + angle + HALF, mask).to(tl.float32) + first * to_second, mask)
    if D > 2 * HALF:
        d = tl.arange(0, BD)[None, :]
        rest = (row < rows) & (d >= 2 * HALF) & (d < D)
        tl.store(y + row * D + d, tl.load(x + row * D + d, rest), rest)


@replayed
def rotate(back: bool, cos: Tensor, sin: Tensor, *xs: Tensor) -> tuple[Tensor, ...]:
    """Each x is `[B, T, H, D]`, and the tables `[B or 1, T, 2 * HALF]`. With `back`, the transposed rotation."""
    cos, sin, xs = gather(cos, sin, xs)
    ys, half, places = tuple(map(like, xs)), cos.shape[2] // 2, cos.shape[:2].numel()
    for x, y in zip(xs, ys, strict=True):
        (H, D), rows = x.shape[2:], x.shape[:3].numel()
        BD = triton.next_power_of_2(D)
        sizes = H, D, half, cdiv(TILE, BD), triton.next_power_of_2(half), BD
        launch(rotate_kernel, cdiv(rows, sizes[3]), x, cos, sin, y, rows, places, back, *sizes)
    return ys
