"""Kimi Delta Attention, with each sequence scanned whole."""

from fla.ops.dispatch import unsplit
from fla.ops.kda.chunk import chunk_kda

__all__ = ["fused_chunk_kda"]

fused_chunk_kda = unsplit(chunk_kda, __name__)
