"""The Hugging Face model types. Importing them registers them with the Auto classes."""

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

for _config, _model, _causal_lm, _for_sequences, _for_tokens in (
    (KDAConfig, KDAModel, KDAForCausalLM, KDAForSequenceClassification, KDAForTokenClassification),
    (
        GatedDeltaNetConfig,
        GatedDeltaNetModel,
        GatedDeltaNetForCausalLM,
        GatedDeltaNetForSequenceClassification,
        GatedDeltaNetForTokenClassification,
    ),
):
    AutoConfig.register(_config.model_type, _config, exist_ok=True)
    AutoModel.register(_config, _model, exist_ok=True)
    AutoModelForCausalLM.register(_config, _causal_lm, exist_ok=True)
    AutoModelForSequenceClassification.register(_config, _for_sequences, exist_ok=True)
    AutoModelForTokenClassification.register(_config, _for_tokens, exist_ok=True)
    # Registering leaves this table alone, and `Trainer` shifts smoothed labels only for the classes in it.
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[_config.model_type] = _causal_lm.__name__
