"""Gated DeltaNet's gate on its own."""

import torch
from torch import Tensor

from fla.ops import gates
from fla.ops.inputs import Impl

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
