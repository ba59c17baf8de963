"""Linear layers whose three matmuls are in FP8, alone or after a norm or SwiGLU whose kernel writes FP8 itself.

Layers that share an input share one matmul for its gradient and one for their weights', since a scaled matmul cannot
add to its result. A forward also returns what its backward needs, which has the input only in FP8 and transposed.
`wanted` has a flag for each of the inputs' tensors, and the weights come last.
"""

from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fla.modules.inputs import Cast, Joint, NormOptions
from fla.modules.kernels.casts import (
    E4M3,
    E5M2,
    TILE,
    Target,
    cast,
    cast_weights,
    locate_tile,
    new_cast,
    new_weights,
    note,
    store,
    target_of,
    targets,
    tiles_of,
    to_fp8,
    write,
)
from fla.modules.kernels.common import activate, gather
from fla.modules.kernels.norm import config_of, norm_backward, normalize
from fla.modules.kernels.products import Products
from fla.ops.kernels.tiles import cdiv
from fla.runtime.compiler import kernel
from fla.runtime.replay import launch, replayed


@triton.jit
def load_pair(pair: tl.tensor, row: tl.tensor, column: tl.tensor, mask: tl.tensor, width: int) -> tuple:
    """silu(gate), its derivative, and up. `pair` has gate and up side by side."""
    at = row[:, None] * 2 * width + column[None, :]
    opening, slope = activate(tl.load(pair + at, mask, 0.0).to(tl.float32), "silu")
    return opening, slope, tl.load(pair + width + at, mask, 0.0).to(tl.float32)


@kernel("height")
def swiglu_cast_kernel(pair: tl.tensor, y: Target, height: int, width: int, R: tl.constexpr, C: tl.constexpr) -> None:
    row, column, mask = locate_tile(height, width, R, C)
    opening, _, up = load_pair(pair, row, column, mask, width)
    write(opening * up, y, row, column, height, width)


@kernel("height")
def swiglu_cast_back_kernel(
    pair: tl.tensor,
    y: Target,
    dy: tl.tensor,
    dpair: Target,
    height: int,
    width: int,
    R: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """It also writes y again, if that has a scale. The casts come before any barrier, which frees registers."""
    row, column, mask = locate_tile(height, width, R, C)
    opening, slope, up = load_pair(pair, row, column, mask, width)
    grad = tl.load(dy + row[:, None] * width + column[None, :], mask, 0.0).to(tl.float32)
    dgate, dup = grad * up * slope, grad * opening
    if dpair.scale is not None:
        dgate8, dup8 = to_fp8(dgate, dpair), to_fp8(dup, dpair)
        if y.scale is not None:
            y8 = to_fp8(opening * up, y)
    note(tl.maximum(tl.abs(dgate), tl.abs(dup)), dpair)
    if dpair.scale is not None:
        if y.scale is not None:
            store(y8, y, row, column, height, width)
        store(dgate8, dpair, row, column, height, width)
        store(dup8, dpair, row, width + column, height, 2 * width)


@kernel("height")
def norm_cast_kernel(
    inputs: "tuple",
    y: Target,
    height: int,
    heads: int,
    eps: float,
    ACTIVATION: tl.constexpr,
    OFFSET: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """A tile holds some tokens of one head."""
    tile, d = tl.program_id(0), tl.arange(0, BD)
    row, first = (tile // heads).to(tl.int64) * R + tl.arange(0, R), tile % heads * D
    at, mask = (row[:, None] * heads * D + first) + d[None, :], (row < height)[:, None] & (d < D)[None, :]
    out = normalize(inputs, at, mask, eps, ACTIVATION, OFFSET, D, BD)[0]
    write(tl.where(mask, out, 0.0), y, row, first + d, height, first + D)


def product(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype, is_forward: bool) -> Tensor:
    """a @ bᵀ. Fast accumulation keeps fewer bits of the sums, which only the forward pass can afford."""
    whole = F.ScalingType.TensorWise
    return F.scaled_mm(a, b.T, a_scale, whole, b_scale, whole, output_dtype=dtype, use_fast_accum=is_forward)


def weights_of(joint: Joint, is_forward: bool) -> Cast:
    """Weights that are not whole between passes are cast for each use."""
    if joint.copy is not None:
        return joint.copy
    return cast_weights(
        joint.weights, new_weights(joint.weights, is_forward, not is_forward), joint.largest, is_forward
    )


def multiply(x: Cast, joint: Joint, dtype: torch.dtype, shape: tuple, widths: tuple[int, ...] = ()) -> list[Tensor]:
    """The layers' results side by side, or else in contiguous parts of these widths. `shape` is the tokens'."""
    w = weights_of(joint, is_forward=True)
    parts = [w.rows[start:stop] for start, stop in pairwise([0, *accumulate(widths or [len(w.rows)])])]
    return [product(x.rows, x.scale, part, w.scale, dtype, True).view(*shape, len(part)).detach() for part in parts]


def cast_grads(dys: Any, joint: Joint) -> Cast:
    return cast([dy.reshape(-1, dy.shape[-1]) for dy in dys], E5M2, joint.grad, joint.measures, joint.is_trained)


def input_grad(dy: Cast, joint: Joint, dtype: torch.dtype) -> Tensor:
    w = weights_of(joint, is_forward=False)
    return product(dy.rows, dy.scale, w.columns, w.scale, dtype, False)


def weight_grads(dy: Cast, x: Cast, joint: Joint) -> tuple:
    if not joint.is_trained:
        return (None,) * len(joint.weights)
    joined = product(dy.columns, dy.scale, x.columns, x.scale, joint.weights[0].dtype, False)
    return joined.split(list(map(len, joint.weights)))


@replayed
def scaled_project_forward(joint: Joint, widths: tuple[int, ...], forms: tuple, x: Tensor, narrow: tuple) -> tuple:
    """The joint's results, and then those of the `narrow` layers, which read x as it is and have these `forms`."""
    x, narrow = gather(x, narrow)
    inputs, shape = x.view(-1, x.shape[-1]), x.shape[:-1]
    x8 = cast([inputs], E4M3, joint.input, joint.measures, joint.is_trained)
    others = Products(narrow, forms, x.dtype).forward(inputs) if narrow else []
    ys = *multiply(x8, joint, x.dtype, shape, widths), *(y.view(*shape, y.shape[1]).detach() for y in others)
    return ys, (x8._replace(rows=None), x if narrow else None, narrow)


@replayed
def scaled_project_backward(options: tuple, wanted: tuple, x8: Cast, x: Any, narrow: tuple, *dys: Tensor) -> tuple:
    """`options` are the joint, its number of results, and the forms."""
    (joint, count, forms), dnarrow = options, ()
    dy8 = cast_grads(dys[:count], joint)
    dx: Any = input_grad(dy8, joint, dys[0].dtype) if wanted[0] else None
    if narrow:
        products = Products(narrow, forms, x.dtype)
        products.take_grads([dy.reshape(-1, dy.shape[-1]) for dy in dys[count:]])
        dx = products.input_grad(dx) if wanted[0] else None
        dnarrow = products.weight_grads(x.view(-1, x.shape[-1]), wanted[1 : 1 + 3 * len(narrow)])  # type: ignore[assignment]
    return dx.view(*dys[0].shape[:-1], -1) if wanted[0] else None, dnarrow, weight_grads(dy8, x8, joint)


@replayed
def scaled_swiglu_forward(down: Joint, pair: Tensor) -> Tensor:
    """The MLP's result, from gate and up side by side."""
    sizes = pair.shape[:-1].numel(), pair.shape[-1] // 2
    hidden = new_cast(pair, *sizes, E4M3, columns=False)
    for target in targets(hidden, down.input, down.measures):
        launch(swiglu_cast_kernel, tiles_of(*sizes), pair, target, *sizes, **TILE)
    return multiply(hidden, down, pair.dtype, pair.shape[:-1])[0]


@replayed
def scaled_mlp_backward(joints: tuple[Joint, Joint], wanted: tuple, x8: Cast, pair: Tensor, dy: Tensor) -> tuple:
    """SwiGLU's result is written again, now transposed. Its own gradients exist only in FP8."""
    (first, down), (height, width) = joints, (pair.shape[:-1].numel(), pair.shape[-1] // 2)
    dy8 = cast_grads([dy], down)
    dhidden = input_grad(dy8, down, dy.dtype)
    hidden: Any = new_cast(pair, height, width, E4M3, rows=False) if down.is_trained else None
    dpair = new_cast(pair, height, 2 * width, E5M2, columns=first.is_trained)
    again = target_of(hidden, down.input.seen, down.input.seen)  # The forward pass has measured it.
    for target in targets(dpair, first.grad, first.measures):
        launch(swiglu_cast_back_kernel, tiles_of(height, width), pair, again, dhidden, target, height, width, **TILE)
    del dhidden
    ddown = weight_grads(dy8, hidden, down)
    dx = input_grad(dpair, first, dy.dtype).view(*dy.shape[:-1], -1) if wanted[0] else None
    return dx, weight_grads(dpair, x8, first), ddown


@replayed
def scaled_norm_forward(joint: Joint, options: NormOptions, inputs: tuple) -> tuple[Tensor, Cast]:
    """`inputs` are the norm's, for heads [B,T,H,D]. The layer reads all the heads."""
    inputs = gather(*inputs)
    (B, T, H, D), config = inputs[0].shape, config_of(inputs, options)
    config |= {"R": max(TILE["R"] * TILE["C"] // triton.next_power_of_2(D), 16), "num_warps": TILE["num_warps"]}
    hidden = new_cast(inputs[0], B * T, H * D, E4M3, columns=joint.is_trained)
    for target in targets(hidden, joint.input, joint.measures):
        launch(norm_cast_kernel, cdiv(B * T, config["R"]) * H, inputs, target, B * T, H, options.eps, **config)
    return multiply(hidden, joint, options.dtype, (B, T))[0], hidden._replace(rows=None)


@replayed
def scaled_norm_backward(options: tuple, wanted: tuple, inputs: tuple, hidden: Cast, dy: Tensor) -> tuple:
    """`options` are the joint and the norm's."""
    (joint, norm), (x, residual, gate, scale, bias) = options, inputs
    dy8 = cast_grads([dy], joint)
    dhidden = input_grad(dy8, joint, dy.dtype).view(x.shape)
    return norm_backward(norm, wanted, x, residual, gate, scale, bias, dhidden, None), weight_grads(dy8, hidden, joint)
