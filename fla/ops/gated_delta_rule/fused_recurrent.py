"""The gated delta rule, token by token."""

from typing import Any

from torch import Tensor

from fla.ops import dispatch
from fla.ops.checks import Common, activated, offsets_of, or_constant
from fla.ops.dispatch import Pool, Result
from fla.ops.gated_delta_rule.gate import with_channel_decay
from fla.ops.inputs import Impl, Tensors
from fla.ops.rules import GDN

__all__ = ["fused_recurrent_gated_delta_rule", "fused_recurrent_gdn"]


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    state_indices: Tensor | None = None,
    inplace_final_state: bool = False,
    cu_seq_lens_q: Tensor | None = None,
    seq_idx: Tensor | None = None,
    head_first: bool = False,
    transpose_state_layout: bool | None = None,
    impl: Impl | str | None = None,
    **kwargs: Any,
) -> Result:
    """`chunk_gated_delta_rule` in one launch, for decoding.

    g None is 0 and beta None is 1, with no activation. gk [B,T,HV,K] is a further log decay for each key channel, and
    is never gated.

    With `state_indices` [N], `initial_state` is a pool and sequence n uses slot `state_indices[n]`; a negative one is
    padding. `inplace_final_state` writes the final state over the initial one and returns that tensor.
    """
    if gv is not None:
        raise ValueError("gv must be None: a decay for each value channel is not supported")
    if beta is None and use_beta_sigmoid_in_kernel:
        use_beta_sigmoid_in_kernel = allow_neg_eigval = False
    g, beta, use_gate_in_kernel = or_constant(g, 0, v), or_constant(beta, 1, v), use_gate_in_kernel and g is not None
    rule = activated(
        GDN,
        use_qk_l2norm_in_kernel,
        use_gate_in_kernel,
        use_beta_sigmoid_in_kernel,
        allow_neg_eigval,
        A_log=A_log,
        dt_bias=dt_bias,
    )
    if cu_seq_lens_q is not None or seq_idx is not None:
        cu_seqlens = offsets_of(q, cu_seqlens, cu_seq_lens_q, seq_idx)
    x = Tensors(q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens)
    if gk is not None:
        rule, x = with_channel_decay(rule, x, gk, impl)
    return dispatch.recurrent(
        rule,
        x,
        Common(scale, output_final_state, impl, state_v_first, transpose_state_layout, head_first, kwargs),
        Pool(state_indices, inplace_final_state),
    )


fused_recurrent_gdn = fused_recurrent_gated_delta_rule
