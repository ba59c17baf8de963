"""Gated DeltaNet-2, chunk by chunk."""

from typing import Any

from torch import Tensor

from fla.ops import dispatch
from fla.ops.checks import Common, activated, check_tensor
from fla.ops.cp import FLACPContext
from fla.ops.dispatch import ChunkResult, Chunks
from fla.ops.inputs import Impl, Tensors
from fla.ops.rules import GDN2

__all__ = ["chunk_gdn2"]


def chunk_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cp_context: FLACPContext | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int | None = 64,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    split_size: int | None = None,
    fastmath: bool = False,
    head_first: bool = False,
    transpose_state_layout: bool | None = None,
    impl: Impl | str | None = None,
    **kwargs: Any,
) -> ChunkResult:
    """`chunk_kda` with an erase gate b [B,T,HV,K] and a write gate w [B,T,HV,V] in place of beta.

    For each token: `S = exp(g) * S; S += k (w * v - S^T (b * k))^T; o = scale * S^T q`.
    """
    return dispatch.chunk(
        activated(
            GDN2,
            use_qk_l2norm_in_kernel,
            use_gate_in_kernel,
            lower_bound=lower_bound,
            safe_gate=safe_gate,
            A_log=A_log,
            dt_bias=dt_bias,
        ),
        Tensors(q, k, v, g, b, A_log, dt_bias, initial_state, cu_seqlens, cu_seqlens_cpu, w=check_tensor("w", w)),
        Common(scale, output_final_state, impl, state_v_first, transpose_state_layout, head_first, kwargs),
        Chunks(chunk_size, split_size, fastmath, return_intermediate_states, cp_context, disable_recompute),
    )
