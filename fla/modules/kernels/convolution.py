"""Several short convolutions in one launch. A program walks a block of channels along a span of one sequence.

It keeps the last W inputs in registers, so each is loaded once. Positions count from the span's start. Those before the
sequence's own start lie in its state.
"""

# Triton builds a tuple only by adding to it, and needs a constant condition in an `if` of its own.
# mypy: disable-error-code="assignment, misc"
# ruff: noqa: RUF005, SIM102

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.modules.inputs import Branch, ConvolveOptions
from fla.modules.kernels.common import activate, gather, locate_block, pick
from fla.ops.inputs import span_slots
from fla.ops.kernels.packing import sequence_bounds, span_tables, zero_tails
from fla.ops.kernels.tiles import cdiv, like
from fla.runtime.card import card_of
from fla.runtime.compiler import kernel
from fla.runtime.replay import launch, replayed

SPAN = 32  # The shortest. No filter is longer, so only a sequence's first span touches its state.
CONFIG = {"BD": 512, "AHEAD": 8}  # AHEAD tokens are loaded at once.
ONE_TOKEN = {"BD": 128, "AHEAD": 1}


class Walk(NamedTuple):
    """A program's share of the work."""

    branch: Any  # Which convolution
    width: Any
    d: Any  # Its channels
    slot: Any
    sequence: Any
    at: Any  # The offsets of the span's first token
    done: Any  # The sequence's tokens before the span
    left: Any  # and from its start on
    length: Any
    opens: Any  # Whether it is the sequence's first span, which an empty sequence has too


@triton.jit
def locate_walk(
    table: tl.tensor, cu_seqlens: tl.tensor, N: int, T: int, size: int, WIDTHS: tl.constexpr, BD: tl.constexpr
) -> Walk:
    blocks = 0
    for index in tl.static_range(len(WIDTHS)):
        blocks += (WIDTHS[index] + BD - 1) // BD
    slot = tl.program_id(0) // blocks
    branch, width, d = locate_block(tl.program_id(0) % blocks, WIDTHS, BD)
    if table is None:
        count = tl.maximum(tl.cdiv(T, size), 1)
        n, done = slot // count, slot % count * size
        token, left, opens = n.to(tl.int64) * T + done, T - done, done == 0
    else:
        start, n = tl.load(table + 3 * slot), tl.load(table + 3 * slot + 2)
        first, end = sequence_bounds(cu_seqlens, n, N, T)
        token, done, left, opens = start.to(tl.int64), start - first, end - start, (slot == n + first // size) & (n < N)
    return Walk(branch, width, d, slot, n, token * width + d, done, left, tl.minimum(left, size), opens)


@triton.jit
def state_at(states: "tuple", s: Walk, W: tl.constexpr) -> tl.tensor:
    return pick(states, s.branch) + (s.sequence.to(tl.int64) * s.width + s.d) * W


@triton.jit
def load_window(x: tl.tensor, states: "tuple", s: Walk, end: tl.tensor, W: tl.constexpr) -> tuple:
    """The W inputs before position `end`."""
    window = ()
    for j in tl.static_range(W):
        p = end - W + j
        row = tl.load(x + p.to(tl.int64) * s.width, (s.d < s.width) & (s.done + p >= 0), 0.0).to(tl.float32)
        if states is not None:
            old = tl.load(state_at(states, s, W) + (W + p), (s.d < s.width) & s.opens & (p < 0), 0.0)
            row += old.to(x.dtype.element_ty).to(tl.float32)
        window += (row,)
    return window


@triton.jit
def load_rows(x: tl.tensor, s: Walk, start: tl.tensor, end: tl.tensor, AHEAD: tl.constexpr) -> tuple:
    rows = ()
    for u in tl.static_range(AHEAD):
        rows += (tl.load(x + (start + u) * s.width, (s.d < s.width) & (start + u < end), 0.0),)
    return rows


@triton.jit
def load_filter(weights: "tuple", biases: "tuple", s: Walk, W: tl.constexpr) -> tuple:
    taps, bias = (), tl.full(s.d.shape, 0.0, tl.float32)
    for j in tl.static_range(W):
        taps += (tl.load(pick(weights, s.branch) + s.d * W + j, s.d < s.width, 0.0).to(tl.float32),)
    if biases is not None:
        bias = tl.load(pick(biases, s.branch) + s.d, s.d < s.width, 0.0).to(tl.float32)
    return taps, bias


@triton.jit
def apply_filter(window: "tuple", taps: "tuple", bias: tl.tensor, SILU: tl.constexpr) -> tuple:
    """The output, and its derivative by the sum."""
    for j in tl.static_range(len(taps)):
        bias += taps[j] * window[j]
    if SILU:
        return activate(bias, "silu")
    else:
        return bias, 1.0


@kernel("N", "T", "size")
def convolve_kernel(
    xs: "tuple",
    weights: "tuple",
    biases: "tuple",
    states: "tuple",
    ys: "tuple",
    finals: "tuple",
    slots: tl.tensor,
    table: tl.tensor,
    cu_seqlens: tl.tensor,
    N: int,
    T: int,
    size: int,
    WIDTHS: tl.constexpr,
    W: tl.constexpr,
    SILU: tl.constexpr,
    BD: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """`finals` may be `states`. A sequence with a negative entry in `slots` writes no state."""
    s = locate_walk(table, cu_seqlens, N, T, size, WIDTHS, BD)
    x, y = pick(xs, s.branch) + s.at, pick(ys, s.branch) + s.at
    taps, bias = load_filter(weights, biases, s, W)
    window = load_window(x, states, s, s.left * 0, W)
    for start in range(0, s.length, AHEAD):
        rows = load_rows(x, s, start, s.length, AHEAD)
        for u in tl.static_range(AHEAD):
            window = window[1:] + (rows[u].to(tl.float32),)
            out = apply_filter(window, taps, bias, SILU)[0]
            tl.store(y + (start + u) * s.width, out, (s.d < s.width) & (start + u < s.length))
    if finals is not None:
        if s.opens:
            last, live = load_window(x, states, s, s.left, W), s.d < s.width
            if slots is not None:
                live &= tl.load(slots + s.sequence) >= 0
            tl.debug_barrier()
            for j in tl.static_range(W):
                tl.store(state_at(finals, s, W) + j, last[j], live)


@triton.jit
def final_grad(dfinals: "tuple", s: Walk, p: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """What the input at position p gets from the final state."""
    if dfinals is None:
        return 0.0
    else:
        kept = (s.d < s.width) & (p >= s.left - W) & (p < s.left) & (s.opens | (s.length > 0))
        return tl.load(state_at(dfinals, s, W) + (p - s.left + W), kept, 0.0).to(tl.float32)


@kernel("N", "T", "size")
def convolve_back_kernel(
    xs: "tuple",
    weights: "tuple",
    biases: "tuple",
    states: "tuple",
    dys: "tuple",
    dfinals: "tuple",
    dxs: "tuple",
    dstates: "tuple",
    sums: tl.tensor,
    table: tl.tensor,
    cu_seqlens: tl.tensor,
    N: int,
    T: int,
    size: int,
    WIDTHS: tl.constexpr,
    W: tl.constexpr,
    SILU: tl.constexpr,
    WIDEST: tl.constexpr,
    BD: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """An input's gradient is whole W - 1 tokens later, so the walk goes that far into the next span.

    `sums` [slots,convolutions,W or W + 1,WIDEST] takes each span's part of the taps' and the bias's gradients.
    """
    s = locate_walk(table, cu_seqlens, N, T, size, WIDTHS, BD)
    x, dy, dx = pick(xs, s.branch) + s.at, pick(dys, s.branch) + s.at, pick(dxs, s.branch) + s.at
    taps, bias = load_filter(weights, biases, s, W)
    window, live, zero = load_window(x, states, s, s.left * 0, W), s.d < s.width, tl.full([BD], 0.0, tl.float32)
    pending, dtaps, dbias = (), (), zero  # pending[j] is the gradient so far of window[j].
    for _ in tl.static_range(W):
        pending, dtaps = pending + (zero,), dtaps + (zero,)
    if dstates is not None:
        tl.store(state_at(dstates, s, W), zero + final_grad(dfinals, s, s.left * 0 - W, W), live & s.opens)
    end = tl.minimum(s.length + W - 1, s.left)
    for start in range(0, s.length + W - 1, AHEAD):
        rows, grads = load_rows(x, s, start, end, AHEAD), load_rows(dy, s, start, end, AHEAD)
        for u in tl.static_range(AHEAD):
            window = window[1:] + (rows[u].to(tl.float32),)
            grad = grads[u].to(tl.float32) * apply_filter(window, taps, bias, SILU)[1]
            own, shifted = tl.where(start + u < s.length, grad, 0.0), pending[1:] + (zero,)
            new_pending, new_dtaps = (), ()
            for j in tl.static_range(W):
                new_pending += (shifted[j] + taps[j] * grad,)
                new_dtaps += (dtaps[j] + window[j] * own,)
            pending, dtaps, dbias, p = new_pending, new_dtaps, dbias + own, start + u - W + 1
            whole = pending[0] + final_grad(dfinals, s, p, W)
            tl.store(dx + p * s.width, whole, live & (p >= 0) & (p < s.length))
            if dstates is not None:
                tl.store(state_at(dstates, s, W) + (W + p), whole, live & s.opens & (p < 0))
    terms: tl.constexpr = W + (biases is not None)
    at = sums + ((s.slot.to(tl.int64) * len(WIDTHS) + s.branch) * terms) * WIDEST + s.d
    for j in tl.static_range(W):
        tl.store(at + j * WIDEST, dtaps[j], live)
    if biases is not None:
        tl.store(at + W * WIDEST, dbias, live)


def by_field(branches: Sequence[Branch]) -> list[Any]:
    """The xs, weights, biases and states: each a tuple over the convolutions, or None where they have none."""
    return [None if field[0] is None else field for field in zip(*branches, strict=True)]


def plan(xs: tuple, weight: Tensor, cu_seqlens: Tensor | None, size: int, config: dict) -> tuple[int, int, tuple]:
    """The number of spans and of programs, and the kernels' arguments from `table` to `W`."""
    (B, T, _), W, widths = xs[0].shape, weight.shape[-1], tuple(x.shape[2] for x in xs)
    if W > SPAN:
        raise ValueError(f"the convolution's kernel takes a width up to {SPAN}, got {W}; use impl='reference'")
    N, spans = B if cu_seqlens is None else len(cu_seqlens) - 1, span_slots(xs[0], cu_seqlens, size)
    spans, table = max(spans, N), span_tables(xs[0], cu_seqlens, size, T + 1)[0]
    programs = spans * sum(cdiv(width, config["BD"]) for width in widths)
    return spans, programs, (table, cu_seqlens, N, T, size, widths, W)


@replayed
def convolve_forward(options: ConvolveOptions, given: tuple[Branch, ...], cu_seqlens: Any, slots: Any) -> tuple:
    """Each branch's y, and then their final states unless those overwrite the given ones."""
    branches, cu_seqlens, slots = gather(given, cu_seqlens, slots)
    xs, weights, biases, states = by_field(branches)
    config = ONE_TOKEN if xs[0].shape[1] == 1 else CONFIG
    _, programs, walk = plan(xs, weights[0], cu_seqlens, SPAN, config)
    ys, finals = tuple(map(like, xs)), states if options.inplace else None
    if options.output_final_state and not options.inplace:
        finals = tuple(like(x, walk[2], x.shape[2], walk[-1]) for x in xs)
    launch(convolve_kernel, programs, xs, weights, biases, states, ys, finals, slots, *walk, options.silu, **config)
    zero_tails(cu_seqlens, *ys)
    if not options.inplace:
        return *ys, *(finals or ())
    for branch, written in zip(given, states, strict=True):
        if branch.state is not None and branch.state is not written:
            branch.state.copy_(written)
    return ys


@replayed
def convolve_backward(
    options: ConvolveOptions, wanted: tuple, branches: tuple, cu_seqlens: Any, slots: None, *grads: Any
) -> tuple:
    branches, cu_seqlens, grads = gather(branches, cu_seqlens, grads)
    (xs, weights, biases, states), count = by_field(branches), len(branches)
    size, elements = 8 * SPAN, sum(x.numel() for x in xs)
    while size > SPAN and elements < 8 * card_of(xs[0].device).multiprocessors * size * CONFIG["BD"]:
        size //= 2  # Longer spans repeat less work, as long as there are enough to fill the card.
    spans, programs, walk = plan(xs, weights[0], cu_seqlens, size, CONFIG)
    _, _, N, _, _, widths, W = walk
    dys = tuple(torch.zeros_like(x) if dy is None else dy for x, dy in zip(xs, grads, strict=False))
    dfinals = None
    if any(grad is not None for grad in grads[count:]):
        pairs = zip(xs, grads[count:], strict=True)
        dfinals = tuple(x.new_zeros(N, x.shape[2], W) if grad is None else grad for x, grad in pairs)
    dxs, dstates = tuple(map(like, xs)), states and tuple(map(like, states))
    sums = like(xs[0], spans, count, W + (biases is not None), max(widths), dtype=torch.float32)
    args = xs, weights, biases, states, dys, dfinals, dxs, dstates, sums, *walk, options.silu
    launch(convolve_back_kernel, programs, *args, WIDEST=max(widths), **CONFIG)
    zero_tails(cu_seqlens, *dxs)
    totals, nothing = sums.sum(0), [None] * count
    dweights = [like(w).copy_(totals[i, :W, : len(w)].T.reshape(w.shape)) for i, w in enumerate(weights)]
    dbiases = biases and [like(b).copy_(totals[i, W, : len(b)]) for i, b in enumerate(biases)]
    return tuple(map(Branch, dxs, dweights, dbiases or nothing, dstates or nothing)), None, None
