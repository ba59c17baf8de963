"""The `delta_net` model type: a decoder of DeltaNet layers."""

from fla.layers.delta_net import DeltaNet, check_fixed_options
from fla.models.causal_lm import DeltaForCausalLM
from fla.models.classification import DeltaForSequenceClassification, DeltaForTokenClassification
from fla.models.decoder import DeltaModel
from fla.models.shared_heads import SharedHeadsConfig

__all__ = [
    "DeltaNetConfig",
    "DeltaNetForCausalLM",
    "DeltaNetForSequenceClassification",
    "DeltaNetForTokenClassification",
    "DeltaNetModel",
]


class DeltaNetConfig(SharedHeadsConfig):
    model_type = "delta_net"
    layer_class = DeltaNet
    own_layer_keys = ("expand_k", "use_gate")

    use_gate: bool = False
    use_beta: bool = True
    qk_activation: str = "silu"
    qk_norm: str = "l2"

    def check(self) -> None:
        super().check()
        check_fixed_options(self.use_beta, self.qk_activation, self.qk_norm)


class DeltaNetModel(DeltaModel):
    config: DeltaNetConfig


class DeltaNetForCausalLM(DeltaForCausalLM):
    config: DeltaNetConfig
    decoder_class = DeltaNetModel


class DeltaNetForSequenceClassification(DeltaForSequenceClassification):
    config: DeltaNetConfig


class DeltaNetForTokenClassification(DeltaForTokenClassification):
    config: DeltaNetConfig
