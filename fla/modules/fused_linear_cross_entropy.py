"""flash-linear-attention's path to this loss."""

from fla.modules.fused_losses import FusedLinearCrossEntropyLoss

__all__ = ["FusedLinearCrossEntropyLoss"]
