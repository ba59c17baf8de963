"""Add up the parts of gradients to which several programs contribute."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fla.ops.inputs import GateTensors, Tensors
from fla.ops.kernels.tiles import cdiv, constant, like
from fla.runtime.compiler import kernel
from fla.runtime.replay import launch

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


def sum_parts(grads: Sequence[Tensor | None], inputs: Sequence[Tensor | None]) -> list[Any]:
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


@kernel("slots")
def parameter_grads_kernel(
    sums: tl.tensor,
    dA_log: tl.tensor,
    ddt_bias: tl.tensor,
    slots: int,
    heads: tl.constexpr,
    D: tl.constexpr,
    BD: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
) -> None:
    """Two programs take a head: one for A_log, and one for dt_bias."""
    head, slot = tl.program_id(0) // 2, tl.arange(0, 8 * BLOCK // BD)[:, None]
    overall = tl.full([], 0.0, tl.float32)
    for first in range(0, D, BD):
        d, totals = first + tl.arange(0, BD), tl.full([slot.numel, BD], 0.0, tl.float32)
        for start in range(0, slots, slot.numel):
            at = ((start + slot).to(tl.int64) * (2 * heads) + tl.program_id(0)) * D + d[None, :]
            totals += tl.load(sums + at, (start + slot < slots) & (d[None, :] < D), 0.0)
        total = tl.sum(totals, 0)
        overall += tl.sum(total, 0)
        if ddt_bias is not None and PER_CHANNEL:
            tl.store(ddt_bias + head * D + d, total, (d < D) & (tl.program_id(0) % 2 == 1))
    if dA_log is not None:
        tl.store(dA_log + head, overall, tl.program_id(0) % 2 == 0)
    if ddt_bias is not None and not PER_CHANNEL:
        tl.store(ddt_bias + head, overall, tl.program_id(0) % 2 == 1)


def parameter_grads(x: Tensors | GateTensors, sums: Tensor | None) -> list[Any]:
    """The gradients of A_log and dt_bias, from the kernels' partial sums [slots,HV,2,D or parts]."""
    if sums is None:
        return [None, None]
    (slots, heads, _, D), grads = sums.shape, [None if y is None else like(y) for y in (x.A_log, x.dt_bias)]
    config = {"BD": min(256, triton.next_power_of_2(D)), "PER_CHANNEL": x.g.shape[3] > 1, "num_warps": 16}
    launch(parameter_grads_kernel, 2 * heads, sums, *grads, slots, heads, D, **config)
    return grads
