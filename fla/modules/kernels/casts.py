"""Write a matrix in FP8, divided by a power of two. Kernels that produce one call `write`, or its parts.

Hopper multiplies in FP8 only along contiguous axes, so a matrix may be needed both as it is and transposed. Each tile
is read once and written both ways. Its largest magnitude is noted on the way, for the scales of later passes.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.modules.inputs import FP8_MULTIPLE, Cast, Maxima, fp8_padded
from fla.ops.kernels.tiles import cdiv, like
from fla.runtime.compiler import INTERPRETED, kernel
from fla.runtime.replay import launch, replayed

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# The expected maximum is scaled to at most these. An activation can grow 4 times before it saturates, a gradient 32.
E4M3_LIMIT, E5M2_LIMIT = tl.constexpr(448 / 4), tl.constexpr(57344 / 32)
LEAST_SCALE = tl.constexpr(2.0**-60)  # The product of two is still a normal float32.
MULTIPLE = tl.constexpr(FP8_MULTIPLE)
IS_INTERPRETED = tl.constexpr(INTERPRETED)
FOUR_AT_ONCE = "{.reg .b16 a, b; cvt.rn.satfinite.Tx2.f32 a,$2,$1; cvt.rn.satfinite.Tx2.f32 b,$4,$3; mov.b32 $0,{a,b};}"
TO_E4M3, TO_E5M2 = (tl.constexpr(FOUR_AT_ONCE.replace("T", name)) for name in ("e4m3", "e5m2"))
TILE = {"R": 64, "C": 64, "num_warps": 4}


class Target(NamedTuple):
    """Where a kernel writes a `Cast`, or a part of one. Without a scale, it only measures."""

    rows: Any
    columns: Any
    scale: Any
    bound: Any  # The maximum that the scale follows from
    seen: Any
    row_stride: int
    column_stride: int


@triton.jit
def locate_tile(height: int, width: int, R: tl.constexpr, C: tl.constexpr) -> tuple:
    """This program's rows and columns, and their mask."""
    tile, across = tl.program_id(0), tl.cdiv(width, C)
    row, column = (tile // across).to(tl.int64) * R + tl.arange(0, R), tile % across * C + tl.arange(0, C)
    return row, column, (row < height)[:, None] & (column < width)[None, :]


@triton.jit
def note(magnitudes: tl.tensor, target: Target) -> None:
    """They have the order of their bits, and an atomic maximum of integers is one instruction."""
    largest = tl.max(magnitudes).to(tl.int32, bitcast=True)
    tl.atomic_max(target.seen.to(tl.pointer_type(tl.int32)), largest, sem="relaxed")


@triton.jit
def narrow(x: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    """Triton's own cast makes pairs of bytes. Where a pair is stored both in a word and byte by byte, as it is for the
    two layouts, ptxas 12.9 can take a byte from a register that it has yet to write. So this one makes whole words.
    """
    if IS_INTERPRETED:
        y = x.to(kind)
    else:
        code: tl.constexpr = TO_E5M2 if kind == tl.float8e5 else TO_E4M3
        y = tl.inline_asm_elementwise(code, "=r,f,f,f,f", [x], tl.int8, is_pure=True, pack=4).to(kind, bitcast=True)
    return y


@triton.jit
def to_fp8(x: tl.tensor, target: Target) -> tl.tensor:
    """x is float32. What is too large saturates."""
    kind: tl.constexpr = (target.columns if target.rows is None else target.rows).dtype.element_ty
    least = tl.maximum(tl.load(target.bound) * (1 / (E5M2_LIMIT if kind == tl.float8e5 else E4M3_LIMIT)), LEAST_SCALE)
    exponent = (least.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000  # It rounds up to a power of two.
    tl.store(target.scale, exponent.to(tl.float32, bitcast=True), tl.program_id(0) == 0)
    return narrow(x * (0x7F000000 - exponent).to(tl.float32, bitcast=True), kind)


@triton.jit
def store(y: tl.tensor, target: Target, row: tl.tensor, column: tl.tensor, height: int, end: int) -> None:
    """y is zero from the row `height` on, which pads the transposed copy. Its columns stop before `end`."""
    if target.rows is not None:
        mask = (row < height)[:, None] & (column < end)[None, :]
        tl.store(target.rows + row[:, None] * target.row_stride + column[None, :], y, mask)
    if target.columns is not None:
        mask = (column < end)[:, None] & (row < tl.cdiv(height, MULTIPLE) * MULTIPLE)[None, :]
        tl.store(target.columns + column.to(tl.int64)[:, None] * target.column_stride + row[None, :], tl.trans(y), mask)


@triton.jit
def write(x: tl.tensor, target: Target, row: tl.tensor, column: tl.tensor, height: int, end: int) -> None:
    if target.scale is not None:
        store(to_fp8(x, target), target, row, column, height, end)
    note(tl.abs(x), target)


@kernel("height")
def cast_kernel(x: tl.tensor, target: Target, height: int, width: int, R: tl.constexpr, C: tl.constexpr) -> None:
    row, column, mask = locate_tile(height, width, R, C)
    values = tl.load(x + row[:, None] * width + column[None, :], mask, 0.0)
    write(values.to(tl.float32), target, row, column, height, width)


def tiles_of(height: int, width: int) -> int:
    return cdiv(height, TILE["R"]) * cdiv(width, TILE["C"])


def new_cast(x: Tensor, height: int, width: int, dtype: torch.dtype, rows: bool = True, columns: bool = True) -> Cast:
    """An unwritten one on x's device."""
    return Cast(
        like(x, height, width, dtype=dtype) if rows else None,
        like(x, width, fp8_padded(height), dtype=dtype) if columns else None,
        like(x, 1, dtype=torch.float32),
    )


def target_of(y: Cast | None, bound: Tensor, seen: Tensor) -> Target:
    rows, columns, scale = y or (None, None, None)
    return Target(rows, columns, scale, bound, seen, *(0 if z is None else z.stride(0) for z in (rows, columns)))


def targets(y: Cast, maxima: Maxima, measures: bool) -> Iterator[Target]:
    """A kernel writes y by a launch for each. If it `measures`, a first launch finds the maximum."""
    if measures:
        yield target_of(None, maxima.seen, maxima.seen)
    yield target_of(y, maxima.seen if measures else maxima.expected, maxima.seen)


def write_parts(parts: Sequence[Tensor], axis: int, target: Target) -> None:
    """Write the matrices' concatenation."""
    start = 0
    for part in parts:
        rows = None if target.rows is None else target.rows.narrow(axis, start, part.shape[axis])
        columns = None if target.columns is None else target.columns[start:] if axis else target.columns[:, start:]
        own, start = target._replace(rows=rows, columns=columns), start + part.shape[axis]
        launch(cast_kernel, tiles_of(*part.shape), part.contiguous(), own, *part.shape, **TILE)


def cast(parts: Sequence[Tensor], dtype: torch.dtype, maxima: Maxima, measures: bool, columns: bool) -> Cast:
    """Matrices with a row for each token, side by side."""
    y = new_cast(parts[0], len(parts[0]), sum(part.shape[1] for part in parts), dtype, columns=columns)
    for target in targets(y, maxima, measures):
        write_parts(parts, 1, target)
    return y


def new_weights(weights: Sequence[Tensor], rows: bool = True, columns: bool = True) -> Cast:
    return new_cast(weights[0], sum(map(len, weights)), weights[0].shape[1], E4M3, rows, columns)


@replayed
def cast_weights(weights: tuple[Tensor, ...], y: Cast, largest: Tensor, measures: bool) -> Cast:
    """Write them to y, one below the other. Unless it `measures`, `largest` has their maximum already."""
    if measures:
        write_parts(weights, 0, target_of(None, largest.zero_(), largest))
    write_parts(weights, 0, target_of(y, largest, largest))
    return y
