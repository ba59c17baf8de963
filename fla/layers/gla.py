"""Gated linear attention: a decay for each key channel, and nothing erased."""

from numbers import Real
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.delta import DeltaLayer, shared_heads
from fla.layers.mixer import Config, OwnGate
from fla.modules import FusedRMSNormGated
from fla.ops.rules import CHANNEL_GLA
from fla.utils import check_choice, check_positive, check_sizes

__all__ = ["GatedLinearAttention"]


def check_options(source: Any) -> None:
    """Those that a layer and a config both have as attributes."""
    check_choice("num_kv_heads", source.num_kv_heads, [None, source.num_heads])
    check_choice("feature_map", source.feature_map, [None])
    check_choice("use_output_gate", source.use_output_gate, [True])
    check_choice("elementwise_affine", source.elementwise_affine, [True])
    if source.clamp_min is not None and not (isinstance(source.clamp_min, Real) and source.clamp_min <= 0):
        raise ValueError(f"clamp_min bounds a log decay, so it must be at most 0 or None, got {source.clamp_min!r}")


class GatedLinearAttention(DeltaLayer):
    """Its log decay is `logsigmoid(gk_proj(x)) / gate_logit_normalizer`, and no less than `clamp_min`.

    The heads share `hidden_size * expand_k` key channels and `hidden_size * expand_v` value channels. The keyword
    `impl` goes to the ops and modules.
    """

    rule, decay_projection, norm_name = CHANNEL_GLA, None, "g_norm_swish_gate"

    def __init__(
        self,
        mode: str = "chunk",
        hidden_size: int = 1024,
        expand_k: float = 0.5,
        expand_v: float = 1.0,
        num_heads: int = 4,
        num_kv_heads: int | None = None,
        feature_map: str | None = None,
        use_short_conv: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        use_output_gate: bool = True,
        gate_fn: str = "swish",
        elementwise_affine: bool = True,
        norm_eps: float = 1e-5,
        gate_logit_normalizer: float = 16,
        gate_low_rank_dim: int = 16,
        clamp_min: float | None = None,
        fuse_norm: bool = True,
        layer_idx: int | None = None,
        **kwargs: Any,
    ) -> None:
        check_choice("gate_fn", gate_fn, ["swish"])
        check_choice("fuse_norm", fuse_norm, [True])
        check_positive(gate_logit_normalizer=gate_logit_normalizer)
        check_sizes(gate_low_rank_dim=gate_low_rank_dim)
        heads = shared_heads(hidden_size, expand_k, expand_v, num_heads)
        super().__init__(hidden_size, *heads, mode, use_short_conv, False, conv_size, conv_bias, layer_idx, **kwargs)
        self.expand_k, self.expand_v, self.gate_logit_normalizer = expand_k, expand_v, gate_logit_normalizer
        self.num_kv_heads, self.feature_map, self.clamp_min = num_kv_heads, feature_map, clamp_min
        self.use_output_gate, self.elementwise_affine = use_output_gate, elementwise_affine
        check_options(self)
        self.g_proj = nn.Linear(hidden_size, self.value_dim, bias=False)
        self.gk_proj = nn.Sequential(
            nn.Linear(hidden_size, gate_low_rank_dim, bias=False), nn.Linear(gate_low_rank_dim, self.key_dim)
        )
        self.g_norm_swish_gate = FusedRMSNormGated(self.head_v_dim, eps=norm_eps, impl=self.impl)

    def _log_decay(self, x: Tensor) -> Tensor:
        g = F.logsigmoid(self.gk_proj(x)) / self.gate_logit_normalizer
        return g if self.clamp_min is None else g.clamp(min=self.clamp_min)

    def _gates(self) -> list[OwnGate]:
        return [OwnGate("g", self._log_decay, self.key_dim)]

    def _config(self) -> Config:
        return super()._config()._replace(rule=self.rule, silu=False)
