"""Token-mixing layers, each a drop-in for a transformer's attention."""

from typing import TYPE_CHECKING

from fla import requirements

__all__ = ["DeltaNet", "GatedDeltaNet", "GatedDeltaNet2", "GatedLinearAttention", "KimiDeltaAttention"]

if TYPE_CHECKING or requirements.is_recent("transformers"):
    from fla.layers.delta_net import DeltaNet
    from fla.layers.gated_deltanet import GatedDeltaNet
    from fla.layers.gdn2 import GatedDeltaNet2
    from fla.layers.gla import GatedLinearAttention
    from fla.layers.kda import KimiDeltaAttention
else:  # Kimi-Linear's own modeling file, written for transformers 4.57, imports `fla.layers.utils`.
    __getattr__ = requirements.refuse_names(__name__, __all__, "transformers")
    requirements.refuse_submodules(__name__, "transformers", but="utils")
