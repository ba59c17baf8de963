"""Simple gated linear attention, token by token."""

from typing import Any

from torch import Tensor

from fla.ops import dispatch
from fla.ops.checks import Common
from fla.ops.dispatch import Pool, Result
from fla.ops.inputs import Impl, Tensors
from fla.ops.rules import GLA
from fla.ops.simple_gla.decay import log_decay

__all__ = ["fused_recurrent_simple_gla"]


def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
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
    """`chunk_simple_gla` in one launch, for decoding. With `reverse`, each sequence runs last token first.

    With `state_indices` [N], `initial_state` is a pool and sequence n uses slot `state_indices[n]`; a negative one is
    padding. `inplace_final_state` writes the final state over the initial one and returns that tensor.
    """
    return dispatch.recurrent(
        GLA,
        Tensors(q, k, v, log_decay(q, g, g_gamma), None, None, None, initial_state, cu_seqlens),
        Common(scale, output_final_state, impl, state_v_first, transpose_state_layout, head_first, kwargs),
        Pool(state_indices, inplace_final_state),
        reverse,
    )
