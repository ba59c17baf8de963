"""Gated DeltaNet-2, token by token."""

from typing import Any

from torch import Tensor

from fla.ops import dispatch
from fla.ops.checks import Common, activated, check_tensor
from fla.ops.dispatch import Pool, Result
from fla.ops.inputs import Impl, Tensors
from fla.ops.rules import GDN2

__all__ = ["fused_recurrent_gdn2"]


def fused_recurrent_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    state_indices: Tensor | None = None,
    inplace_final_state: bool = False,
    head_first: bool = False,
    transpose_state_layout: bool | None = None,
    impl: Impl | str | None = None,
    **kwargs: Any,
) -> Result:
    """`chunk_gdn2` in one launch, for decoding."""
    return dispatch.recurrent(
        activated(
            GDN2, use_qk_l2norm_in_kernel, use_gate_in_kernel, lower_bound=lower_bound, A_log=A_log, dt_bias=dt_bias
        ),
        Tensors(q, k, v, g, b, A_log, dt_bias, initial_state, cu_seqlens, w=check_tensor("w", w)),
        Common(scale, output_final_state, impl, state_v_first, transpose_state_layout, head_first, kwargs),
        Pool(state_indices, inplace_final_state),
    )
