"""Where a program's tokens are, and how it loads, stores and multiplies tiles of them.

Kernels take their tensors in named tuples. Every one that holds other tuples ends in a field `last = None`: Triton 3.6
loses the constants in the inner tuples unless a constant follows them.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Constant(tl.constexpr):
    """Triton hashes every constant at every launch, in Python. `constant` makes one for each value, so ids will do."""

    __hash__ = object.__hash__


constant = functools.cache(Constant)


def cdiv(a: int, b: int) -> int:
    """`triton.cdiv` takes microseconds on the host."""
    return (a + b - 1) // b


class Rows(NamedTuple):
    """A [B,T,H,D] tensor with its strides."""

    data: Any
    batch: int
    token: Any
    head: int
    channel: int
    width: Any  # D
    group: Any  # Value heads for each of its own


class States(NamedTuple):
    """A [N,HV,V,K] tensor with its strides."""

    data: Any
    sequence: int
    head: int
    value: int
    key: int


class Span(NamedTuple):
    """A run of one sequence's tokens, for one value head."""

    batch: Any
    head: Any
    start: Any  # Along T
    length: Any  # The tokens left from there, which may be more than a chunk or none
    chunk: Any  # The first chunk's index in [slots,HV,...] tensors
    first: Any  # The first token's index in contiguous [B,T,HV] tensors
    passed: Any  # The chunks before it, of what was located


def rows(x: Tensor, heads: int | None = None) -> Rows:
    """For the kernels that work on tiles, which compile the stride between tokens into their loads.

    That stride must not change with B or T, and channels must be adjacent, so other layouts are copied.
    """
    (B, T, H, D), (batch, token, head, channel) = x.shape, x.stride()
    if (channel != 1 and D > 1) or (T > 1 and (token >= 2**22 or (B > 1 and token > batch))):
        x, batch, token, head = x.contiguous(), T * H * D, H * D, D
    batch, token, head = batch if B > 1 else 0, token if T > 1 else H * D, head if H > 1 else 0
    return Rows(x, batch, constant(token), head, 1, constant(D), constant((heads or H) // H))


def aligned(x: Tensor) -> Tensor:
    """x, or else a copy, in which the compiler can tell that every row starts on a 16-byte boundary."""
    batch, token, head, _ = x.stride()
    # It knows the token's stride, but of the others only whether 16 divides them.
    odd = token % 8 or (x.data_ptr() | head | (batch if x.shape[0] > 1 else 0)) % 16
    return x.clone(memory_format=torch.contiguous_format) if odd else x


def states(x: Tensor | None, v_first: bool = True) -> States | None:
    if x is None:
        return None
    sequence, head, rows, columns = x.stride()
    return States(x, sequence, head, rows, columns) if v_first else States(x, sequence, head, columns, rows)


def contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def like(x: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """An unwritten contiguous tensor, of x's shape unless one is given."""
    return x.new_empty(shape or x.shape, dtype=dtype)


@triton.jit
def locate(table: tl.tensor, lane: tl.tensor, T: int, size: int, spec: tl.constexpr) -> Span:
    """The span of `size` tokens with `lane = slot * HV + head`. Packed input has a table of its slots."""
    slot, head = lane // spec.heads, lane % spec.heads
    if table is None:
        count = tl.maximum(tl.cdiv(T, size), 1)
        batch, start = slot // count, slot % count * size
        length = tl.minimum(size, T - start)
        chunk = batch * tl.cdiv(T, spec.C) + start // spec.C
    else:
        batch, start, length = slot * 0, tl.load(table + 3 * slot), tl.load(table + 3 * slot + 1)
        chunk = tl.load(table + 3 * slot + 2) + start // spec.C
    batch, start = batch.to(tl.int64), start.to(tl.int64)
    chunk, first = chunk.to(tl.int64) * spec.heads + head, (batch * T + start) * spec.heads + head
    return Span(batch, head, start, length, chunk, first, slot * 0)


@triton.jit
def locate_chunk(table: tl.tensor, lane: tl.tensor, T: int, spec: tl.constexpr) -> Span:
    """`locate` for a chunk. An empty slot keeps its own index."""
    s = locate(table, lane, T, spec.C, spec)
    return Span(s.batch, s.head, s.start, s.length, lane.to(tl.int64), s.first, s.passed)


@triton.jit
def known_full(s: Span, spec: tl.constexpr) -> Span:
    """A full chunk with its length as a constant, so that its masks compile to nothing."""
    return Span(s.batch, s.head, s.start, tl.full([], spec.C, tl.int32), s.chunk, s.first, s.passed)


@triton.jit
def only_if(condition: tl.tensor, s: Span) -> Span:
    """s, or else an empty span."""
    return Span(s.batch, s.head, s.start, tl.where(condition, s.length, 0), s.chunk, s.first, s.passed)


@triton.jit
def advance(s: Span, chunks: tl.tensor, spec: tl.constexpr) -> Span:
    far = tl.cast(chunks, tl.int64)
    start, first = s.start + far * spec.C, s.first + far * (spec.C * spec.heads)
    return Span(
        s.batch, s.head, start, s.length - chunks * spec.C, s.chunk + far * spec.heads, first, s.passed + chunks
    )


@triton.jit
def steps_of(segment: Span, begin: tl.tensor, end: tl.tensor, spec: tl.constexpr, BACK: tl.constexpr) -> Span:
    """The chunks from step `begin` to step `end`, where a scan that goes BACK counts from the last."""
    s = advance(segment, tl.maximum(tl.cdiv(segment.length, spec.C) - end, 0) if BACK else begin, spec)
    return Span(s.batch, s.head, s.start, tl.minimum(s.length, (end - begin) * spec.C), s.chunk, s.first, s.passed)


@triton.jit
def state_slot(s: Span, spec: tl.constexpr, COMPACT: tl.constexpr) -> tuple:
    """Where the state that enters a chunk is kept, and whether it is. See `keeps_compactly`."""
    if COMPACT:
        return s.start // spec.C * spec.heads + s.head, s.passed > 0
    else:
        return s.chunk, True


@triton.jit
def token_indices(spec: tl.constexpr) -> tuple:
    """A chunk's tokens as a vector t, a column i and a row j."""
    t = tl.arange(0, spec.C)
    return t, t[:, None], t[None, :]


@triton.jit
def ones_like(t: tl.tensor) -> tl.tensor:
    """Float32 ones. Unlike `tl.full`, Gluon can call it too."""
    return (t * 0 + 1).to(tl.float32)


@triton.jit
def inside(mask: tl.tensor, d: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """`mask & (d < width)` for one of the blocks d that cover the width, at no cost where they cover it exactly."""
    if width % d.numel != 0:
        mask = mask & (d < width)
    return mask


@triton.jit
def row_offset(x: Rows, batch: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    return batch * x.batch + token * x.token + (head // x.group).to(tl.int64) * x.head


@triton.jit
def row_start(x: Rows, batch: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    return x.data + row_offset(x, batch, head, token)


@triton.jit
def load_tile(x: Rows, s: Span, t: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Tokens t and channels d, one a column and the other a row. Zero outside the span."""
    return tl.load(row_start(x, s.batch, s.head, s.start) + (t * x.token + d), inside(t < s.length, d, x.width), 0.0)


@triton.jit
def store_tile(x: Rows, s: Span, t: tl.tensor, d: tl.tensor, tile: tl.tensor) -> None:
    tl.store(row_start(x, s.batch, s.head, s.start) + (t * x.token + d), tile, inside(t < s.length, d, x.width))


@triton.jit
def load_scalars(x: tl.tensor, s: Span, t: tl.tensor, spec: tl.constexpr, PAST_L1: tl.constexpr = False) -> tl.tensor:
    """From a contiguous [B,T,HV] tensor. The fused kernels go PAST_L1: it has just room for their spills."""
    return tl.load(x + s.first + t * spec.heads, t < s.length, 0.0, cache_modifier=".cg" if PAST_L1 else "").to(
        tl.float32
    )


@triton.jit
def store_scalars(x: tl.tensor, s: Span, t: tl.tensor, values: tl.tensor, spec: tl.constexpr) -> None:
    tl.store(x + s.first + t * spec.heads, values, t < s.length)


@triton.jit
def square_at(x: tl.tensor, s: Span, spec: tl.constexpr) -> tl.tensor:
    """Pointers to a chunk's matrix in a [slots,HV,C,C] tensor."""
    _, i, j = token_indices(spec)
    return x + s.chunk * (spec.C * spec.C) + (i * spec.C + j)


@triton.jit
def vector_at(x: tl.tensor, s: Span, index: tl.tensor, count: tl.constexpr, t: tl.tensor) -> tl.tensor:
    """Pointers to one of a chunk's vectors in a [slots,HV,count,C] tensor."""
    return x + (s.chunk * count + index) * t.numel + t


@triton.jit
def state_mask(values: tl.tensor, keys: tl.tensor, V: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    return inside(inside(values * 0 == 0, values, V), keys, K)


@triton.jit
def state_at(x: States, sequence: tl.tensor, head: tl.tensor, values: tl.tensor, keys: tl.tensor) -> tl.tensor:
    base = x.data + (sequence.to(tl.int64) * x.sequence + head.to(tl.int64) * x.head)
    return base + (values.to(tl.int64) * x.value + keys.to(tl.int64) * x.key)


@triton.jit
def matrix_at(
    x: tl.tensor, index: tl.tensor, values: tl.tensor, keys: tl.tensor, V: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    """Pointers into one matrix of a contiguous [...,V,K] tensor."""
    return x + index.to(tl.int64) * (V * K) + (values * K + keys)


@triton.jit
def load_matrix(
    x: tl.tensor, index: tl.tensor, values: tl.tensor, keys: tl.tensor, V: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    return tl.load(matrix_at(x, index, values, keys, V, K), state_mask(values, keys, V, K), 0.0)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, spec: tl.constexpr, total: tl.tensor = None) -> tl.tensor:
    """total + a @ b, with a rounded to b's dtype."""
    return tl.dot(a.to(b.dtype), b, total, input_precision=spec.precision)


@triton.jit
def masked_sum(weights: tl.tensor, x: tl.tensor, PARTS: tl.constexpr, total: tl.tensor = None) -> tl.tensor:
    """total + weights @ x for weights of 0 and ±1, keeping 8 of x's bits with each part."""
    part = x.to(tl.bfloat16)
    if PARTS > 1:
        return tl.dot(weights.to(tl.bfloat16), part, masked_sum(weights, x - part, PARTS - 1, total))
    else:
        return tl.dot(weights.to(tl.bfloat16), part, total)
