"""KDA, the gated delta rule and simple GLA, as Triton kernels and in plain torch. See docs/ops.md."""

from fla.ops.gated_delta_rule import (
    chunk_gated_delta_rule,
    chunk_gdn,
    fused_chunk_gated_delta_rule,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gdn,
)
from fla.ops.inputs import Impl
from fla.ops.kda import chunk_kda, fused_chunk_kda, fused_recurrent_kda
from fla.ops.simple_gla import chunk_simple_gla, fused_chunk_simple_gla, fused_recurrent_simple_gla
from fla.ops.which import KernelChoice, which_kernels

__all__ = [
    "Impl",
    "KernelChoice",
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_kda",
    "chunk_simple_gla",
    "fused_chunk_gated_delta_rule",
    "fused_chunk_kda",
    "fused_chunk_simple_gla",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_kda",
    "fused_recurrent_simple_gla",
    "which_kernels",
]
