"""Packed sequences without a read on the host: the table of slots, and zeros past the last offset."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.ops.inputs import span_slots
from fla.ops.kernels.tiles import cdiv, constant
from fla.runtime.compiler import kernel
from fla.runtime.replay import launch

CHECKED = {"debug": True, "sanitize_overflow": False}  # Triton compiles device_assert only in debug mode.
BLOCK = tl.constexpr(1024)


@triton.jit
def sequence_bounds(cu_seqlens: tl.tensor, n: tl.tensor, N: int, T: int) -> tuple:
    """The start and end of sequence n, in bounds whatever the offsets are. Past the last sequence both are 0."""
    start, end = tl.load(cu_seqlens + n, n < N, 0), tl.load(cu_seqlens + n + 1, n < N, 0)
    tl.device_assert((n > 0) | (start == 0), "cu_seqlens must start at 0")
    tl.device_assert((start >= 0) & (start <= end), "cu_seqlens must never decrease")
    tl.device_assert(end <= T, "cu_seqlens must end at T or before")
    start = tl.minimum(tl.maximum(start, 0), T)
    return start.to(tl.int32), tl.minimum(tl.maximum(end, start), T).to(tl.int32)


@triton.jit
def fill_table(table: tl.tensor, cu_seqlens: tl.tensor, slots: int, size: int, N: int, T: int) -> None:
    slot = tl.program_id(0) * 128 + tl.arange(0, 128)
    n, stride = slot * 0, 1
    while stride * 2 < N:
        stride *= 2
    while stride > 0:  # Bisect for the last sequence whose first slot is not after this one.
        probe = n + stride
        n = tl.where((probe < N) & (probe + tl.load(cu_seqlens + probe, probe < N, 0) // size <= slot), probe, n)
        stride //= 2
    start, end = sequence_bounds(cu_seqlens, n, N, T)
    start = tl.minimum(start + tl.maximum(slot - n - start // size, 0).to(tl.int64) * size, end).to(tl.int32)
    tl.store(table + 3 * slot, start, slot < slots)
    tl.store(table + 3 * slot + 1, tl.minimum(end - start, size), slot < slots)
    tl.store(table + 3 * slot + 2, n, slot < slots)


@kernel("chunk_slots", "chunk_size", "segment_slots", "segment_size", "N", "T")
def span_tables_kernel(
    chunks: tl.tensor,
    chunk_slots: int,
    chunk_size: int,
    segments: tl.tensor,
    segment_slots: int,
    segment_size: int,
    cu_seqlens: tl.tensor,
    N: int,
    T: int,
) -> None:
    sequence_bounds(cu_seqlens, tl.program_id(0) * 128 + tl.arange(0, 128), N, T)  # Check every offset.
    fill_table(chunks, cu_seqlens, chunk_slots, chunk_size, N, T)
    fill_table(segments, cu_seqlens, segment_slots, segment_size, N, T)


def span_tables(
    tokens: Tensor, cu_seqlens: Tensor | None, chunk_size: int, segment_size: int
) -> tuple[Tensor | None, Tensor | None]:
    """(start, length, sequence) for each slot of `span_slots`, for chunks and for segments. Dense input needs none."""
    if cu_seqlens is None:
        return None, None
    counts = [span_slots(tokens, cu_seqlens, size) for size in (chunk_size, segment_size)]
    chunks, segments = (cu_seqlens.new_empty((count, 3), dtype=torch.int32) for count in counts)
    N, T = len(cu_seqlens) - 1, tokens.shape[1]
    tables = chunks, counts[0], chunk_size, segments, counts[1], segment_size
    launch(span_tables_kernel, cdiv(max(counts), 128), *tables, cu_seqlens.contiguous(), N, T, **CHECKED)
    return chunks, segments


@triton.jit
def zero_tail(x: tl.tensor, width: tl.constexpr, cu_seqlens: tl.tensor, N: int, T: int) -> None:
    """Zero a contiguous [T,width] tensor past the last offset. All the grid's programs share the work."""
    start = tl.maximum(tl.load(cu_seqlens + N), 0).to(tl.int64) * width + tl.program_id(0).to(tl.int64) * BLOCK
    end = tl.cast(T, tl.int64) * width
    for block in range(start, end, tl.num_programs(0).to(tl.int64) * BLOCK):
        tl.store(x + block + tl.arange(0, BLOCK), 0.0, block + tl.arange(0, BLOCK) < end)


@kernel("N", "T")
def zero_tails_kernel(tensors: "tuple", widths: "tuple", cu_seqlens: tl.tensor, N: int, T: int) -> None:
    for index in tl.static_range(len(tensors)):
        zero_tail(tensors[index], widths[index], cu_seqlens, N, T)


def zero_tails(cu_seqlens: Tensor | None, *tensors: Tensor | None) -> None:
    """Zero contiguous [1,T,...] tensors past the last offset, where no other kernel writes."""
    if cu_seqlens is not None:
        given = tuple(x for x in tensors if x is not None)
        widths = tuple(constant(x.shape[2:].numel()) for x in given)
        launch(zero_tails_kernel, 256, given, widths, cu_seqlens.contiguous(), len(cu_seqlens) - 1, given[0].shape[1])
