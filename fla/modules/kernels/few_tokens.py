"""Linear layers on a few tokens, in one launch with what stands around them. Reading the weights takes all the time.

    y = norm(x) Wᵀ + scale (norm(x) Aᵀ) Bᵀ + bias + residual,   or for a pair of layers,   y = silu(y₀) * y₁

The norm is for one token only. Its divisor is one number, so it is found beside the matmul and applied after it.
"""

from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.modules.kernels.common import activate, gather, locate_block, pick
from fla.modules.kernels.overlap import overlap_config, prefetch, wait
from fla.ops.kernels.configs import OPERANDS
from fla.ops.kernels.tiles import cdiv, constant, like
from fla.runtime.card import KIB, Card, card_of
from fla.runtime.compiler import kernel
from fla.runtime.replay import launch, replayed

AHEAD = 4 * KIB * KIB  # The bytes that one launch may prefetch. More would push each other out of the L2 cache.
SHORT = 9 * KIB * KIB  # A launch with no more bytes than this lets the next one start at once.


class Extra(NamedTuple):
    """What a layer adds to its matmul."""

    bias: Any
    reduced: Any  # x Aᵀ, [tokens, rank]
    up: Any  # B, [width, rank]
    scale: float
    rank: Any


NO_EXTRA = Extra(None, None, None, 0.0, None)


@triton.jit
def start(BT: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SPLIT: tl.constexpr) -> tl.tensor:
    """A sum of products. One token's has a column for each thread, and a split one a tile for each warp."""
    if BT == 1:
        return tl.zeros([BN, BK // 8], tl.float32)
    else:
        return tl.zeros([BT, BN], tl.float32) if SPLIT == 1 else tl.zeros([SPLIT, BT, BN], tl.float32)


@triton.jit
def multiply(total: tl.tensor, x: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """total + x rowsᵀ"""
    if len(x.shape) == 3:
        return tl.dot(x, tl.permute(rows.to(x.dtype), 0, 2, 1), total, input_precision="ieee")
    elif x.shape[0] > 1:
        return tl.dot(x, tl.trans(rows.to(x.dtype)), total, input_precision="ieee")
    else:
        products = x.to(tl.float32) * rows.to(tl.float32)
        return total + tl.sum(tl.reshape(products, [rows.shape[0], rows.shape[1] // 8, 8]), 2)


@triton.jit
def finish(total: tl.tensor, BT: tl.constexpr) -> tl.tensor:
    if BT == 1:
        return tl.sum(total, 1)[None, :]
    else:
        return tl.sum(total, 0) if len(total.shape) == 3 else total


@triton.jit
def load_rows(x: tl.tensor, rows: tl.tensor, count: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    mask = (rows < count)[:, None]
    if WIDTH % columns.numel != 0:
        mask &= columns < WIDTH
    return tl.load(x + rows[:, None].to(tl.int64) * WIDTH + columns, mask, 0.0)


@triton.jit
def add_extra(y: tl.tensor, extra: Extra, t: tl.tensor, tokens: int, n: tl.tensor, width: tl.tensor) -> tl.tensor:
    if extra.bias is not None:
        y += tl.load(extra.bias + n, n < width, 0.0).to(tl.float32)[None, :]
    if extra.up is not None:
        total = start(t.numel, n.numel, 16, 1)
        for first in range(0, extra.rank, 16):
            r = first + tl.arange(0, 16)
            reduced = load_rows(extra.reduced, t, tokens, r, extra.rank)
            total = multiply(total, reduced, load_rows(extra.up, n, width, r, extra.rank))
        y += extra.scale * finish(total, t.numel)
    return y


@kernel("tokens", "ahead")
def few_tokens_kernel(
    xs: "tuple",
    weights: "tuple",
    extras: "tuple",
    norm: tl.tensor,
    residual: tl.tensor,
    experts: tl.tensor,
    ys: "tuple",
    tokens: int,
    ahead: int,
    eps: float,
    WIDTHS: tl.constexpr,
    K: tl.constexpr,
    OFFSET: tl.constexpr,
    OPERAND: tl.constexpr,
    EARLY: tl.constexpr,
    BT: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SPLIT: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Two weights for one result are SwiGLU's gate and up. With `experts`, the weights are the first expert's."""
    GATED: tl.constexpr = len(weights) > len(ys)
    BYTES: tl.constexpr = K * weights[0].dtype.element_ty.primitive_bitwidth // 8
    tile = tl.program_id(0) % tl.cdiv(tokens, BT)
    branch, width, n = locate_block(tl.program_id(0) // tl.cdiv(tokens, BT), WIDTHS, BN)
    t, x, weight, partner = (
        tile * BT + tl.arange(0, BT),
        pick(xs, branch),
        pick(weights, branch),
        weights[len(weights) - 1],
    )
    if OVERLAPS and ahead > 0:
        first = tl.min(n).to(tl.int64)
        prefetch(weight + first * K, tl.minimum(width - first, BN), BYTES, ahead)
        if GATED:
            prefetch(partner + first * K, tl.minimum(width - first, BN), BYTES, ahead)
    wait(OVERLAPS, EARLY)

    if experts is not None:
        place = tl.load(experts + tile).to(tl.int64) * (len(weights) * WIDTHS[0] * K)
        weight, partner = weight + place, partner + place
    if residual is not None:
        before = load_rows(residual, t, tokens, n, WIDTHS[0])
    total, second, squares = start(BT, BN, BK, SPLIT), start(BT, BN, BK, SPLIT), start(1, 1, BK, 1)
    for column in tl.range(0, K, SPLIT * BK, loop_unroll_factor=4 if BT == 1 else 1):
        k = column + tl.arange(0, BK)
        if SPLIT > 1:
            k += tl.arange(0, SPLIT)[:, None, None] * BK
        inputs = load_rows(x, t, tokens, k, K).to(tl.float32 if BT == 1 else OPERAND)
        if norm is not None:
            squares = multiply(squares, inputs, inputs)
            inputs *= load_rows(norm, t, 1, k, K).to(tl.float32) + OFFSET
        total = multiply(total, inputs, load_rows(weight, n, width, k, K))
        if GATED:
            second = multiply(second, inputs, load_rows(partner, n, width, k, K))

    scale = 1.0 if norm is None else tl.rsqrt(tl.sum(squares) / K + eps)
    y = finish(total, BT) * scale
    for index in tl.static_range(len(ys)):
        if branch == index:
            y = add_extra(y, extras[index], t, tokens, n, width)
    if GATED:
        y = activate(y, "silu")[0] * add_extra(finish(second, BT) * scale, extras[1], t, tokens, n, width)
    if residual is not None:
        y += before.to(tl.float32)
    tl.store(pick(ys, branch) + t[:, None] * width + n[None, :], y, (t < tokens)[:, None] & (n < width)[None, :])


def config_of(tokens: int, width: int, K: int, itemsize: int, gated: bool, card: Card) -> dict[str, int]:
    """`width` is that of all the results. Every multiprocessor needs work, and some 50 KiB of it on their way."""
    whole, is_narrow = max(16, triton.next_power_of_2(K)), width * (1 + gated) <= K
    if tokens == 1:  # Few rows need many warps each.
        BK = min(whole, 2048 if is_narrow else 1024 if K <= 1024 else 512)
        BN = 2 if is_narrow else max(2, 4 * KIB // whole // (1 + gated))
        return {"BT": 1, "BN": BN, "BK": BK, "SPLIT": 1, "num_warps": max(2, BK // 256)}
    BT, share = min(64, max(16, triton.next_power_of_2(tokens))), cdiv(width, card.multiprocessors)
    BN, SPLIT = min(64 if BT == 64 else 32, max(16, 4 * KIB // whole, triton.next_power_of_2(share))), 1
    if BT == 16 and is_narrow and K >= 1024:  # One warp's products wait for each other, so four share each row.
        BN, SPLIT = 8, 4
    row = SPLIT * (BT + BN * (1 + gated)) * itemsize  # Of one stage's tiles
    BK = min(whole, triton.next_power_of_2(24 * KIB // row + 1) // 2)
    return {"BT": BT, "BN": BN, "BK": BK, "SPLIT": SPLIT, "num_warps": 4, "num_stages": 4}


def run(
    xs: tuple,
    weights: tuple,
    dtype: torch.dtype,
    extras: tuple | None = None,
    norm: Any = None,
    residual: Any = None,
    gated: bool = False,
    experts: Tensor | None = None,
) -> tuple:
    widths, (*shape, K), itemsize = tuple(map(len, weights[gated:])), xs[0].shape, weights[0].itemsize
    tokens, rows, extras = xs[0].numel() // K, sum(map(len, weights)), extras or (NO_EXTRA,) * len(weights)
    xs, weights, *others = gather(xs, weights, None if norm is None else norm.weight, residual, experts)
    result = dtype if residual is None else torch.promote_types(residual.dtype, dtype)
    pieces = like(xs[0], sum(sizes := [cdiv(tokens * width, 16) * 16 for width in widths]), dtype=result).split(sizes)
    ys = tuple(piece[: tokens * width].view(*shape, width) for piece, width in zip(pieces, widths, strict=True))

    together, width = (tokens, sum(widths)) if experts is None else (1, tokens * sum(widths))
    config = config_of(together, width, K, max(itemsize, xs[0].itemsize), gated, card_of(xs[0].device))
    config |= overlap_config(xs[0])
    programs = cdiv(tokens, config["BT"]) * sum(cdiv(width, config["BN"]) for width in widths)
    prefetches = experts is None and K * itemsize % 16 == 0 and not any(weight.data_ptr() % 16 for weight in weights)
    ahead = min(K * itemsize, AHEAD // rows // 128 * 128) * prefetches
    eps, offset = (0.0, 0.0) if norm is None else (norm.eps, norm.offset)
    numbers = tokens, ahead, eps, widths, K, offset, OPERANDS[dtype], rows * K * itemsize <= SHORT
    launch(few_tokens_kernel, programs, xs, weights, extras, *others, ys, *numbers, **config)
    return ys


@replayed
def project_few(xs: tuple, layers: tuple, norm: Any, residual: Any, gated: bool, dtype: torch.dtype) -> tuple:
    """Each `Linear`'s result on its own x, or that result's parts. The matmuls' operands are cast to `dtype`."""
    reduced, inputs, weights, extras = {}, [], [], []
    if downs := {index: layer.down for index, layer in enumerate(layers) if layer.down is not None}:
        found = run(tuple(xs[index] for index in downs), tuple(downs.values()), dtype, norm=norm)
        reduced = dict(zip(downs, found, strict=True))
    for index, layer in enumerate(layers):
        (bias, up), rank = gather(layer.bias, layer.up), constant(len(layer.down)) if index in downs else None
        for part in starmap(slice, pairwise([0, *accumulate(layer.widths or [len(layer.weight)])])):
            own_bias, own_up = (None if y is None else y[part] for y in (bias, up))
            inputs.append(xs[index])
            weights.append(layer.weight[part])
            extras.append(Extra(own_bias, reduced.get(index), own_up, layer.scale, rank))
    return run(tuple(inputs), tuple(weights), dtype, tuple(extras), norm, residual, gated)


def run_experts(x: Tensor, experts: Tensor, gates_and_ups: Tensor, downs: Tensor, dtype: torch.dtype) -> Tensor:
    """x `[T, D]` through each of its `experts` `[T, n]`, as `[T, n, D]`. Their weights are contiguous stacks."""
    x = x[:, None].expand(*experts.shape, -1).contiguous()
    (hidden,) = run((x, x), gates_and_ups[0].chunk(2), dtype, gated=True, experts=experts)
    return run((hidden,), (downs[0],), dtype, experts=experts)[0]
