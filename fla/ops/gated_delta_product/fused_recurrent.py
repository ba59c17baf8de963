"""Gated DeltaProduct, token by token."""

from typing import Any

from torch import Tensor

from fla.ops import dispatch
from fla.ops.checks import Common, activated
from fla.ops.dispatch import Pool, Result
from fla.ops.gated_delta_product.rows import as_rows, last_rows
from fla.ops.inputs import Impl
from fla.ops.rules import GDN

__all__ = ["fused_recurrent_gated_delta_product"]


def fused_recurrent_gated_delta_product(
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
    cp_context: None = None,
    *,
    state_v_first: bool = False,
    state_indices: Tensor | None = None,
    inplace_final_state: bool = False,
    head_first: bool = False,
    transpose_state_layout: bool | None = None,
    impl: Impl | str | None = None,
    **kwargs: Any,
) -> Result:
    """`chunk_gated_delta_product` for decoding, which refuses a `cp_context`."""
    kwargs["cp_context"] = cp_context
    o, final_state = dispatch.recurrent(
        activated(GDN, use_qk_l2norm_in_kernel),
        as_rows(num_householder, q, k, v, g, beta, initial_state, cu_seqlens, cu_seqlens_cpu),
        Common(scale, output_final_state, impl, state_v_first, transpose_state_layout, head_first, kwargs),
        Pool(state_indices, inplace_final_state),
    )
    return last_rows(o, num_householder), final_state
