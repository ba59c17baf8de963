"""Gated DeltaNet-2: KDA with an erase gate for each key channel and a write gate for each value."""

from fla.ops.gdn2.chunk import chunk_gdn2
from fla.ops.gdn2.fused_recurrent import fused_recurrent_gdn2

__all__ = ["chunk_gdn2", "fused_recurrent_gdn2"]
