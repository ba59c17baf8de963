"""Gated linear attention, token by token."""

from typing import Any

from torch import Tensor

from fla.ops import dispatch
from fla.ops.checks import Common, check_tensor, or_constant
from fla.ops.dispatch import Pool, Result
from fla.ops.inputs import Impl, Tensors
from fla.ops.rules import CHANNEL_GLA, GLA

__all__ = ["fused_recurrent_gla"]


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    *,
    state_indices: Tensor | None = None,
    inplace_final_state: bool = False,
    head_first: bool = False,
    transpose_state_layout: bool | None = None,
    impl: Impl | str | None = None,
    **kwargs: Any,
) -> Result:
    """`chunk_gla` in one launch, for decoding, with gk for its g. With `reverse`, each sequence runs backwards."""
    if gv is not None:
        raise ValueError("gv must be None: a decay for each value channel is not supported")
    if out is not None:
        raise ValueError("out must be None: the output is always a new tensor")
    g = or_constant(None, 0, v) if gk is None else check_tensor("gk", gk, check_tensor("k", k).shape, k.device)
    return dispatch.recurrent(
        GLA if gk is None else CHANNEL_GLA,
        Tensors(q, k, v, g, None, None, None, initial_state, cu_seqlens),
        Common(scale, output_final_state, impl, state_v_first, transpose_state_layout, head_first, kwargs),
        Pool(state_indices, inplace_final_state),
        reverse,
    )
