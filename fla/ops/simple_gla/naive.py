"""Simple gated linear attention in plain torch."""

from torch import Tensor

from fla.ops import dispatch
from fla.ops.checks import Common
from fla.ops.dispatch import Result
from fla.ops.inputs import Tensors
from fla.ops.rules import GLA

__all__ = ["naive_recurrent_simple_gla"]


def naive_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
) -> Result:
    """`fused_recurrent_simple_gla` as a loop over tokens."""
    x = Tensors(q, k, v, g, None, initial_state=initial_state)
    return dispatch.naive(GLA, x, Common(scale, output_final_state))
