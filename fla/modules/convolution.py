"""The short causal depthwise convolution.

    y[t] = act(bias + sum_j weight[:, j] * x[t - W + 1 + j]) + residual[t]

Its state `[N, D, W]` holds each sequence's last W inputs, oldest first.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from fla.ops.inputs import read_offsets
from fla.utils import check_choice, widened

__all__ = ["ShortConvolution", "causal_conv1d", "causal_conv1d_update"]

ACTIVATIONS = (None, "silu", "swish")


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


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    backend: str = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Convolve x `[B, T, D]` with weight `[D, W]`. Returns y and, if asked for, a new state `[N, D, W]`.

    With `cu_seqlens`, B is 1 and tokens past the last offset give zero. Offsets on the host are checked.
    `backend`, `chunk_indices` and further keywords have no effect.
    """
    check_choice("activation", activation, ACTIVATIONS)
    if cp_context is not None:
        raise ValueError("cp_context is not supported: no state passes between ranks")
    if weight is None or x.ndim != 3 or weight.ndim != 2 or len(weight) != x.shape[2]:
        shape = None if weight is None else tuple(weight.shape)
        raise ValueError(f"x must be [B, T, D] and weight [D, W], got {tuple(x.shape)} and {shape}")
    if cu_seqlens is not None and len(x) != 1:
        raise ValueError(f"cu_seqlens needs a batch of 1, got {len(x)}")
    for offsets in (cu_seqlens, cu_seqlens_cpu):
        if offsets is not None and offsets.is_cpu and not torch.compiler.is_compiling():
            read_offsets(offsets, x.shape[1])
    sequences, (channels, width) = len(x) if cu_seqlens is None else len(cu_seqlens) - 1, weight.shape
    if initial_state is None:
        history = x.new_zeros(sequences, width, channels)
    elif initial_state.shape == (sequences, channels, width):
        history = initial_state.transpose(1, 2).to(x.dtype)
    else:
        raise ValueError(f"the state must be {(sequences, channels, width)}, got {tuple(initial_state.shape)}")

    taps = weight.t().to(torch.promote_types(x.dtype, torch.float32)).contiguous()
    if cu_seqlens is None:
        y, history = _convolve_dense(x, history, taps)
    else:
        y, history = _convolve_packed(x, history, taps, cu_seqlens)
    y = (y if bias is None else y + widened(bias)).to(x.dtype)
    if activation is not None:
        y = F.silu(y)
    if residual is not None:
        y = (y + residual).to(x.dtype)
    if cu_seqlens is not None:
        y = y.masked_fill((torch.arange(x.shape[1], device=x.device) >= cu_seqlens[-1])[:, None], 0)
    return y, history.transpose(1, 2).clone(memory_format=torch.contiguous_format) if output_final_state else None


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """One token for each sequence: x is `[N, D]`, `[N, 1, D]` or `[1, N, D]`. Shifts the cache in place."""
    sequences, channels = cache.shape[:2]
    if x.shape not in ((sequences, channels), (sequences, 1, channels), (1, sequences, channels)):
        raise ValueError(f"x must hold one token for each row of the cache {tuple(cache.shape)}, got {tuple(x.shape)}")
    step = (sequences, 1, channels)
    residual = None if residual is None else residual.reshape(step)
    y, state = causal_conv1d(x.reshape(step), weight, bias, residual, cache, True, activation)
    cache[...] = state  # type: ignore[assignment]
    return y.reshape(x.shape), cache


class ShortConvolution(nn.Conv1d):
    """`causal_conv1d` with its parameters, stored as a depthwise `nn.Conv1d` stores them."""

    def __init__(
        self,
        hidden_size: int,
        kernel_size: int,
        bias: bool = False,
        activation: str | None = "silu",
        backend: str = "triton",
        device: Device = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        check_choice("activation", activation, ACTIVATIONS)
        super().__init__(
            hidden_size,
            hidden_size,
            kernel_size,
            padding=kernel_size - 1,
            groups=hidden_size,
            bias=bias,
            device=device,
            dtype=dtype,
        )
        self.hidden_size = hidden_size
        self.activation = activation

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        chunk_indices: Tensor | None = None,
        *,
        inplace: bool = True,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns y and the new cache, or None. `mask` `[B, T]` multiplies x.

        Without gradients, a call with one token a sequence shifts `cache` in place, unless `inplace` is False.
        """
        if mask is not None:
            if cu_seqlens is not None:
                raise ValueError("give mask or cu_seqlens, not both")
            x = x * mask[..., None].to(x.dtype)
        y, state = causal_conv1d(
            x,
            self.weight.squeeze(1),
            self.bias,
            residual,
            initial_state=cache,
            output_final_state=output_final_state or cache is not None,
            activation=self.activation,
            cu_seqlens=cu_seqlens,
            cp_context=kwargs.get("cp_context"),
        )
        if inplace and cache is not None and state is not None and len(cache) == len(x) * x.shape[1]:
            needs_grad = y.requires_grad or cache.requires_grad
            if not needs_grad:
                return y, cache.copy_(state)
        return y, state if output_final_state else None
