"""Kimi Delta Attention and Gated DeltaNet for PyTorch and Hugging Face."""

from typing import TYPE_CHECKING

from fla import installation, requirements

__version__ = "0.9.0"

__all__ = [
    "GatedDeltaNet",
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
    "KimiDeltaAttention",
    "free_graphs",
    "patch",
    "patch_on_load",
    "register_model",
]

with installation.explained():
    if TYPE_CHECKING or requirements.is_recent("transformers"):
        from fla.layers import GatedDeltaNet, KimiDeltaAttention
        from fla.models import (
            GatedDeltaNetConfig,
            GatedDeltaNetForCausalLM,
            GatedDeltaNetForSequenceClassification,
            GatedDeltaNetForTokenClassification,
            GatedDeltaNetModel,
            KDAConfig,
            KDAForCausalLM,
            KDAForSequenceClassification,
            KDAForTokenClassification,
            KDAModel,
            register_model,
        )
        from fla.models.decoding import free_graphs
        from fla.models.patching import patch
        from fla.models.patching.on_load import patch_on_load
    else:
        from fla import layers, modules, ops  # noqa: F401

        __getattr__ = requirements.refuse_names(__name__, [*__all__, "models"], "transformers")
