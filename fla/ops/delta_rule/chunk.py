"""DeltaNet, chunk by chunk."""

from typing import Any

from torch import Tensor

from fla.ops import dispatch
from fla.ops.checks import Common, activated, or_constant
from fla.ops.cp import FLACPContext
from fla.ops.dispatch import ChunkResult, Chunks
from fla.ops.inputs import Impl, Tensors
from fla.ops.rules import GDN

__all__ = ["chunk_delta_rule"]


def chunk_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    cp_context: FLACPContext | None = None,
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
    """`chunk_gated_delta_rule` with no decay: `S += k (beta * (v - S^T k))^T; o = scale * S^T q`."""
    return dispatch.chunk(
        activated(GDN, use_qk_l2norm_in_kernel),
        Tensors(q, k, v, or_constant(None, 0, v), beta, None, None, initial_state, cu_seqlens, cu_seqlens_cpu),
        Common(scale, output_final_state, impl, state_v_first, transpose_state_layout, head_first, kwargs),
        Chunks(chunk_size, split_size, fastmath, return_intermediate_states, cp_context, disable_recompute),
    )
