"""Kimi Delta Attention in plain torch."""

from torch import Tensor

from fla.ops import dispatch
from fla.ops.checks import Common
from fla.ops.dispatch import ChunkResult, Chunks, Result
from fla.ops.inputs import Tensors
from fla.ops.rules import KDA

__all__ = ["naive_chunk_kda", "naive_recurrent_kda"]


def naive_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> Result:
    """`fused_recurrent_kda` as a loop over tokens."""
    x = Tensors(q, k, v, g, beta, initial_state=initial_state)
    return dispatch.naive(KDA, x, Common(scale, output_final_state))


def naive_chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    chunk_size: int = 64,
) -> ChunkResult:
    """`chunk_kda` with `impl="reference"`."""
    x = Tensors(q, k, v, g, beta, initial_state=initial_state)
    return dispatch.chunk(KDA, x, Common(scale, output_final_state), Chunks(chunk_size))
