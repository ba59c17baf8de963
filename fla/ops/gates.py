"""What the public gates and cumsums do with their arguments."""

import math
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from fla.ops import library
from fla.ops.availability import takes_heads
from fla.ops.backend import resolve_impl
from fla.ops.checks import FLOATS, check_bound, check_gate, check_number, check_offsets, check_tensor
from fla.ops.inputs import GateOptions, GateTensors, Impl


class Gate(NamedTuple):
    A_log: Tensor | None
    dt_bias: Tensor | None
    lower_bound: float | None = None


def run(
    g: Tensor,
    gate: Gate | None,
    cu_seqlens: Tensor | None,
    dtype: torch.dtype | None,
    impl: Impl | str | None,
    *cumsum: int | bool | float,
) -> Tensor:
    """Run the op on g [B,T,H,D]. `cumsum` holds the last fields of GateOptions."""
    chosen, dtype = resolve_impl(impl, g.device), g.dtype if dtype is None else dtype
    if dtype not in FLOATS:
        raise ValueError(f"output_dtype must be None or one of {FLOATS}, got {dtype!r}")
    if chosen == Impl.FUSED and torch.float64 in (g.dtype, dtype):
        chosen = chosen if takes_heads(g.device, torch.float64, 1, 1, impl is None) else Impl.REFERENCE
    if g.shape[2] == 0 or g.shape[3] == 0:
        raise ValueError(f"g needs at least one head and one channel, got {g.shape[2]} heads of {g.shape[3]}")
    kind, lower_bound = ("none", 0.0) if gate is None else check_bound(gate.lower_bound)
    A_log, dt_bias = (None, None) if gate is None else check_gate(kind, g, gate.A_log, gate.dt_bias)
    dt_bias = None if dt_bias is None else dt_bias.view(g.shape[2:])
    options = GateOptions(chosen.value, dtype, kind, lower_bound, *cumsum)  # type: ignore[arg-type]
    return library.gate(*GateTensors(g, A_log, dt_bias, cu_seqlens), *options)[0]


def activate(g: Tensor, gate: Gate, per_channel: bool, dtype: torch.dtype | None, impl: Impl | str | None) -> Tensor:
    """The gate of g [...,H,K] or [...,H]."""
    if check_tensor("g", g).ndim < 1 + per_channel:
        raise ValueError(f"g must have shape {'[..., H, K]' if per_channel else '[..., H]'}, got {list(g.shape)}")
    *tokens, H, D = g.shape if per_channel else (*g.shape, 1)
    return run(g.reshape(1, math.prod(tokens), H, D), gate, None, dtype, impl).view(g.shape)


def cumsum(
    g: Tensor,
    gate: Gate | None,
    chunk_size: int,
    reverse: bool,
    scale: float | None,
    cu_seqlens: Tensor | None,
    dtype: torch.dtype | None,
    impl: Impl | str | None,
) -> Tensor:
    """Sums within chunks of g [B,T,H] or [B,T,H,D], or of its gate."""
    if check_tensor("g", g).ndim not in (3, 4):
        raise ValueError(f"g must have shape [B, T, H] or [B, T, H, D], got {list(g.shape)}")
    if not isinstance(chunk_size, Integral) or chunk_size not in (1, 2, 4, 8, 16, 32, 64, 128, 256):
        raise ValueError(f"chunk_size must be a power of two up to 256, got {chunk_size!r}")
    check_offsets(cu_seqlens, g)
    scale = 1.0 if scale is None else check_number("scale", scale)
    channels = g if g.ndim == 4 else g.unsqueeze(-1)
    return run(channels, gate, cu_seqlens, dtype, impl, int(chunk_size), bool(reverse), scale).view(g.shape)
