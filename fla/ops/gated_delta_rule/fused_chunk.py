"""The gated delta rule, with each sequence scanned whole."""

from fla.ops.dispatch import unsplit
from fla.ops.gated_delta_rule.chunk import chunk_gated_delta_rule

__all__ = ["fused_chunk_gated_delta_rule"]

fused_chunk_gated_delta_rule = unsplit(chunk_gated_delta_rule, __name__)
