"""The `kda` model type: a decoder of Kimi Delta Attention layers."""

from fla.layers.kda import KimiDeltaAttention, check_gate_bound
from fla.models.causal_lm import DeltaForCausalLM
from fla.models.classification import DeltaForSequenceClassification, DeltaForTokenClassification
from fla.models.config import DeltaConfig
from fla.models.decoder import DeltaModel

__all__ = ["KDAConfig", "KDAForCausalLM", "KDAForSequenceClassification", "KDAForTokenClassification", "KDAModel"]


class KDAConfig(DeltaConfig):
    model_type = "kda"
    layer_class = KimiDeltaAttention
    own_layer_keys = ("safe_gate", "lower_bound")

    safe_gate: bool = False
    lower_bound: float | None = None

    def check(self) -> None:
        super().check()
        check_gate_bound(self.safe_gate, self.lower_bound)


class KDAModel(DeltaModel):
    config: KDAConfig


class KDAForCausalLM(DeltaForCausalLM):
    config: KDAConfig
    decoder_class = KDAModel


class KDAForSequenceClassification(DeltaForSequenceClassification):
    config: KDAConfig


class KDAForTokenClassification(DeltaForTokenClassification):
    config: KDAConfig
