"""KDA's gate on its own."""

from numbers import Integral

import torch
from torch import Tensor

from fla.ops import gates
from fla.ops.checks import check_tensor
from fla.ops.inputs import Impl

__all__ = ["fused_kda_gate", "kda_gate_chunk_cumsum"]


def fused_kda_gate(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | int | None = None,
    lower_bound: float | Tensor | None = None,
    output_dtype: torch.dtype | None = torch.float32,
    *,
    head_dim: int | None = None,
    impl: Impl | str | None = None,
    **kwargs: Tensor | None,
) -> Tensor:
    """The log decay `-exp(A_log) * softplus(g + dt_bias)` of g [...,H,K], with A_log [H] and dt_bias [H*K].

    Given a bound it is `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))`, and A_log may be None.

    An int as the third argument selects Kimi-Linear's form, `fused_kda_gate(g, A_log, head_dim, g_bias=None)`, which
    takes g [...,H*K] and returns [...,H,K].
    """
    # NeMo Automodel takes a `g_bias` in the signature for a sign that there is no bounded gate.
    g_bias = kwargs.pop("g_bias", None)
    if kwargs:
        raise TypeError(f"fused_kda_gate() got an unexpected keyword argument '{next(iter(kwargs))}'")
    if isinstance(dt_bias, Integral):
        if head_dim is not None:
            raise ValueError(f"head_dim was given twice, as {dt_bias} and {head_dim}")
        head_dim, dt_bias = int(dt_bias), None
        if isinstance(lower_bound, Tensor):
            dt_bias, lower_bound = lower_bound, None
    if g_bias is not None:
        if dt_bias is not None:
            raise ValueError("g_bias is another name for dt_bias: pass one bias, got two")
        dt_bias = g_bias
    if head_dim is not None:
        if check_tensor("g", g).ndim == 0 or head_dim < 1 or g.shape[-1] % head_dim:
            raise ValueError(f"g must have shape [..., H * head_dim] with head_dim {head_dim}, got {list(g.shape)}")
        g = g.unflatten(-1, (g.shape[-1] // head_dim, head_dim))
    return gates.activate(g, gates.Gate(A_log, dt_bias, lower_bound), True, output_dtype, impl)  # type: ignore[arg-type]


def kda_gate_chunk_cumsum(
    g: Tensor,
    A_log: Tensor | None,
    chunk_size: int,
    *,
    reverse: bool = False,
    scale: float | None = None,
    dt_bias: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.float32,
    chunk_indices: Tensor | None = None,
    lower_bound: float | None = None,
    use_graph: bool = False,
    impl: Impl | str | None = None,
) -> Tensor:
    """`chunk_local_cumsum` of `fused_kda_gate` of g [B,T,H,K], in one kernel."""
    check_tensor("g", g, ["B", "T", "H", "K"])
    gate = gates.Gate(A_log, dt_bias, lower_bound)
    return gates.cumsum(g, gate, chunk_size, reverse, scale, cu_seqlens, output_dtype, impl)
