"""Simple gated linear attention, chunk by chunk."""

from typing import Any

from torch import Tensor

from fla.ops import dispatch
from fla.ops.checks import Common
from fla.ops.cp import FLACPContext
from fla.ops.dispatch import ChunkResult, Chunks
from fla.ops.inputs import Impl, Tensors
from fla.ops.rules import GLA
from fla.ops.simple_gla.decay import log_decay

__all__ = ["chunk_simple_gla"]


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    cp_context: FLACPContext | None = None,
    chunk_size: int | None = None,
    return_intermediate_states: bool = False,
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
    """Linear attention with one decay a head, for training and prefill.

    For each token: `S = exp(g) * S + k v^T; o = scale * S^T q`.

    Args:
        q, k: [B,T,H,K].
        v: [B,T,H,V].
        g: [B,T,H], the log of the decay.
        g_gamma: [H], a constant log decay in place of g. With neither, nothing decays.
        cu_seqlens: [N+1] offsets of independent sequences packed into B = 1.
        cp_context: From `fla.ops.cp.build_cp_context`, if these tokens are one rank's share.

    Returns:
        o [B,T,H,V], and the float32 final state [N,H,K,V] or None. docs/ops.md describes every option.
    """
    return dispatch.chunk(
        GLA,
        Tensors(q, k, v, log_decay(q, g, g_gamma), None, None, None, initial_state, cu_seqlens, cu_seqlens_cpu),
        Common(scale, output_final_state, impl, state_v_first, transpose_state_layout, head_first, kwargs),
        Chunks(chunk_size, split_size, fastmath, return_intermediate_states, cp_context, disable_recompute),
    )
