"""flash-linear-attention's path to this loss."""

from fla.modules.fused_losses import FusedCrossEntropyLoss

__all__ = ["FusedCrossEntropyLoss"]
