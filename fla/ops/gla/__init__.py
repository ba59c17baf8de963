"""Gated linear attention: a decay for each key channel, and no delta rule."""

from fla.ops.gla.chunk import chunk_gla
from fla.ops.gla.fused_recurrent import fused_recurrent_gla

__all__ = ["chunk_gla", "fused_recurrent_gla"]
