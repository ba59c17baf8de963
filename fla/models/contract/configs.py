"""A model's config, from the keys that a user wrote and those of a saved model; and the keys of a built model."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel

from fla.models.config import DeltaConfig
from fla.models.contract.loading import REGISTER, new_model, saved_config
from fla.models.missing import check_not_missing
from fla.modules.backend import IMPLS
from fla.utils import check_choice, check_keys, check_type, nearest

_TOKEN_KEYS = {"bos_token_id", "eos_token_id", "pad_token_id"}


class Vocabulary(NamedTuple):
    """What a model must know of its tokenizer."""

    size: int
    start: int  # The id before a document
    end: int  # The id that a document's last token predicts


def build_config(
    section: Mapping[str, Any], vocabulary: Vocabulary, init_from: str | None = None, is_stored: bool = False
) -> PreTrainedConfig:
    """Unlike the config classes, which keep any key they are given, this refuses those that they do not use.

    `is_stored` says that a run has already trained with these keys, which are then read as a saved config's are.
    """
    settings = copy.deepcopy(dict(section))
    if "built" in settings:
        raise ValueError(
            f"this run was given a built {settings['built']}; give it again, as Trainer(config, model=...)"
        )
    if taken := sorted(settings.keys() & _TOKEN_KEYS):
        raise ValueError(f"model.{taken[0]} follows from the tokenizer; leave it out")
    saved = None if init_from is None else saved_config(init_from)
    kind = _config_class(settings.pop("model_type", saved and saved.model_type))
    if saved is not None:
        if _config_class(saved.model_type) is not kind:
            raise ValueError(f"model.model_type is {section['model_type']}, but {init_from} has {saved.model_type}")
        if getattr(saved, "quantization_config", None):
            raise ValueError(f"{init_from} is quantized, and training needs the weights in floating point")
        saved = saved if type(saved) is kind else saved.get_text_config()

    is_own = issubclass(kind, DeltaConfig)
    build: Any = functools.partial(_own_config, is_stored=is_stored) if is_own else _foreign_config
    config = build(kind, settings, saved)
    if saved is None:
        # No pad token: its embedding would never train, and it is often the end token as well.
        text = config.get_text_config()
        with contextlib.suppress(StrictDataclassError):  # A few models cannot do without.
            text.pad_token_id = None
        text.bos_token_id, text.eos_token_id = vocabulary.start, vocabulary.end
        if "vocab_size" not in settings.get("text_config", settings):
            text.vocab_size = vocabulary.size
    elif settings and _shapes(config) != (shapes := _shapes(saved)):
        changed = [key for key, value in settings.items() if value != getattr(saved, key, ...)] or list(settings)
        key = next((key for key in changed if _reshapes(build, saved, {key: settings[key]}, shapes)), changed[0])
        has = repr(getattr(saved, key)) if hasattr(saved, key) else "another"
        raise ValueError(
            f"model.{key} is {settings[key]!r}, but {init_from} has {has}, and the shapes of its weights follow from "
            "that; leave it out"
        )
    if is_own:
        config.pad_token_id, config.bos_token_id, config.eos_token_id = None, vocabulary.start, vocabulary.end
    _fit_vocabulary(config, vocabulary)
    return config


def has_keys(model_type: object, keys: Iterable[str]) -> bool:
    """Whether the model type is known, and its config has all these keys."""
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        return False
    return set(keys) <= {"model_type", *_fields(CONFIG_MAPPING[model_type])}


def impl_of(config: PreTrainedConfig, section: Mapping[str, Any]) -> str | None:
    """Our configs have the key. For other models it is the section's alone, and goes to `fla.patch` and the loss."""
    return config.impl if isinstance(config, DeltaConfig) else section.get("impl")


def _config_class(model_type: object) -> Any:
    """That of the causal LM. Of a model that also sees images, that is often the text's part alone."""
    if not isinstance(model_type, str):
        raise ValueError(f"model.model_type must be a name such as kda, gated_deltanet or llama, not {model_type!r}")
    if model_type not in CONFIG_MAPPING:
        check_not_missing(model_type)
        hint = "gated_deltanet" if model_type == "gdn" else nearest(model_type, list(CONFIG_MAPPING.keys()))
        raise ValueError(
            f"model.model_type {model_type!r} is not known to transformers; the nearest one is {hint!r}. "
            f"For one of your own, {REGISTER}"
        )
    if (kind := CONFIG_MAPPING[model_type]) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"model.model_type {model_type!r} has no causal language model")
    text: Any = kind.sub_configs.get("text_config")
    takes_text = text and getattr(MODEL_FOR_CAUSAL_LM_MAPPING[kind], "config_class", None) is text
    return text if takes_text and text in MODEL_FOR_CAUSAL_LM_MAPPING else kind


def _own_config(kind: Any, settings: dict[str, Any], saved: Any, is_stored: bool) -> Any:
    types = _own_fields(kind)
    check_keys(settings, types, prefix="model.")
    for key, value in settings.items():
        check_type(f"model.{key}", value, types[key])
    if settings.get("hidden_ratio") is not None and settings.get("intermediate_size") is not None:
        raise ValueError("model.hidden_ratio has no effect beside model.intermediate_size; set one of them to null")
    base = {} if saved is None else {key: getattr(saved, key) for key in types}
    merged = _merged(base | {"fuse_linear_cross_entropy": True}, settings)
    return kind.from_dict(merged) if is_stored else kind(**merged)


def _foreign_config(kind: Any, section: dict[str, Any], saved: Any) -> Any:
    check_choice("model.impl", section.get("impl"), IMPLS)
    types = dict.fromkeys(inspect.signature(kind).parameters.keys() - {"kwargs"} - _fields(PreTrainedConfig).keys())
    types |= _own_fields(kind) | dict.fromkeys(["attn_implementation", "tie_word_embeddings"])
    settings = _spelt_as(types, kind, {key: value for key, value in section.items() if key != "impl"})
    settings |= {key: float(x) for key, x in settings.items() if type(x) is int and types.get(key) is float}
    base = {} if saved is None else _spelt_as(types, kind, saved.to_dict())
    if saved is not None:
        # Beside what they stand for, the class would drop the short forms.
        settings = _with_rope_parameters(settings, base.get("rope_parameters") or {})
        check_keys(settings.keys() - {"full_attention_interval"}, types, prefix="model.")
        if "layer_types" in types and ("full_attention_interval" in settings or _implies_layer_types(saved)):
            base["layer_types"] = None
    try:
        config = kind(**copy.deepcopy(_merged(base, settings)))
    except (StrictDataclassError, TypeError, KeyError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"model: {kind.__name__} refuses these keys: {' '.join(str(error).split())}") from error
    # A key that the class has taken in, as it does rope_theta, is no attribute of the result.
    rope = getattr(config, "rope_parameters", None) or {}
    kept = [key for key in settings if key in vars(config) and key not in rope and not _is_read(kind, key)]
    check_keys(kept, types, prefix="model.")
    for name in kind.sub_configs.keys() & settings.keys():
        part = getattr(config, name)
        check_keys(settings[name].keys() & vars(part).keys(), _fields(type(part)), prefix=f"model.{name}.")
    return config


def _spelt_as(known: Mapping[str, Any], kind: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """A class may have two names for a key, of which either can be the one that its constructor knows."""
    names = dict((a, b) if b in known else (b, a) for a, b in kind.attribute_map.items() if a in known or b in known)
    spelt: dict[str, Any] = {}
    for key, value in settings.items():
        if spelt.setdefault(name := names.get(key, key), value) != value:
            other = next(x for x in settings if x != key and names.get(x, x) == name)
            raise ValueError(f"model.{other} and model.{key} are two names of one key, and differ; leave one out")
    return spelt


def _is_read(kind: Any, key: str) -> bool:
    """Whether the class takes a published config's key from its further keywords, as `first_k_dense_replace`."""
    with contextlib.suppress(OSError, KeyError):
        source = inspect.getsource(vars(kind)["__post_init__"])
        return f'kwargs.get("{key}"' in source or f'kwargs.pop("{key}"' in source
    return False


def _with_rope_parameters(settings: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """`rope_theta`, `rope_scaling` and the like, as entries of `rope_parameters`."""
    kinds = [name for name, entry in saved.items() if isinstance(entry, dict)]
    if kinds and (short := sorted(settings.keys() & {"rope_theta", "rope_scaling"})):
        raise ValueError(
            f"model.{short[0]} is ambiguous, since each kind of layer has its own rotary positions; "
            f"set it as model.rope_parameters.KIND.rope_theta, say, where KIND is {' or '.join(kinds)}"
        )
    rest = dict(settings)
    entries: dict[str, Any] = {}
    for key in ("rope_scaling", "rope_parameters"):
        if saved and isinstance(rest.get(key), dict):
            entries |= {"rope_type" if name == "type" else name: value for name, value in rest.pop(key).items()}
    entries |= {key: rest.pop(key) for key in settings.keys() & saved.keys()}
    return rest | ({"rope_parameters": entries} if entries else {})


def _implies_layer_types(saved: Any) -> bool:
    """Whether they follow from its other keys, such as use_sliding_window, and so must change with those."""
    with contextlib.suppress(Exception):  # A class may refuse to do without them, in any way.
        return type(saved)(**saved.to_dict() | {"layer_types": None}).layer_types == saved.layer_types
    return False


def _merged(base: Any, changes: Any) -> Any:
    """A mapping changes only the entries that it names: in a mapping, or in each of a list of them."""
    if isinstance(changes, dict) and isinstance(base, list):
        return [_merged(entry, changes) for entry in base]
    if isinstance(changes, dict) and isinstance(base, dict):
        return base | {key: _merged(base.get(key), value) for key, value in changes.items()}
    return changes


def _shapes(config: PreTrainedConfig) -> dict[str, torch.Size]:
    with torch.device("meta"):
        model = new_model(copy.deepcopy(config))
    return {name: parameter.shape for name, parameter in model.named_parameters()}


def _reshapes(build: Any, saved: PreTrainedConfig, change: dict[str, Any], shapes: dict[str, torch.Size]) -> bool:
    try:
        return _shapes(build(type(saved), change, saved)) != shapes
    except Exception:  # Alone, it gives no model at all.
        return True


def _fit_vocabulary(config: Any, vocabulary: Vocabulary) -> None:
    text = config.get_text_config()
    if text.vocab_size < vocabulary.size:
        raise ValueError(f"model.vocab_size is {text.vocab_size}, and the tokenizer has {vocabulary.size} tokens")
    _mark_documents(text, vocabulary)


def _mark_documents(settings: Any, vocabulary: Vocabulary) -> None:
    """A model that already stops at the tokenizer's end token keeps its special tokens."""
    ends = getattr(settings, "eos_token_id", None)
    if vocabulary.end not in (ends if isinstance(ends, list) else [ends]):
        settings.bos_token_id, settings.eos_token_id = vocabulary.start, vocabulary.end


def fit_built_model(model: Any, vocabulary: Vocabulary) -> PreTrainedConfig:
    _fit_vocabulary(model.config, vocabulary)
    if model.can_generate():
        _mark_documents(model.generation_config, vocabulary)
    return model.config


def section_of(model: object) -> dict[str, Any]:
    """The `model` section that stands for a built model in its run's config, so that no other resumes the run."""
    if not isinstance(model, PreTrainedModel):
        raise ValueError(f"model must be a causal LM of transformers' PreTrainedModel, not a {type(model).__name__}")
    settings = json.loads(model.config.to_json_string(use_diff=False))
    passing = {*_fields(PreTrainedConfig), *_TOKEN_KEYS, "use_cache", "_name_or_path", "output_attentions"}
    impls = [vars(module)["fla_patch"].impl for module in model.modules() if "fla_patch" in vars(module)]
    section = {"model_type": model.config.model_type, "built": type(model).__name__}
    section |= {key: value for key, value in settings.items() if key not in passing}
    return section | ({"impl": getattr(impls[0], "value", impls[0])} if impls else {})


def _fields(kind: Any) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(kind)}


def _own_fields(kind: Any) -> dict[str, Any]:
    return {key: annotation for key, annotation in _fields(kind).items() if key not in _fields(PreTrainedConfig)}
