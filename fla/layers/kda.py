"""Kimi Delta Attention: the delta rule with one decay for each key channel."""

from typing import Any

from torch import nn

from fla.layers.delta import DeltaLayer
from fla.modules import FusedRMSNormGated
from fla.ops.rules import KDA
from fla.utils import check_flags

__all__ = ["KimiDeltaAttention"]


def check_gate_bound(safe_gate: bool, lower_bound: float | None) -> None:
    check_flags(safe_gate=safe_gate)
    if lower_bound is not None and not (isinstance(lower_bound, int | float) and float("-inf") < lower_bound < 0):
        raise ValueError(f"lower_bound must be a negative number or None, got {lower_bound!r}")
    if safe_gate and (lower_bound is None or lower_bound < -5):
        raise ValueError(f"safe_gate needs -5 <= lower_bound < 0, got lower_bound={lower_bound!r}")


class KimiDeltaAttention(DeltaLayer):
    """The KDA layer. Its decay and its sigmoid output gate come from projections of rank V.

    The log decay is `-exp(A_log) * softplus(f_proj(x) + dt_bias)` or, with `lower_bound`,
    `lower_bound * sigmoid(exp(A_log) * (f_proj(x) + dt_bias))`. `gate_bias=False` drops the bias of `g_proj.1`, as
    transformers' Kimi Linear does. The keyword `impl` goes to the ops and modules.
    """

    rule, decay_projection = KDA, "f_proj"

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 1,
        head_dim: int = 128,
        num_heads: int = 16,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        safe_gate: bool = False,
        lower_bound: float | None = None,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        *,
        gate_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        check_gate_bound(safe_gate, lower_bound)
        check_flags(gate_bias=gate_bias)
        heads = (expand_v, head_dim, num_heads, num_v_heads)
        super().__init__(
            hidden_size, *heads, mode, use_short_conv, allow_neg_eigval, conv_size, conv_bias, layer_idx, **kwargs
        )
        self.safe_gate, self.lower_bound = safe_gate, lower_bound
        rank = self.head_v_dim
        self.f_proj = nn.Sequential(
            nn.Linear(hidden_size, rank, bias=False), nn.Linear(rank, self.num_v_heads * head_dim, bias=False)
        )
        self.g_proj = nn.Sequential(
            nn.Linear(hidden_size, rank, bias=False), nn.Linear(rank, self.value_dim, gate_bias)
        )
        self.o_norm = FusedRMSNormGated(self.head_v_dim, eps=norm_eps, activation="sigmoid", impl=self.impl)
        self.reset_parameters()

    def _rate_range(self) -> tuple[float, float]:
        return (1, 1) if self.safe_gate else (1, 16)
