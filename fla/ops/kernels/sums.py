"""Add up the parts of gradients to which several programs contribute, all in one launch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fla.ops.kernels.compiler import kernel
from fla.ops.kernels.tiles import cdiv, constant, like

BLOCK = tl.constexpr(2048)


class Sum(NamedTuple):
    parts: Tensor  # Contiguous [B,T,heads,count,width]
    total: Tensor  # Contiguous [B,T,heads,width]
    heads: Any
    count: Any
    width: Any


@triton.jit
def add_parts(x: Sum, tokens: tl.tensor) -> None:
    start, size = tl.program_id(0).to(tl.int64) * BLOCK, tl.cast(tokens, tl.int64) * (x.heads * x.width)
    if start < size:
        at, total = start + tl.arange(0, BLOCK), tl.full([BLOCK], 0.0, tl.float32)
        for part in tl.static_range(x.count):
            total += tl.load(x.parts + (at // x.width * x.count + part) * x.width + at % x.width, at < size, 0.0)
        tl.store(x.total + at, total, at < size)


@kernel("tokens")
def sum_parts_kernel(sums: "tuple", tokens: int) -> None:
    """`sums` ends in a constant, for the reason given in tiles.py."""
    for index in tl.static_range(len(sums) - 1):
        add_parts(sums[index], tokens)


def sum_parts(grads: Sequence[Tensor | None], inputs: Sequence[Tensor | None], launch: Any) -> list[Tensor | None]:
    """Each gradient in its input's shape. A larger one has a part for each value head or block of channels."""
    totals, sums = list(grads), []
    for index, (grad, x) in enumerate(zip(grads, inputs, strict=True)):
        if grad is not None and x is not None and grad.shape != x.shape:
            B, T, heads, width = x.shape
            total = totals[index] = like(x)
            count = grad.shape[2] * grad.shape[3] // (heads * width)
            sums.append(Sum(grad, total, constant(heads), constant(count), constant(width)))
    if sums:
        launch(sum_parts_kernel, cdiv(max(s.total.numel() for s in sums), BLOCK.value), (*sums, constant(0)), B * T)
    return totals
