"""Lets `trust_remote_code=True` find the model in the fla-delta package, which must be installed."""

from fla.models import KDAConfig, KDAForCausalLM, KDAModel
