"""Gated DeltaProduct: the gated delta rule on several rows a token."""

from fla.ops.gated_delta_product.chunk import chunk_gated_delta_product
from fla.ops.gated_delta_product.fused_recurrent import fused_recurrent_gated_delta_product

__all__ = ["chunk_gated_delta_product", "fused_recurrent_gated_delta_product"]
