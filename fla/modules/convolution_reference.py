"""The short convolution in plain torch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.utils import widened


def _sum_taps(x: Tensor, taps: Tensor) -> Tensor:
    """y[t] = sum_j taps[j] * x[t + j], in the taps' dtype: `[B, L, D]`, `[W, D]` -> `[B, L - W + 1, D]`."""
    length = x.shape[1] - len(taps) + 1
    y = x[:, :length] * taps[0]
    for j in range(1, len(taps)):
        # Not in place: torch 2.11 compiles a zero gradient for an autograd function whose result was updated in place.
        y = torch.addcmul(y, x[:, j : j + length], taps[j])
    return y


class _SumTaps(torch.autograd.Function):
    """Channels stay last, which spares `conv1d`'s transposes and its slow depthwise backward on a CPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor) -> Tensor:
        ctx.save_for_backward(x, taps)
        return _sum_taps(x, taps)

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor) -> tuple[Tensor, Tensor]:
        x, taps = ctx.saved_tensors
        width, length = len(taps), y_grad.shape[1]
        x_grad = _sum_taps(F.pad(y_grad, (0, 0, width - 1, width - 1)), taps.flip(0))
        taps_grad = torch.stack([(x[:, j : j + length] * y_grad).sum((0, 1)) for j in range(width)])
        return x_grad.to(x.dtype), taps_grad


def _convolve_dense(x: Tensor, history: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
    """x `[B, T, D]` after history `[B, W, D]`. Returns the sums and the new history."""
    line = torch.cat([history, x], dim=1)
    return _SumTaps.apply(line, taps)[:, 1:], line[:, -len(taps) :]


def _convolve_packed(x: Tensor, history: Tensor, taps: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor]:
    """Lay the sequences on one line, each after its own history, so that no tap reaches into a neighbour."""
    (sequences, width, channels), length = history.shape, x.shape[1]
    token = torch.arange(length, device=x.device)
    ordinal = torch.bucketize(token, cu_seqlens, right=True)  # 1 + the token's sequence
    gaps = width * torch.arange(sequences, device=x.device)[:, None] + torch.arange(width, device=x.device)
    slots = token + width * ordinal
    line = x.new_zeros(length + width * (sequences + 1), channels)
    line[(cu_seqlens[:-1, None] + gaps).flatten()] = history.flatten(0, 1)
    in_tail = (ordinal > sequences)[:, None]
    line[slots] = x[0].masked_fill(in_tail, 0)
    sums = _SumTaps.apply(line[None], taps).index_select(1, slots - width + 1)
    return sums, line[cu_seqlens[1:, None] + gaps]


def convolve_one(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor | None, cu_seqlens: Tensor | None, silu: bool
) -> tuple[Tensor, Tensor]:
    """y, and a view of the final state."""
    sequences, taps = len(x) if cu_seqlens is None else len(cu_seqlens) - 1, weight.flatten(1).t()
    history = x.new_zeros(sequences, *taps.shape) if state is None else state.transpose(1, 2).to(x.dtype)
    taps = taps.to(torch.promote_types(x.dtype, torch.float32)).contiguous()
    if cu_seqlens is None:
        y, history = _convolve_dense(x, history, taps)
    else:
        y, history = _convolve_packed(x, history, taps, cu_seqlens)
    y = (y if bias is None else y + widened(bias)).to(x.dtype)
    return zero_tail(F.silu(y) if silu else y, cu_seqlens), history.transpose(1, 2)


def zero_tail(y: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    if cu_seqlens is None:
        return y
    return y.masked_fill((torch.arange(y.shape[1], device=y.device) >= cu_seqlens[-1])[:, None], 0)
