"""One token through softmax attention: the norms of q and k, rotary positions, the cache's update and the output gate.

A program takes one key head's queries through a share of the filled keys, and a second kernel joins the shares. The
keys are found through a table of their addresses, so one CUDA graph serves any length.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.modules.kernels.common import activate, gather
from fla.modules.kernels.overlap import address, overlap_config, prefetch, wait
from fla.ops.kernels.activations import LOG2E
from fla.ops.kernels.configs import OPERANDS
from fla.ops.kernels.tiles import cdiv, like
from fla.runtime.card import KIB, card_of
from fla.runtime.compiler import kernel
from fla.runtime.replay import launch

MOST_SHARES = 64


class Turn(NamedTuple):
    """What happens to a head of q or k before it is used. Each part may be None."""

    norm: Any  # Its weight
    cos: Any  # [B, R]
    sin: Any
    eps: float
    offset: float  # It is added to the weight.


@triton.jit
def load_heads(
    x: tl.tensor, mask: tl.tensor, turn: Turn, row: tl.tensor, d: tl.tensor, D: tl.constexpr, R: tl.constexpr
) -> tl.tensor:
    """x points at each head `[heads, 1]`, and d is `[1, channels]`."""
    other, mask = tl.where(d < R // 2, d + R // 2, d - R // 2), mask & (d < D)
    y, partner = tl.load(x + d, mask, 0.0).to(tl.float32), tl.load(x + other, mask & (d < R), 0.0).to(tl.float32)
    if turn.norm is not None:
        scale = tl.rsqrt(tl.sum(y * y, 1) / D + turn.eps)[:, None]
        y *= scale * (tl.load(turn.norm + d, d < D, 0.0).to(tl.float32) + turn.offset)
        partner *= scale * (tl.load(turn.norm + other, d < R, 0.0).to(tl.float32) + turn.offset)
    if turn.cos is not None:
        cos, sin = tl.load(turn.cos + row * R + d, d < R, 1.0), tl.load(turn.sin + row * R + d, d < R, 0.0)
        y = y * cos.to(tl.float32) + tl.where(d < R // 2, -partner, partner) * sin.to(tl.float32)
    return y


@kernel("shares")
def attention_step_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    turns: "tuple",
    partial: tl.tensor,
    totals: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    steps: tl.tensor,
    lengths: tl.tensor,
    scale: float,
    shares: int,
    dtype: tl.constexpr,
    H: tl.constexpr,
    HK: tl.constexpr,
    D: tl.constexpr,
    STRIDE: tl.constexpr,
    R: tl.constexpr,
    WINDOW: tl.constexpr,
    BG: tl.constexpr,
    BL: tl.constexpr,
    BD: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """`table` is that of a `fla.layers.slots.Keys`. A row's `lengths` counts its real tokens before this one."""
    BYTES: tl.constexpr = D * dtype.primitive_bitwidth // 8
    lane, share = tl.program_id(0) // shares, tl.program_id(0) % shares
    row, head, group, d = lane // HK, lane % HK, tl.arange(0, BG), tl.arange(0, BD)[None, :]
    slot, end = tl.load(slots + row), (tl.load(table + 3) + tl.load(steps) + 1).to(tl.int32)
    count = tl.where(slot < 0, 0, tl.minimum(tl.load(lengths + row) + 1, end)).to(tl.int32)
    if WINDOW is not None:
        count = tl.minimum(count, WINDOW)
    size = tl.cdiv(tl.cdiv(count, shares), BL) * BL
    first = end - count + share * size
    last, place = tl.minimum(first + size, end), (slot * HK + head) * tl.load(table + 2) * D
    keys, values = address(table, 0, dtype) + place, address(table, 1, dtype) + place
    if OVERLAPS and BYTES % 16 == 0:
        prefetch(keys + first.to(tl.int64) * D, tl.minimum(last - first, BL), BYTES, BYTES)
        prefetch(values + first.to(tl.int64) * D, tl.minimum(last - first, BL), BYTES, BYTES)
    wait(OVERLAPS)

    heads, is_head = row * H + head * (H // HK) + group, group < H // HK
    if first >= last:
        tl.store(totals + heads * shares + share, float("-inf"), is_head)
        return
    queries = load_heads(q + heads[:, None] * STRIDE, is_head[:, None], turns[0], row, d, D, R).to(dtype)
    if last == end:
        own, newest = lane * D + tl.zeros([1, 1], tl.int32), (end - 1).to(tl.int64) * D + d
        tl.store(keys + newest, load_heads(k + own, own >= 0, turns[1], row, d, D, R), d < D)
        tl.store(values + newest, tl.load(v + own + d, d < D), d < D)
    tl.debug_barrier()

    largest, total, o = (
        tl.full([BG], float("-inf"), tl.float32),
        tl.zeros([BG], tl.float32),
        tl.zeros([BG, BD], tl.float32),
    )
    for begin in range(first, last, BL):
        column = begin + tl.arange(0, BL)
        at, mask = column[:, None].to(tl.int64) * D + d, (column < last)[:, None] & (d < D)
        scores = tl.dot(queries, tl.trans(tl.load(keys + at, mask, 0.0)), input_precision="ieee") * (scale * LOG2E)
        scores = tl.where((column < last)[None, :], scores, float("-inf"))
        larger = tl.maximum(largest, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - larger[:, None]), tl.exp2(largest - larger)
        o = tl.dot(weights.to(dtype), tl.load(values + at, mask, 0.0), o * kept[:, None], input_precision="ieee")
        largest, total = larger, total * kept + tl.sum(weights, 1)
    tl.store(totals + heads * shares + share, largest + tl.log2(total), is_head)
    tl.store(partial + (heads[:, None] * shares + share) * D + d, o / total[:, None], is_head[:, None] & (d < D))


@kernel("shares")
def join_shares_kernel(
    partial: tl.tensor,
    totals: tl.tensor,
    gate: tl.tensor,
    o: tl.tensor,
    shares: int,
    D: tl.constexpr,
    STRIDE: tl.constexpr,
    BS: tl.constexpr,
    BD: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """`totals` are the logarithms of the shares' sums. A row that has left the batch has no share, and gets zeros."""
    blocks: tl.constexpr = (D + BD - 1) // BD
    head, d, s = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BD + tl.arange(0, BD), tl.arange(0, BS)
    wait(OVERLAPS)
    logs = tl.load(totals + head * shares + s, s < shares, float("-inf"))
    parts = tl.load(partial + (head * shares + s[:, None]) * D + d[None, :], (s < shares)[:, None] & (d < D)[None, :])
    opening = 1.0 if gate is None else activate(tl.load(gate + head * STRIDE + d, d < D).to(tl.float32), "sigmoid")[0]
    is_empty = logs == float("-inf")
    weights = tl.where(is_empty, 0.0, tl.exp2(logs - tl.max(logs)))
    y = tl.sum(tl.where(is_empty[:, None], 0.0, parts * weights[:, None]), 0) / tl.maximum(tl.sum(weights), 1.0)
    tl.store(o + head * D + d, y * opening, d < D)


def attention_step(
    qkv: tuple,
    gate: Any,
    norms: tuple,
    tables: Any,
    scale: float,
    window: int | None,
    dtype: torch.dtype,
    *where: Tensor,
) -> Tensor:
    """o `[B, 1, H * D]` from heads `[B, 1, heads, D]`. Those of q and of the gate may lie apart."""
    (q, k, v), (rows, _, H, D) = qkv, qkv[0].shape
    k, v, (cos, sin) = gather(k, v, tables or (None, None))
    turns = tuple(Turn(x and x.weight, cos, sin, x.eps if x else 0.0, x.offset if x else 0.0) for x in norms)
    lanes, BD = rows * k.shape[2], max(16, triton.next_power_of_2(D))
    shares = min(MOST_SHARES, cdiv(2 * card_of(q.device).multiprocessors, lanes))
    partial, totals = like(q, rows * H, shares, D, dtype=torch.float32), like(q, rows * H, shares, dtype=torch.float32)
    sizes = H, k.shape[2], D, q.stride(2), 0 if cos is None else cos.shape[-1], window
    BL = min(64, max(16, 16 * KIB // (BD * dtype.itemsize)))
    config = {"BG": max(16, triton.next_power_of_2(H // k.shape[2])), "BL": BL, "BD": BD, "num_stages": 3}
    arguments = q, k, v, turns, partial, totals, *where, scale, shares, OPERANDS[dtype]
    launch(attention_step_kernel, lanes * shares, *arguments, *sizes, **config, **overlap_config(q))

    o, BS = like(v, rows, 1, H * D), triton.next_power_of_2(shares)
    joining = D, 0 if gate is None else gate.stride(2), BS, (BD := min(BD, 4 * KIB // BS))
    launch(join_shares_kernel, rows * H * cdiv(D, BD), partial, totals, gate, o, shares, *joining, **overlap_config(q))
    return o
