"""Gated DeltaProduct, chunk by chunk."""

from typing import Any

from torch import Tensor

from fla.ops import dispatch
from fla.ops.checks import Common, activated
from fla.ops.cp import FLACPContext
from fla.ops.dispatch import ChunkResult, Chunks
from fla.ops.gated_delta_product.rows import as_rows, context_of_rows, last_rows, states_of_tokens
from fla.ops.inputs import Impl
from fla.ops.rules import GDN

__all__ = ["chunk_gated_delta_product"]


def chunk_gated_delta_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    num_householder: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: FLACPContext | None = None,
    *,
    state_v_first: bool = False,
    chunk_size: int | None = 64,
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
    """For each token, one decay and then n = `num_householder` steps of the delta rule.

    k, v and beta have T * n rows, a token's n together. q and g have T, and g None is 0. Offsets count tokens.
    """
    x, n = as_rows(num_householder, q, k, v, g, beta, initial_state, cu_seqlens, cu_seqlens_cpu), num_householder
    context = context_of_rows(cp_context, q, n)
    o, final_state, *states = dispatch.chunk(
        activated(GDN, use_qk_l2norm_in_kernel),
        x,
        Common(scale, output_final_state, impl, state_v_first, transpose_state_layout, head_first, kwargs),
        Chunks(chunk_size, split_size, fastmath, return_intermediate_states, context, disable_recompute),
    )
    return last_rows(o, n), final_state, *(states_of_tokens(y, x, n, chunk_size or 64) for y in states)
