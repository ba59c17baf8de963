"""Kimi Delta Attention, token by token."""

from typing import Any

from torch import Tensor

from fla.ops import dispatch
from fla.ops.checks import Common, activated, offsets_of
from fla.ops.dispatch import Pool, Result
from fla.ops.inputs import Impl, Tensors
from fla.ops.rules import KDA

__all__ = ["fused_recurrent_kda"]


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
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
    """`chunk_kda` in one launch, for decoding.

    With `state_indices` [N], `initial_state` is a pool and sequence n uses slot `state_indices[n]`; a negative one is
    padding. `inplace_final_state` writes the final state over the initial one and returns that tensor.
    """
    if cu_seq_lens_q is not None or seq_idx is not None:
        cu_seqlens = offsets_of(q, cu_seqlens, cu_seq_lens_q, seq_idx)
    return dispatch.recurrent(
        activated(
            KDA,
            use_qk_l2norm_in_kernel,
            use_gate_in_kernel,
            use_beta_sigmoid_in_kernel,
            allow_neg_eigval,
            lower_bound,
            A_log=A_log,
            dt_bias=dt_bias,
        ),
        Tensors(q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens),
        Common(scale, output_final_state, impl, state_v_first, transpose_state_layout, head_first, kwargs),
        Pool(state_indices, inplace_final_state),
    )
