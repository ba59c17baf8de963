"""Token-mixing layers, each a drop-in for a transformer's attention."""

from fla.layers.gated_deltanet import GatedDeltaNet
from fla.layers.kda import KimiDeltaAttention

__all__ = ["GatedDeltaNet", "KimiDeltaAttention"]
