"""Running sums within chunks."""

from typing import Any

import torch
from torch import Tensor

from fla.ops import gates
from fla.ops.checks import check_leftovers
from fla.ops.inputs import Impl

__all__ = ["chunk_local_cumsum"]


def chunk_local_cumsum(
    g: Tensor,
    chunk_size: int,
    reverse: bool = False,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.float32,
    chunk_indices: Tensor | None = None,
    use_graph: bool = False,
    *,
    head_first: bool = False,
    impl: Impl | str | None = None,
    **kwargs: Any,
) -> Tensor:
    """Inclusive sums of g [B,T,H] or [B,T,H,D] along T, times `scale`, restarting at every chunk of every sequence.

    `reverse` sums from each chunk's end. The result is zero past the last offset; `output_dtype=None` keeps g's.
    """
    check_leftovers(head_first, kwargs, cu_seqlens)
    return gates.cumsum(g, None, chunk_size, reverse, scale, cu_seqlens, output_dtype, impl)
