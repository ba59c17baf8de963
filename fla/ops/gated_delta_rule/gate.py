"""Gated DeltaNet's gate on its own."""

import torch
from torch import Tensor

from fla.ops import gates
from fla.ops.checks import check_qkv, check_tensor
from fla.ops.inputs import Impl, Tensors, working_dtype
from fla.ops.rules import KDA, Rule

__all__ = ["fused_gdn_gate"]


def fused_gdn_gate(
    g: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.float32,
    *,
    impl: Impl | str | None = None,
) -> Tensor:
    """The log decay `-exp(A_log) * softplus(g + dt_bias)` of g [...,H], with A_log and dt_bias [H]."""
    return gates.activate(g, gates.Gate(A_log, dt_bias), False, output_dtype, impl)


def with_channel_decay(rule: Rule, x: Tensors, gk: Tensor, impl: Impl | str | None) -> tuple[Rule, Tensors]:
    """A head's decay and a further one for each key channel add up to KDA's."""
    B, T, HV, K, _ = check_qkv(x.q, x.k, x.v, grouped=True)
    g = check_tensor("g", x.g, (B, T, HV), x.q.device).to(working_dtype(x.q))
    if rule.gate != "none":
        g = fused_gdn_gate(g, x.A_log, x.dt_bias, g.dtype, impl=impl)
    g = g.unsqueeze(-1) + check_tensor("gk", gk, (B, T, HV, K), x.q.device)
    return rule._replace(decay=KDA.decay, gate="none"), x._replace(g=g, A_log=None, dt_bias=None)
