"""DeltaNet, token by token."""

from typing import Any

from torch import Tensor

from fla.ops import dispatch
from fla.ops.checks import Common, activated, or_constant
from fla.ops.dispatch import Pool, Result
from fla.ops.inputs import Impl, Tensors
from fla.ops.rules import GDN

__all__ = ["fused_recurrent_delta_rule"]


def fused_recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    state_v_first: bool = False,
    state_indices: Tensor | None = None,
    inplace_final_state: bool = False,
    head_first: bool = False,
    transpose_state_layout: bool | None = None,
    impl: Impl | str | None = None,
    **kwargs: Any,
) -> Result:
    """`chunk_delta_rule` in one launch, for decoding. beta None is 1."""
    return dispatch.recurrent(
        activated(GDN, use_qk_l2norm_in_kernel),
        Tensors(q, k, v, or_constant(None, 0, v), or_constant(beta, 1, v), None, None, initial_state, cu_seqlens),
        Common(scale, output_final_state, impl, state_v_first, transpose_state_layout, head_first, kwargs),
        Pool(state_indices, inplace_final_state),
    )
