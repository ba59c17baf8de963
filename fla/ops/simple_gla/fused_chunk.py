"""Simple gated linear attention, with each sequence scanned whole."""

from typing import Any

from torch import Tensor

from fla.ops.cp import FLACPContext
from fla.ops.dispatch import ChunkResult
from fla.ops.inputs import Impl
from fla.ops.simple_gla.chunk import chunk_simple_gla

__all__ = ["fused_chunk_simple_gla"]


def fused_chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    cp_context: FLACPContext | None = None,
    state_v_first: bool = False,
    chunk_size: int | None = None,
    split_size: int | None = None,
    fastmath: bool = False,
    head_first: bool = False,
    transpose_state_layout: bool | None = None,
    impl: Impl | str | None = None,
    **kwargs: Any,
) -> ChunkResult:
    """`chunk_simple_gla`, except that `split_size=None` never splits a sequence. Its forward is then one kernel."""
    return chunk_simple_gla(
        q,
        k,
        v,
        g,
        g_gamma,
        scale,
        initial_state,
        output_final_state,
        state_v_first,
        cu_seqlens,
        cp_context=cp_context,
        chunk_size=chunk_size,
        split_size=0 if split_size is None else split_size,
        fastmath=fastmath,
        head_first=head_first,
        transpose_state_layout=transpose_state_layout,
        impl=impl,
        **kwargs,
    )
