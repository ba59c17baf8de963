"""The Hugging Face model types. Importing them registers them with the Auto classes."""

from fla.requirements import require

require(__name__, "transformers")

from fla.models.delta_net import (
    DeltaNetConfig,
    DeltaNetForCausalLM,
    DeltaNetForSequenceClassification,
    DeltaNetForTokenClassification,
    DeltaNetModel,
)
from fla.models.exporting import export
from fla.models.gated_deltanet import (
    GatedDeltaNetConfig,
    GatedDeltaNetForCausalLM,
    GatedDeltaNetForSequenceClassification,
    GatedDeltaNetForTokenClassification,
    GatedDeltaNetModel,
)
from fla.models.gla import GLAConfig, GLAForCausalLM, GLAForSequenceClassification, GLAForTokenClassification, GLAModel
from fla.models.kda import KDAConfig, KDAForCausalLM, KDAForSequenceClassification, KDAForTokenClassification, KDAModel
from fla.models.missing import explain_missing_types
from fla.models.registry import OURS, register_classes, register_model

__all__ = [
    "DeltaNetConfig",
    "DeltaNetForCausalLM",
    "DeltaNetForSequenceClassification",
    "DeltaNetForTokenClassification",
    "DeltaNetModel",
    "GLAConfig",
    "GLAForCausalLM",
    "GLAForSequenceClassification",
    "GLAForTokenClassification",
    "GLAModel",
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
    "export",
    "register_model",
]

for _prefix, _module in OURS.items():
    register_classes(_module, _prefix)
explain_missing_types()
