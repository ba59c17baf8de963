"""Scaling to unit length."""

import torch
from torch import Tensor

from fla.utils import widened

__all__ = ["l2_norm", "l2norm"]


def l2norm(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    """`x / sqrt(sum(x²) + eps)` along the last axis, computed in float32."""
    wide = widened(x)
    return (wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + eps)).to(output_dtype or x.dtype)


l2_norm = l2norm
