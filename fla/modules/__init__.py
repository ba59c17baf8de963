"""The parts that surround the recurrence: convolution, norms and MLP."""

from fla.modules.convolution import ShortConvolution
from fla.modules.mlp import GatedMLP
from fla.modules.norms import FusedRMSNormGated, RMSNorm

__all__ = ["FusedRMSNormGated", "GatedMLP", "RMSNorm", "ShortConvolution"]
