"""DeltaNet: the delta rule without a decay."""

from typing import Any

from torch import nn

from fla.layers.delta import DeltaLayer, shared_heads
from fla.modules import FusedRMSNormGated, RMSNorm
from fla.ops.rules import GDN
from fla.utils import check_choice, check_flags

__all__ = ["DeltaNet"]


def check_fixed_options(use_beta: bool, qk_activation: str, qk_norm: str) -> None:
    check_choice("use_beta", use_beta, [True])
    check_choice("qk_activation", qk_activation, ["silu"])
    check_choice("qk_norm", qk_norm, ["l2"])


class DeltaNet(DeltaLayer):
    """The heads share `hidden_size * expand_k` key channels and `hidden_size * expand_v` value channels.

    `d_model` is another name for `hidden_size`. The keyword `impl` goes to the ops and modules.
    """

    rule, decay_projection = GDN, None

    def __init__(
        self,
        mode: str = "chunk",
        d_model: int | None = None,
        hidden_size: int = 1024,
        expand_k: float = 1.0,
        expand_v: float = 1.0,
        num_heads: int = 4,
        use_beta: bool = True,
        use_gate: bool = False,
        use_short_conv: bool = True,
        conv_size: int = 4,
        conv_bias: bool = False,
        allow_neg_eigval: bool = False,
        layer_idx: int | None = None,
        qk_activation: str = "silu",
        qk_norm: str = "l2",
        norm_eps: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        check_fixed_options(use_beta, qk_activation, qk_norm)
        check_flags(use_gate=use_gate)
        size = hidden_size if d_model is None else d_model
        heads = shared_heads(size, expand_k, expand_v, num_heads)
        super().__init__(
            size, *heads, mode, use_short_conv, allow_neg_eigval, conv_size, conv_bias, layer_idx, **kwargs
        )
        self.expand_k, self.expand_v, self.use_gate = expand_k, expand_v, use_gate
        self.g_proj = nn.Linear(size, self.value_dim, bias=False) if use_gate else None
        self.o_norm = (FusedRMSNormGated if use_gate else RMSNorm)(self.head_v_dim, eps=norm_eps, impl=self.impl)
