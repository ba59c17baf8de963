"""Gated DeltaNet-2: KDA with an erase gate for each key channel and a write gate for each value channel."""

from typing import Any

from torch import Tensor, nn

from fla.layers.delta import DeltaLayer
from fla.layers.mixer import OwnGate, Weights
from fla.modules import FusedRMSNormGated
from fla.ops.rules import GDN2

__all__ = ["GatedDeltaNet2"]


class GatedDeltaNet2(DeltaLayer):
    """Its gates are `b = sigmoid(b_proj(x))`, doubled by `allow_neg_eigval`, and `w = sigmoid(w_proj(x))`.

    The value heads of a group share their key head's decay and b. The keyword `impl` goes to the ops and modules.
    """

    rule, decay_projection = GDN2, "f_proj"

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 1.0,
        head_dim: int = 128,
        num_heads: int = 16,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        heads = (expand_v, head_dim, num_heads, num_v_heads)
        super().__init__(
            hidden_size, *heads, mode, use_short_conv, allow_neg_eigval, conv_size, conv_bias, layer_idx, **kwargs
        )
        rank = self.head_v_dim
        self.f_proj = nn.Sequential(nn.Linear(hidden_size, rank, bias=False), nn.Linear(rank, self.key_dim, bias=False))
        self.b_proj = nn.Linear(hidden_size, self.key_dim, bias=False)
        self.w_proj = nn.Linear(hidden_size, self.value_dim, bias=False)
        self.g_proj = nn.Sequential(nn.Linear(hidden_size, rank, bias=False), nn.Linear(rank, self.value_dim))
        self.o_norm = FusedRMSNormGated(self.head_v_dim, eps=norm_eps, activation="sigmoid", impl=self.impl)
        self.reset_parameters()

    def _rate_range(self) -> tuple[float, float]:
        return 1, 16

    def _decay_heads(self) -> int:
        return self.num_heads

    def _for_value_heads(self, y: Tensor) -> Tensor:
        if (group := self.num_v_heads // self.num_heads) == 1:
            return y
        return y.unflatten(-1, (self.num_heads, -1)).repeat_interleave(group, -2).flatten(-2)

    def _erase(self, x: Tensor) -> Tensor:
        b = self.b_proj(x).sigmoid()  # type: ignore[misc]
        return self._for_value_heads(2 * b if self.allow_neg_eigval else b)

    def _gates(self) -> list[OwnGate]:
        keys = self.num_v_heads * self.head_k_dim
        gates = [OwnGate("b", self._erase, keys), OwnGate("w", lambda x: self.w_proj(x).sigmoid(), self.value_dim)]
        return gates + [OwnGate("g", lambda x: self._for_value_heads(self.f_proj(x)), keys)] * (keys > self.key_dim)

    def _weights(self, fusing: bool) -> Weights:
        weights = super()._weights(fusing)
        return weights._replace(
            A_log=self._for_value_heads(weights.A_log), dt_bias=self._for_value_heads(weights.dt_bias)
        )
