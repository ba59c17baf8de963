"""Rotary positions."""

from typing import Any

import torch
from torch import Tensor

from fla.modules.backend import kernels, runs_kernels
from fla.ops.inputs import Impl
from fla.runtime.autograd import needs_grad, once_differentiable
from fla.utils import widened


class Rotate(torch.autograd.Function):
    """It keeps only the tables."""

    @staticmethod
    def forward(ctx: Any, cos: Tensor, sin: Tensor, *xs: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        return kernels().rotate(False, cos, sin, *xs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *dys: Tensor) -> tuple:
        return None, None, *kernels().rotate(True, *ctx.saved_tensors, *dys)


def reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned, rest = widened(x[..., : cos.shape[2]]), x[..., cos.shape[2] :]
    first, second = turned.chunk(2, 3)
    turned = turned * cos[:, :, None] + torch.cat([-second, first], 3) * sin[:, :, None]
    # On four axes, torch.compile would join one token's parts as channels-last, whose strides attention refuses.
    return torch.cat([turned.to(x.dtype).flatten(0, 1), rest.flatten(0, 1)], 2).view(x.shape)


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, impl: Impl | str | None) -> tuple[Tensor, Tensor]:
    """Turn the first r channels of q and k `[B, T, heads, d]` in pairs (i, i + r/2), by tables `[B or 1, T, r]`."""
    if not runs_kernels(impl, q) or needs_grad((cos, sin)) or cos.shape[1] != q.shape[1] or not cos.numel():
        return reference(q, cos, sin), reference(k, cos, sin)
    return Rotate.apply(cos, sin, q, k) if needs_grad((q, k)) else kernels().rotate(False, cos, sin, q, k)


def rotary_tables(positions: Tensor, size: int, theta: float, like: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines and sines that turn pair i by `position * theta ** (-2i / size)`."""
    exponents = (
        torch.arange(0, size, 2, device=like.device, dtype=torch.promote_types(like.dtype, torch.float32)) / size
    )
    angles = (positions[:, :, None] * theta**-exponents).repeat(1, 1, 2)
    return angles.cos(), angles.sin()
