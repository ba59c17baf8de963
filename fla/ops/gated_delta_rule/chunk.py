"""The gated delta rule, chunk by chunk."""

from typing import Any

from torch import Tensor

from fla.ops import dispatch
from fla.ops.checks import Common, activated, offsets_of, or_constant
from fla.ops.cp import FLACPContext
from fla.ops.dispatch import ChunkResult, Chunks
from fla.ops.gated_delta_rule.gate import with_channel_decay
from fla.ops.inputs import Impl, Tensors
from fla.ops.rules import GDN

__all__ = ["chunk_gated_delta_rule", "chunk_gdn"]


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: FLACPContext | None = None,
    *,
    gk: Tensor | None = None,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int | None = 64,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    split_size: int | None = None,
    fastmath: bool = False,
    cu_seq_lens_q: Tensor | None = None,
    seq_idx: Tensor | None = None,
    head_first: bool = False,
    transpose_state_layout: bool | None = None,
    impl: Impl | str | None = None,
    **kwargs: Any,
) -> ChunkResult:
    """The delta rule with one decay a head, for training and prefill.

    For each token: `S = exp(g) * S; S += k (beta * (v - S^T k))^T; o = scale * S^T q`.

    Args:
        q, k: [B,T,H,K].
        v: [B,T,HV,V], where H divides HV.
        g: [B,T,HV], the log of the decay. With `use_gate_in_kernel` it is raw, and becomes
            `-exp(A_log) * softplus(g + dt_bias)`. None is 0, with no activation.
        beta: [B,T,HV].
        gk: [B,T,HV,K], a further log decay for each key channel, which is never gated.
        cu_seqlens: [N+1] offsets of independent sequences packed into B = 1.
        cu_seq_lens_q, seq_idx: The same offsets, or each token's sequence [B,T]. transformers passes on only the
            keywords that a signature names.
        cp_context: From `fla.ops.cp.build_cp_context`, if these tokens are one rank's share.

    Returns:
        o [B,T,HV,V], and the float32 final state [N,HV,K,V] or None. docs/ops.md describes every option.
    """
    g, use_gate_in_kernel = or_constant(g, 0, v), use_gate_in_kernel and g is not None
    if cu_seq_lens_q is not None or seq_idx is not None:
        cu_seqlens = offsets_of(q, cu_seqlens, cu_seq_lens_q, seq_idx)
    rule = activated(
        GDN,
        use_qk_l2norm_in_kernel,
        use_gate_in_kernel,
        use_beta_sigmoid_in_kernel,
        allow_neg_eigval,
        A_log=A_log,
        dt_bias=dt_bias,
    )
    x = Tensors(q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens, cu_seqlens_cpu)
    if gk is not None:
        rule, x = with_channel_decay(rule, x, gk, impl)
    return dispatch.chunk(
        rule,
        x,
        Common(scale, output_final_state, impl, state_v_first, transpose_state_layout, head_first, kwargs),
        Chunks(chunk_size, split_size, fastmath, return_intermediate_states, cp_context, disable_recompute),
    )


chunk_gdn = chunk_gated_delta_rule
