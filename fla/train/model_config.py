"""Turns a config's `model` section into the model's own config."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from fla.models import GatedDeltaNetConfig, KDAConfig
from fla.train.config import check_keys, check_type

_CLASSES: dict[str, type[PreTrainedConfig]] = {cls.model_type: cls for cls in (KDAConfig, GatedDeltaNetConfig)}


def build_model_config(section: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase) -> PreTrainedConfig:
    """Unlike the config classes, which keep any key they are given, this refuses those that they do not use."""
    settings = dict(section)
    model_type = settings.pop("model_type", None)
    if not isinstance(model_type, str) or model_type not in _CLASSES:
        raise ValueError(f"model.model_type must be {' or '.join(_CLASSES)}, not {model_type!r}")
    config_class = _CLASSES[model_type]
    inherited = _field_types(PreTrainedConfig)
    types = {key: annotation for key, annotation in _field_types(config_class).items() if key not in inherited}
    check_keys(settings, types, prefix="model.")
    for key, value in settings.items():
        check_type(f"model.{key}", value, types[key])

    token_ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    if taken := sorted(settings.keys() & token_ids.keys()):
        raise ValueError(f"model.{taken[0]} follows from the tokenizer; leave it out")
    settings.setdefault("vocab_size", len(tokenizer))
    config = config_class(**settings | token_ids)
    if config.vocab_size < len(tokenizer):
        raise ValueError(f"model.vocab_size is {config.vocab_size}, and the tokenizer has {len(tokenizer)} tokens")
    return config


def _field_types(config_class: Any) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(config_class)}
