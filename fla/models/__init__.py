"""The Hugging Face model types. Importing them registers them with the Auto classes."""

from typing import Any

from fla.requirements import require

require(__name__, "transformers")

from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fla.models.gated_deltanet import (
    GatedDeltaNetConfig,
    GatedDeltaNetForCausalLM,
    GatedDeltaNetForSequenceClassification,
    GatedDeltaNetForTokenClassification,
    GatedDeltaNetModel,
)
from fla.models.kda import KDAConfig, KDAForCausalLM, KDAForSequenceClassification, KDAForTokenClassification, KDAModel

__all__ = [
    "GatedDeltaNetConfig",
    "GatedDeltaNetForCausalLM",
    "GatedDeltaNetForSequenceClassification",
    "GatedDeltaNetForTokenClassification",
    "GatedDeltaNetModel",
    "KDAConfig",
    "KDAForCausalLM",
    "KDAForSequenceClassification",
    "KDAForTokenClassification",
    "KDAModel",
]

for _auto, _models in (
    (AutoModel, (KDAModel, GatedDeltaNetModel)),
    (AutoModelForCausalLM, (KDAForCausalLM, GatedDeltaNetForCausalLM)),
    (AutoModelForSequenceClassification, (KDAForSequenceClassification, GatedDeltaNetForSequenceClassification)),
    (AutoModelForTokenClassification, (KDAForTokenClassification, GatedDeltaNetForTokenClassification)),
):
    for _model in _models:
        _config: Any = _model.config_class
        AutoConfig.register(_config.model_type, _config, exist_ok=True)
        _auto.register(_config, _model, exist_ok=True)
        if _auto is AutoModelForCausalLM:
            # Registering leaves this table alone, and `Trainer` shifts smoothed labels only for the classes in it.
            MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[_config.model_type] = _model.__name__
