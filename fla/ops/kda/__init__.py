"""Kimi Delta Attention: the delta rule with a decay for each key channel."""

from fla.ops.kda.chunk import chunk_kda
from fla.ops.kda.fused_chunk import fused_chunk_kda
from fla.ops.kda.fused_recurrent import fused_recurrent_kda
from fla.ops.kda.gate import fused_kda_gate, kda_gate_chunk_cumsum
from fla.ops.kda.naive import naive_chunk_kda, naive_recurrent_kda

__all__ = [
    "chunk_kda",
    "fused_chunk_kda",
    "fused_kda_gate",
    "fused_recurrent_kda",
    "kda_gate_chunk_cumsum",
    "naive_chunk_kda",
    "naive_recurrent_kda",
]
