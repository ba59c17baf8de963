"""Linear layers on a few tokens, in one launch with what stands around them. Reading the weights takes all the time.

    y = norm(x) Wᵀ + scale (norm(x) Aᵀ) Bᵀ + bias + residual,   or for a pair of layers,   y = silu(y₀) * y₁

The norm is for one token only. Its divisor is one number, so it is found beside the matmul and applied after it.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fla.modules.kernels.common import activate, gather, locate_block, pick
from fla.modules.kernels.overlap import overlap_config, prefetch, wait
from fla.ops.kernels.configs import OPERANDS
from fla.ops.kernels.tiles import cdiv, constant, like
from fla.runtime.card import KIB, Card, card_of
from fla.runtime.compiler import kernel
from fla.runtime.replay import launch, replayed

AHEAD = 4 * KIB * KIB  # The bytes that one launch may prefetch. More would push each other out of the L2 cache.


class Extra(NamedTuple):
    """What a layer adds to its matmul."""

    bias: Any
    reduced: Any  # x Aᵀ, [tokens, rank]
    up: Any  # B, [width, rank]
    scale: float
    rank: Any


@triton.jit
def multiply(total: tl.tensor, x: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """total + x rowsᵀ. For one token, `total` has a column for each thread's eight numbers, until `finish`."""
    if x.shape[0] == 1:
        products = x.to(tl.float32) * rows.to(tl.float32)
        return total + tl.sum(tl.reshape(products, [rows.shape[0], rows.shape[1] // 8, 8]), 2)
    else:
        return tl.dot(x, tl.trans(rows.to(x.dtype)), total, input_precision="ieee")


@triton.jit
def start(BT: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr) -> tl.tensor:
    return tl.zeros([BN, BK // 8], tl.float32) if BT == 1 else tl.zeros([BT, BN], tl.float32)


@triton.jit
def finish(total: tl.tensor, BT: tl.constexpr) -> tl.tensor:
    return tl.sum(total, 1)[None, :] if BT == 1 else total


@triton.jit
def load_rows(x: tl.tensor, rows: tl.tensor, count: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    mask = (rows < count)[:, None]
    if WIDTH % columns.numel != 0:
        mask &= (columns < WIDTH)[None, :]
    return tl.load(x + rows[:, None].to(tl.int64) * WIDTH + columns[None, :], mask, 0.0)


@triton.jit
def load_whole(weight: tl.tensor, n: tl.tensor, width: tl.tensor, K: tl.constexpr, BK: tl.constexpr) -> tuple:
    tiles = ()
    for column in tl.static_range(0, K, BK):
        tiles += (load_rows(weight, n, width, column + tl.arange(0, BK), K),)
    return tiles


@triton.jit
def add_extra(y: tl.tensor, extra: Extra, t: tl.tensor, tokens: int, n: tl.tensor, width: tl.tensor) -> tl.tensor:
    if extra.bias is not None:
        y += tl.load(extra.bias + n, n < width, 0.0).to(tl.float32)[None, :]
    if extra.up is not None:
        total = start(t.numel, n.numel, 16)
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
    OVERLAPS: tl.constexpr,
) -> None:
    """Two weights for one result are the gate and the up projection of SwiGLU."""
    GATED: tl.constexpr = len(weights) > len(ys)
    BYTES: tl.constexpr = K * weights[0].dtype.element_ty.primitive_bitwidth // 8
    tiles = tl.cdiv(tokens, BT)
    branch, width, n = locate_block(tl.program_id(0) // tiles, WIDTHS, BN)
    t, x, weight = tl.program_id(0) % tiles * BT + tl.arange(0, BT), pick(xs, branch), pick(weights, branch)
    if BT == 1:
        held = load_whole(weight, n, width, K, BK)
        if GATED:
            partners = load_whole(weights[1], n, width, K, BK)
    elif OVERLAPS and ahead > 0:
        first = tl.min(n).to(tl.int64)
        prefetch(weight + first * K, tl.minimum(width - first, BN), BYTES, ahead)
        if GATED:
            prefetch(weights[1] + first * K, tl.minimum(width - first, BN), BYTES, ahead)
    wait(OVERLAPS, EARLY)

    total, second, scale = start(BT, BN, BK), start(BT, BN, BK), 1.0
    if residual is not None:
        before = load_rows(residual, t, tokens, n, WIDTHS[0])
    if BT == 1:
        squares = start(1, 1, BK)
        for index in tl.static_range(len(held)):
            k = index * BK + tl.arange(0, BK)
            inputs = load_rows(x, t, tokens, k, K).to(tl.float32)
            if norm is not None:
                squares = multiply(squares, inputs, inputs)
                inputs *= load_rows(norm, t, 1, k, K).to(tl.float32) + OFFSET
            total = multiply(total, inputs, held[index])
            if GATED:
                second = multiply(second, inputs, partners[index])
        if norm is not None:
            scale = tl.rsqrt(tl.sum(squares) / K + eps)
    else:
        for column in range(0, K, BK):
            k = column + tl.arange(0, BK)
            inputs = load_rows(x, t, tokens, k, K).to(OPERAND)
            total = multiply(total, inputs, load_rows(weight, n, width, k, K))
            if GATED:
                second = multiply(second, inputs, load_rows(weights[1], n, width, k, K))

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
    if tokens == 1:
        BK = min(1024, max(16, triton.next_power_of_2(K)))
        return {"BT": 1, "BN": max(1, triton.next_power_of_2(8 * KIB // K) // (1 + gated)), "BK": BK, "num_warps": 4}
    BT = min(64, max(16, triton.next_power_of_2(tokens)))
    BN = min(
        64 if BT == 64 else 32,
        max(16, 4 * KIB // triton.next_power_of_2(K), triton.next_power_of_2(cdiv(width, card.multiprocessors))),
    )
    row = (BT + BN * (1 + gated)) * itemsize  # Of one stage's tiles
    BK = min(max(16, triton.next_power_of_2(K)), triton.next_power_of_2(24 * KIB // row + 1) // 2)
    return {"BT": BT, "BN": BN, "BK": BK, "num_warps": 4, "num_stages": 4}


EARLY = lambda size: False


def run(xs: tuple, weights: tuple, extras: tuple, norm: Any, residual: Any, gated: bool, dtype: torch.dtype) -> tuple:
    widths, (*shape, K), itemsize = tuple(map(len, weights[gated:])), xs[0].shape, weights[0].itemsize
    tokens, scales = xs[0].numel() // K, None if norm is None else norm.weight
    xs, weights, scales, residual = gather(xs, weights, scales, residual)
    result = dtype if residual is None else torch.promote_types(residual.dtype, dtype)
    pieces = like(xs[0], sum(sizes := [cdiv(tokens * width, 16) * 16 for width in widths]), dtype=result).split(sizes)
    ys = tuple(piece[: tokens * width].view(*shape, width) for piece, width in zip(pieces, widths, strict=True))

    config = config_of(tokens, sum(widths), K, max(itemsize, xs[0].itemsize), gated, card_of(xs[0].device))
    config |= overlap_config(xs[0])
    is_aligned = K * itemsize % 16 == 0 and not any(weight.data_ptr() % 16 for weight in weights)
    programs = cdiv(tokens, config["BT"]) * sum(cdiv(width, config["BN"]) for width in widths)
    ahead = min(K * itemsize, AHEAD // sum(map(len, weights)) // 128 * 128) * is_aligned
    eps, offset = (0.0, 0.0) if norm is None else (norm.eps, norm.offset)
    numbers = tokens, ahead, eps, widths, K, offset, OPERANDS[dtype], EARLY(sum(widths) * K * (1 + gated))
    launch(few_tokens_kernel, programs, xs, weights, extras, scales, residual, ys, *numbers, **config)
    return ys


@replayed
def project_few(xs: tuple, layers: tuple, norm: Any, residual: Any, gated: bool, dtype: torch.dtype) -> tuple:
    """Each `Linear`'s result on its own x, or that result's parts. The matmuls' operands are cast to `dtype`."""
    nothing, reduced = Extra(None, None, None, 0.0, None), {}
    if downs := {index: layer.down for index, layer in enumerate(layers) if layer.down is not None}:
        inputs = tuple(xs[index] for index in downs)
        found = run(inputs, tuple(downs.values()), (nothing,) * len(downs), norm, None, False, dtype)
        reduced = dict(zip(downs, found, strict=True))
    parts = []
    for index, (x, layer) in enumerate(zip(xs, layers, strict=True)):
        widths, rank = layer.widths or [len(layer.weight)], None if layer.up is None else constant(len(layer.down))
        whole = gather(layer.weight, layer.bias, layer.up)
        for weight, bias, up in zip(
            *([None] * len(widths) if y is None else y.split(widths) for y in whole), strict=True
        ):
            parts.append((x, weight, Extra(bias, reduced.get(index), up, layer.scale, rank)))
    return run(*zip(*parts, strict=True), norm, residual, gated, dtype)  # type: ignore[call-arg]
