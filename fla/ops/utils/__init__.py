"""Helpers for chunked and packed input."""

from fla.ops.utils.cumsum import chunk_local_cumsum

__all__ = ["chunk_local_cumsum"]
