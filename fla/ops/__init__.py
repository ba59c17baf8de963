"""KDA, the gated delta rule and their relatives, as Triton kernels and in plain torch. See docs/ops.md."""

from fla.ops.delta_rule import chunk_delta_rule, fused_recurrent_delta_rule
from fla.ops.gated_delta_product import chunk_gated_delta_product, fused_recurrent_gated_delta_product
from fla.ops.gated_delta_rule import (
    chunk_gated_delta_rule,
    chunk_gdn,
    fused_chunk_gated_delta_rule,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gdn,
)
from fla.ops.gdn2 import chunk_gdn2, fused_recurrent_gdn2
from fla.ops.gla import chunk_gla, fused_recurrent_gla
from fla.ops.inputs import Impl
from fla.ops.kda import chunk_kda, fused_chunk_kda, fused_recurrent_kda
from fla.ops.simple_gla import chunk_simple_gla, fused_chunk_simple_gla, fused_recurrent_simple_gla
from fla.ops.which import KernelChoice, which_kernels

__all__ = [
    "Impl",
    "KernelChoice",
    "chunk_delta_rule",
    "chunk_gated_delta_product",
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_gdn2",
    "chunk_gla",
    "chunk_kda",
    "chunk_simple_gla",
    "fused_chunk_gated_delta_rule",
    "fused_chunk_kda",
    "fused_chunk_simple_gla",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_product",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_gdn2",
    "fused_recurrent_gla",
    "fused_recurrent_kda",
    "fused_recurrent_simple_gla",
    "which_kernels",
]
