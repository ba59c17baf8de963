"""The `gla` model type: a decoder of gated linear attention layers."""

from typing import Any

from fla.layers.gla import GatedLinearAttention, check_options
from fla.models.causal_lm import DeltaForCausalLM
from fla.models.classification import DeltaForSequenceClassification, DeltaForTokenClassification
from fla.models.decoder import DeltaModel
from fla.models.shared_heads import SharedHeadsConfig
from fla.utils import check_choice

__all__ = ["GLAConfig", "GLAForCausalLM", "GLAForSequenceClassification", "GLAForTokenClassification", "GLAModel"]


class GLAConfig(SharedHeadsConfig):
    model_type = "gla"
    layer_class = GatedLinearAttention
    own_layer_keys = ("expand_k", "clamp_min")

    num_heads: int = 4
    expand_k: float = 0.5
    use_short_conv: bool = False
    clamp_min: float | None = None
    num_kv_heads: int | None = None
    feature_map: str | None = None
    use_output_gate: bool = True
    elementwise_affine: bool = True

    def check(self) -> None:
        super().check()
        check_options(self)
        check_choice("allow_neg_eigval", self.allow_neg_eigval, [False])

    def layer_options(self) -> dict[str, Any]:
        return {key: x for key, x in super().layer_options().items() if key != "allow_neg_eigval"}


class GLAModel(DeltaModel):
    config: GLAConfig


class GLAForCausalLM(DeltaForCausalLM):
    config: GLAConfig
    decoder_class = GLAModel


class GLAForSequenceClassification(DeltaForSequenceClassification):
    config: GLAConfig


class GLAForTokenClassification(DeltaForTokenClassification):
    config: GLAConfig
