"""s = x + residual;  y = (s / sqrt(mean(s²) + eps) * weight + bias) * act(gate). A tile holds whole rows."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.modules.inputs import MOST_ROWS, NormOptions
from fla.modules.kernels.common import activate, gather
from fla.modules.kernels.overlap import overlap_config, wait
from fla.ops.kernels.tiles import cdiv, like
from fla.runtime.card import card_of
from fla.runtime.compiler import kernel
from fla.runtime.replay import launch, replayed

MAX_WIDTH = 32768
TILE = 1024
PROGRAMS = 8  # Of the backward, for each multiprocessor. Each adds up a part of the weight's gradient.


@triton.jit
def locate_rows(tile: tl.tensor, rows: int, D: tl.constexpr, R: tl.constexpr, BD: tl.constexpr) -> tuple:
    row, d = tile.to(tl.int64) * R + tl.arange(0, R)[:, None], tl.arange(0, BD)[None, :]
    return row * D + d, (row < rows) & (d < D)


@triton.jit
def load_wide(x: tl.tensor, at: tl.tensor, mask: tl.tensor, ABSENT: tl.constexpr) -> tl.tensor:
    if x is None:
        return ABSENT
    else:
        return tl.load(x + at, mask, 0.0).to(tl.float32)


@triton.jit
def normalize(
    inputs: "tuple",
    at: tl.tensor,
    mask: tl.tensor,
    eps: float,
    ACTIVATION: tl.constexpr,
    OFFSET: tl.constexpr,
    D: tl.constexpr,
    BD: tl.constexpr,
) -> tuple:
    """A tile of y and of s. `inputs` are x, residual, gate, weight and bias."""
    d = tl.arange(0, BD)[None, :]
    s = load_wide(inputs[0], at, mask, 0.0) + load_wide(inputs[1], at, mask, 0.0)
    gate = load_wide(inputs[2], at, mask, 0.0)
    weight, bias = load_wide(inputs[3], d, d < D, 1.0) + OFFSET, load_wide(inputs[4], d, d < D, 0.0)
    out = s * tl.rsqrt(tl.sum(s * s, 1) / D + eps)[:, None] * weight + bias
    if inputs[2] is not None:
        out *= activate(gate, ACTIVATION)[0]
    return out, s


@kernel("rows")
def norm_kernel(
    inputs: "tuple",
    y: tl.tensor,
    total: tl.tensor,
    rows: int,
    eps: float,
    ACTIVATION: tl.constexpr,
    OFFSET: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    BD: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    wait(OVERLAPS)
    at, mask = locate_rows(tl.program_id(0), rows, D, R, BD)
    out, s = normalize(inputs, at, mask, eps, ACTIVATION, OFFSET, D, BD)
    tl.store(y + at, out, mask)
    if total is not None:
        tl.store(total + at, s, mask)


@kernel("rows")
def norm_back_kernel(
    inputs: "tuple",
    y: tl.tensor,
    dy: tl.tensor,
    dtotal: tl.tensor,
    grads: "tuple",
    rows: int,
    eps: float,
    ACTIVATION: tl.constexpr,
    OFFSET: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """`grads` has a place for each of the inputs. Those of weight and bias take a row from each program.

    It writes y again if given a place for it, which may be dy.
    """
    d = tl.arange(0, BD)[None, :]
    weight, bias = load_wide(inputs[3], d, d < D, 1.0) + OFFSET, load_wide(inputs[4], d, d < D, 0.0)
    dweight, dbias = tl.full([R, BD], 0.0, tl.float32), tl.full([R, BD], 0.0, tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(rows, R), tl.num_programs(0)):
        at, mask = locate_rows(tl.cast(tile, tl.int32), rows, D, R, BD)
        s = load_wide(inputs[0], at, mask, 0.0) + load_wide(inputs[1], at, mask, 0.0)
        gate, grad = load_wide(inputs[2], at, mask, 0.0), load_wide(dy, at, mask, 0.0)
        through = load_wide(dtotal, at, mask, 0.0)
        scale = tl.rsqrt(tl.sum(s * s, 1) / D + eps)[:, None]
        unit = tl.where(mask, s * scale, 0.0)
        out = unit * weight + bias
        if inputs[2] is not None:
            factor, slope = activate(gate, ACTIVATION)
            tl.store(grads[2] + at, grad * out * slope, mask)
            grad, out = grad * factor, out * factor
        dweight, dbias, grad = dweight + grad * unit, dbias + grad, grad * weight
        ds = (grad - unit * (tl.sum(grad * unit, 1) / D)[:, None]) * scale + through
        tl.store(grads[0] + at, ds, mask)
        if grads[1] is not None:
            tl.store(grads[1] + at, ds, mask)
        if y is not None:
            tl.debug_barrier()
            tl.store(y + at, out, mask)
    if grads[3] is not None:
        tl.store(grads[3] + tl.program_id(0) * D + d, tl.sum(dweight, 0)[None, :], d < D)
    if grads[4] is not None:
        tl.store(grads[4] + tl.program_id(0) * D + d, tl.sum(dbias, 0)[None, :], d < D)


def config_of(inputs: Sequence[Any], options: NormOptions) -> dict[str, Any]:
    D = inputs[0].shape[-1]
    if any(p is not None and p.shape != (D,) for p in inputs[3:]):
        raise ValueError(f"the norm's parameters must be [{D}], got {[p.shape for p in inputs[3:] if p is not None]}")
    if D > MAX_WIDTH:
        raise ValueError(f"the norm's kernel takes a hidden_size up to {MAX_WIDTH}, got {D}; use impl='reference'")
    BD = triton.next_power_of_2(D)
    sizes = {"D": D, "R": cdiv(TILE, BD), "BD": BD, "num_warps": min(max(BD // 512, 4), 16)}
    return {"ACTIVATION": options.gate, "OFFSET": options.offset} | sizes


@replayed
def norm_forward(options: NormOptions, x: Tensor, residual: Any, gate: Any, weight: Any, bias: Any) -> tuple:
    inputs = gather(x, residual, gate, weight, bias)
    config, rows = config_of(inputs, options), x.numel() // x.shape[-1]
    unchanged = options.shares_x and residual is None and options.total_dtype == x.dtype
    y = like(x, dtype=options.dtype)
    total = None if unchanged or options.total_dtype is None else like(x, dtype=options.total_dtype)
    config |= overlap_config(x, rows <= MOST_ROWS)
    launch(norm_kernel, cdiv(rows, config["R"]), inputs, y, total, rows, options.eps, **config)
    return y, x if unchanged else total


@replayed
def norm_backward(
    options: NormOptions,
    wanted: tuple,
    x: Tensor,
    residual: Any,
    gate: Any,
    weight: Any,
    bias: Any,
    dy: Any,
    dtotal: Any,
    y: Tensor | None = None,
) -> tuple:
    (inputs, dy, dtotal), parameters = gather((x, residual, gate, weight, bias), dy, dtotal), (weight, bias)
    config, rows = config_of(inputs, options), x.numel() // x.shape[-1]
    programs = min(cdiv(rows, config["R"]), PROGRAMS * card_of(x.device).multiprocessors)
    dx, dgate = like(x), None if gate is None else like(gate)
    shared = residual is not None and residual.dtype == x.dtype
    dresidual = None if residual is None or shared else like(residual)
    pairs = zip(parameters, wanted[3:5], strict=True)
    parts = [like(p, programs, len(p), dtype=torch.float32) if is_wanted else None for p, is_wanted in pairs]
    grads = dx, dresidual, dgate, *parts
    launch(norm_back_kernel, programs, inputs, y, dy, dtotal, grads, rows, options.eps, **config)
    sums = [None if part is None else part.sum(0).to(p.dtype) for part, p in zip(parts, parameters, strict=True)]
    return dx, dx if shared else dresidual, dgate, *sums
