"""The gated delta rule in plain torch."""

from torch import Tensor

from fla.ops import dispatch
from fla.ops.checks import Common
from fla.ops.dispatch import ChunkResult, Chunks, Result
from fla.ops.inputs import Tensors
from fla.ops.rules import GDN

__all__ = ["naive_chunk_gated_delta_rule", "naive_recurrent_gated_delta_rule"]


def naive_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> Result:
    """`fused_recurrent_gated_delta_rule` as a loop over tokens. beta comes before g."""
    x = Tensors(q, k, v, g, beta, initial_state=initial_state)
    return dispatch.naive(GDN, x, Common(scale, output_final_state))


def naive_chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> ChunkResult:
    """`chunk_gated_delta_rule` with `impl="reference"`."""
    x = Tensors(q, k, v, g, beta, initial_state=initial_state)
    return dispatch.chunk(GDN, x, Common(scale, output_final_state), Chunks(chunk_size))
