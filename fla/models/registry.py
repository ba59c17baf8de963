"""Make a model type known to transformers' Auto classes: one of ours, or one around a user's layer."""

import copy
import dataclasses
import functools
import sys
import types
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fla.layers.delta import DeltaLayer
from fla.models import delta_net, gated_deltanet, gla, kda
from fla.models.causal_lm import DeltaForCausalLM
from fla.models.config import DeltaConfig, is_ours

AUTO_CLASSES = {
    "Model": AutoModel,
    "ForCausalLM": AutoModelForCausalLM,
    "ForSequenceClassification": AutoModelForSequenceClassification,
    "ForTokenClassification": AutoModelForTokenClassification,
}
OURS = {"KDA": kda, "GatedDeltaNet": gated_deltanet, "DeltaNet": delta_net, "GLA": gla}


def register_classes(module: Any, prefix: str) -> None:
    config = getattr(module, f"{prefix}Config")
    AutoConfig.register(config.model_type, config, exist_ok=True)
    for suffix, auto_class in AUTO_CLASSES.items():
        auto_class.register(config, getattr(module, prefix + suffix), exist_ok=True)
    # Registering leaves this table alone, and `Trainer` shifts smoothed labels only for the classes in it.
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type] = f"{prefix}ForCausalLM"


def as_default(value: Any) -> Any:
    """Each config gets its own copy of a list or a dict."""
    if isinstance(value, list | dict):
        return dataclasses.field(default_factory=functools.partial(copy.deepcopy, value))
    return value


def register_model(model_type: str, layer: type[DeltaLayer], **defaults: Any) -> type[DeltaForCausalLM]:
    """Make a model type of a subclass of one of our layers, and return its causal LM. See docs/variants.md.

    Its config has the keys of that layer's own model. `defaults` change theirs, or add keys that go to the layer.
    For a layer `X`, its module gains `XConfig`, `XModel`, `XForCausalLM` and the two classifiers.
    """
    parents = {getattr(home, f"{name}Config"): name for name, home in OURS.items()}
    found = [config for config in parents if isinstance(layer, type) and issubclass(layer, config.layer_class)]
    if not found or is_ours(layer):
        names = ", ".join(config.layer_class.__name__ for config in parents)
        raise ValueError(f"layer must be your own subclass of one of {names}, got {layer!r}")
    if not isinstance(model_type, str) or not model_type:
        raise ValueError(f"model_type must be a name, got {model_type!r}")
    if reserved := defaults.keys() & {"mode", "layer_idx"}:
        raise ValueError(f"{min(reserved)} cannot be a key: the model gives each layer its layer_idx, and attn_mode")
    taken = CONFIG_MAPPING[model_type] if model_type in CONFIG_MAPPING else None  # noqa: SIM401  Its `get` finds none.
    if taken and (is_ours(taken) or not issubclass(taken, DeltaConfig)):
        raise ValueError(f"the model type {model_type!r} is taken by {taken.__name__}: choose another name")
    parent, name, module = parents[found[0]], layer.__name__, sys.modules[layer.__module__]
    earlier: Any = getattr(module, f"{name}Config", None)
    if getattr(earlier, "layer_class", None) is layer and earlier.model_type != model_type:
        raise ValueError(f"{name} is the layer of {earlier.model_type!r} already: subclass it for {model_type!r}")

    def derive(suffix: str, annotations: dict[str, Any], **attributes: Any) -> Any:
        attributes |= {"__module__": layer.__module__, "__annotations__": annotations}
        base = getattr(OURS[parent], parent + suffix)
        made = types.new_class(name + suffix, (base,), exec_body=lambda namespace: namespace.update(attributes))
        setattr(module, name + suffix, made)  # Where pickle and `trust_remote_code` look for it
        return made

    inherited = {key: field.type for key, field in found[0].__dataclass_fields__.items()}
    own_keys = (*found[0].own_layer_keys, *(key for key in defaults if key not in inherited))
    keys = {key: inherited.get(key, Any if value is None else type(value)) for key, value in defaults.items()}
    fields = {key: as_default(value) for key, value in defaults.items()}
    config = derive("Config", keys, model_type=model_type, layer_class=layer, own_layer_keys=own_keys, **fields)
    made = {suffix: derive(suffix, {"config": config}, config_class=config) for suffix in AUTO_CLASSES}
    made["ForCausalLM"].decoder_class = made["Model"]
    register_classes(module, name)
    if layer.__module__ != "__main__":  # Saving then copies the layer's file into the folder.
        config.register_for_auto_class()
        made["ForCausalLM"].register_for_auto_class(AutoModelForCausalLM)
    return made["ForCausalLM"]
