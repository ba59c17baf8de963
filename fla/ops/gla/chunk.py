"""Gated linear attention, chunk by chunk."""

from typing import Any

from torch import Tensor

from fla.ops import dispatch
from fla.ops.checks import Common
from fla.ops.cp import FLACPContext
from fla.ops.dispatch import ChunkResult, Chunks
from fla.ops.inputs import Impl, Tensors
from fla.ops.rules import CHANNEL_GLA

__all__ = ["chunk_gla"]


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    return_intermediate_states: bool = False,
    *,
    cp_context: FLACPContext | None = None,
    chunk_size: int | None = 64,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    split_size: int | None = None,
    fastmath: bool = False,
    head_first: bool = False,
    transpose_state_layout: bool | None = None,
    impl: Impl | str | None = None,
    **kwargs: Any,
) -> ChunkResult:
    """`chunk_simple_gla` with a log decay g [B,T,H,K] for each key channel: `S = exp(g) * S + k v^T`."""
    return dispatch.chunk(
        CHANNEL_GLA,
        Tensors(q, k, v, g, None, None, None, initial_state, cu_seqlens, cu_seqlens_cpu),
        Common(scale, output_final_state, impl, state_v_first, transpose_state_layout, head_first, kwargs),
        Chunks(chunk_size, split_size, fastmath, return_intermediate_states, cp_context, disable_recompute),
    )
