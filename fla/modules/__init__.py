"""The parts that surround the recurrence: convolution, norms, MLP and losses."""

from fla.modules.convolution import ShortConvolution
from fla.modules.fused_losses import FusedCrossEntropyLoss, FusedLinearCrossEntropyLoss
from fla.modules.mlp import GatedMLP
from fla.modules.norms import FusedRMSNormGated, RMSNorm

__all__ = [
    "FusedCrossEntropyLoss",
    "FusedLinearCrossEntropyLoss",
    "FusedRMSNormGated",
    "GatedMLP",
    "RMSNorm",
    "ShortConvolution",
]
