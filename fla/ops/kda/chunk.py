"""Kimi Delta Attention, chunk by chunk."""

from typing import Any

from torch import Tensor

from fla.ops import dispatch
from fla.ops.checks import Common, activated, offsets_of
from fla.ops.cp import FLACPContext
from fla.ops.dispatch import ChunkResult, Chunks
from fla.ops.inputs import Impl, Tensors
from fla.ops.rules import KDA

__all__ = ["chunk_kda"]


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: FLACPContext | None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int | None = 64,
    split_size: int | None = None,
    fastmath: bool = False,
    cu_seq_lens_q: Tensor | None = None,
    seq_idx: Tensor | None = None,
    head_first: bool = False,
    transpose_state_layout: bool | None = None,
    impl: Impl | str | None = None,
    **kwargs: Any,
) -> ChunkResult:
    """The delta rule with a decay for each key channel, for training and prefill.

    For each token: `S = exp(g) * S; S += k (beta * (v - S^T k))^T; o = scale * S^T q`.

    Args:
        q, k: [B,T,H,K].
        v: [B,T,HV,V], where H divides HV.
        g: [B,T,HV,K], the log of the decay. With `use_gate_in_kernel` it is raw, and becomes
            `-exp(A_log) * softplus(g + dt_bias)`, or else `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))`.
        beta: [B,T,HV].
        cu_seqlens: [N+1] offsets of independent sequences packed into B = 1.
        cu_seq_lens_q, seq_idx: The same offsets, or each token's sequence [B,T]. transformers passes on only the
            keywords that a signature names.
        cp_context: From `fla.ops.cp.build_cp_context`, if these tokens are one rank's share.

    Returns:
        o [B,T,HV,V], and the float32 final state [N,HV,K,V] or None. docs/ops.md describes every option.
    """
    if cu_seq_lens_q is not None or seq_idx is not None:
        cu_seqlens = offsets_of(q, cu_seqlens, cu_seq_lens_q, seq_idx)
    return dispatch.chunk(
        activated(
            KDA,
            use_qk_l2norm_in_kernel,
            use_gate_in_kernel,
            use_beta_sigmoid_in_kernel,
            allow_neg_eigval,
            lower_bound,
            safe_gate,
            A_log,
            dt_bias,
        ),
        Tensors(q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens, cu_seqlens_cpu),
        Common(scale, output_final_state, impl, state_v_first, transpose_state_layout, head_first, kwargs),
        Chunks(chunk_size, split_size, fastmath, return_intermediate_states, cp_context, disable_recompute),
    )
