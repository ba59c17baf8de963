"""Kimi Delta Attention and Gated DeltaNet for PyTorch and Hugging Face."""

from fla.layers import GatedDeltaNet, KimiDeltaAttention
from fla.models import (
    GatedDeltaNetConfig,
    GatedDeltaNetForCausalLM,
    GatedDeltaNetModel,
    KDAConfig,
    KDAForCausalLM,
    KDAModel,
)

__version__ = "0.8.0"

__all__ = [
    "GatedDeltaNet",
    "GatedDeltaNetConfig",
    "GatedDeltaNetForCausalLM",
    "GatedDeltaNetModel",
    "KDAConfig",
    "KDAForCausalLM",
    "KDAModel",
    "KimiDeltaAttention",
]
