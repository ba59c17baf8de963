"""Helpers for chunked and packed input."""

from fla.ops.utils.cumsum import chunk_local_cumsum
from fla.ops.utils.index import (
    prepare_chunk_indices,
    prepare_cu_seqlens_from_mask,
    prepare_lens_from_mask,
    prepare_sequence_ids,
)

__all__ = [
    "chunk_local_cumsum",
    "prepare_chunk_indices",
    "prepare_cu_seqlens_from_mask",
    "prepare_lens_from_mask",
    "prepare_sequence_ids",
]
