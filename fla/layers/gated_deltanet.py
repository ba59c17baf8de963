"""Gated DeltaNet: the delta rule with one decay for each head."""

from typing import Any

from torch import nn

from fla.layers.delta import DeltaLayer
from fla.modules import FusedRMSNormGated, RMSNorm
from fla.modules.norms import GATE_ACTIVATIONS
from fla.ops.rules import GDN
from fla.utils import check_choice, check_flags

__all__ = ["GatedDeltaNet"]


class GatedDeltaNet(DeltaLayer):
    """The GDN layer. Its log decay is `-exp(A_log) * softplus(a_proj(x) + dt_bias)`.

    `use_gate=False` drops the output gate. The keyword `impl` goes to the ops and modules.
    """

    rule, decay_projection = GDN, "a_proj"

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 2,
        head_dim: int = 256,
        num_heads: int = 6,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_gate: bool = True,
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        output_gate_activation: str = "swish",
        **kwargs: Any,
    ) -> None:
        check_choice("output_gate_activation", output_gate_activation, GATE_ACTIVATIONS)
        check_flags(use_gate=use_gate)
        heads = (expand_v, head_dim, num_heads, num_v_heads)
        super().__init__(
            hidden_size, *heads, mode, use_short_conv, allow_neg_eigval, conv_size, conv_bias, layer_idx, **kwargs
        )
        self.use_gate = use_gate
        self.a_proj = nn.Linear(hidden_size, self.num_v_heads, bias=False)
        if use_gate:
            self.g_proj = nn.Linear(hidden_size, self.value_dim, bias=False)
            self.o_norm = FusedRMSNormGated(
                self.head_v_dim, eps=norm_eps, activation=output_gate_activation, impl=self.impl
            )
        else:
            self.g_proj = None
            self.o_norm = RMSNorm(self.head_v_dim, eps=norm_eps, impl=self.impl)
        self.reset_parameters()

    def _rate_range(self) -> tuple[float, float]:
        return 0, 16
