"""The `gated_deltanet` model type: a decoder of Gated DeltaNet layers."""

from fla.layers.gated_deltanet import GatedDeltaNet
from fla.models.causal_lm import DeltaForCausalLM
from fla.models.classification import DeltaForSequenceClassification, DeltaForTokenClassification
from fla.models.config import DeltaConfig
from fla.models.decoder import DeltaModel
from fla.modules.norms import GATE_ACTIVATIONS
from fla.utils import check_choice

__all__ = [
    "GatedDeltaNetConfig",
    "GatedDeltaNetForCausalLM",
    "GatedDeltaNetForSequenceClassification",
    "GatedDeltaNetForTokenClassification",
    "GatedDeltaNetModel",
]


class GatedDeltaNetConfig(DeltaConfig):
    model_type = "gated_deltanet"
    layer_class = GatedDeltaNet
    own_layer_keys = ("use_gate", "output_gate_activation")

    num_hidden_layers: int = 21
    num_heads: int = 6
    head_dim: int = 256
    expand_v: float = 2.0
    use_gate: bool = True
    output_gate_activation: str = "swish"

    def check(self) -> None:
        super().check()
        check_choice("output_gate_activation", self.output_gate_activation, GATE_ACTIVATIONS)


class GatedDeltaNetModel(DeltaModel):
    config: GatedDeltaNetConfig


class GatedDeltaNetForCausalLM(DeltaForCausalLM):
    config: GatedDeltaNetConfig
    decoder_class = GatedDeltaNetModel


class GatedDeltaNetForSequenceClassification(DeltaForSequenceClassification):
    config: GatedDeltaNetConfig


class GatedDeltaNetForTokenClassification(DeltaForTokenClassification):
    config: GatedDeltaNetConfig
