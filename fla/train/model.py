"""A run's model config and tokenizer: from its `model` section, from a saved model, or from a built one."""

import contextlib
import copy
import dataclasses
import inspect
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from fla.data.tokenizer import document_marks, load_tokenizer, vocabulary_size
from fla.models.config import DeltaConfig
from fla.modules.backend import IMPLS
from fla.train.config import check_keys, check_type, nearest
from fla.utils import check_choice

_TOKEN_KEYS = {"bos_token_id", "eos_token_id", "pad_token_id"}
_REGISTER = "name the file that registers it with --imports"


@contextlib.contextmanager
def explain_missing_model(name: str, folder: Path | None) -> Iterator[None]:
    """Around the loading of a config, from `folder` or, with none, from the hub."""
    if folder and not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{name} has no config.json; a run keeps its model in the subfolder final")
    try:
        yield
    except OSError as error:
        if folder:
            raise
        raise FileNotFoundError(f"{name} is not a folder, and did not load as a hub name: {error}") from error


def saved_config(name: str) -> Any:
    """The config of a model folder, or of a hub model."""
    path = Path(name).expanduser()
    folder = path if path.exists() else None
    with explain_missing_model(name, folder):
        try:
            return AutoConfig.from_pretrained(folder or name, trust_remote_code=False)
        except ValueError as error:
            model_type = PreTrainedConfig.get_config_dict(folder or name)[0].get("model_type")
            if model_type is None or model_type in CONFIG_MAPPING:
                raise
            raise ValueError(
                f"{name} has the model type {model_type!r}, which is not known to transformers; upgrade that, or "
                f"{_REGISTER}"
            ) from error


def choose_tokenizer(name: str | None, model: str | None) -> PreTrainedTokenizerBase:
    """The saved model's own, which `name` must agree with; or else the one named; or else bytes."""
    if model is None:
        return load_tokenizer(name)
    saved_config(model)
    try:
        own = load_tokenizer(model)
    except ValueError as error:
        if name is None:
            raise ValueError(f"{model} has no tokenizer; name the one it used with --tokenizer") from error
        return load_tokenizer(name)
    if name is not None and load_tokenizer(name).get_vocab() != own.get_vocab():
        raise ValueError(f"tokenizer {name} is not the one that {model} was trained with")
    return own


def build_model_config(
    section: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase, init_from: str | None = None
) -> PreTrainedConfig:
    """Unlike the config classes, which keep any key they are given, this refuses those that they do not use."""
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

    build = _own_config if issubclass(kind, DeltaConfig) else _foreign_config
    config = build(kind, settings, saved)
    if saved is None:
        # No pad token: its embedding would never train, and it is often the end token as well.
        text = config.get_text_config()
        with contextlib.suppress(StrictDataclassError):  # A few models cannot do without.
            text.pad_token_id = None
        text.bos_token_id, text.eos_token_id = document_marks(tokenizer)
        if "vocab_size" not in settings.get("text_config", settings):
            text.vocab_size = vocabulary_size(tokenizer)
    elif settings and _shapes(config) != (shapes := _shapes(saved)):
        changed = [key for key, value in settings.items() if value != getattr(saved, key, ...)] or list(settings)
        key = next((key for key in changed if _reshapes(build, saved, {key: settings[key]}, shapes)), changed[0])
        has = repr(getattr(saved, key)) if hasattr(saved, key) else "another"
        raise ValueError(
            f"model.{key} is {settings[key]!r}, but {init_from} has {has}, and the shapes of its weights follow from "
            "that; leave it out"
        )
    if isinstance(config, DeltaConfig):
        config.pad_token_id, (config.bos_token_id, config.eos_token_id) = None, document_marks(tokenizer)
    _fit_tokenizer(config, tokenizer)
    return config


def _config_class(model_type: object) -> Any:
    """That of the causal LM. Of a model that also sees images, that is often the text's part alone."""
    if not isinstance(model_type, str):
        raise ValueError(f"model.model_type must be a name such as kda, gated_deltanet or llama, not {model_type!r}")
    if model_type not in CONFIG_MAPPING:
        hint = "gated_deltanet" if model_type == "gdn" else nearest(model_type, list(CONFIG_MAPPING.keys()))
        raise ValueError(
            f"model.model_type {model_type!r} is not known to transformers; the nearest one is {hint!r}. "
            f"For one of your own, {_REGISTER}"
        )
    if (kind := CONFIG_MAPPING[model_type]) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"model.model_type {model_type!r} has no causal language model")
    text: Any = kind.sub_configs.get("text_config")
    takes_text = text and getattr(MODEL_FOR_CAUSAL_LM_MAPPING[kind], "config_class", None) is text
    return text if takes_text and text in MODEL_FOR_CAUSAL_LM_MAPPING else kind


def _own_config(kind: Any, settings: dict[str, Any], saved: Any) -> Any:
    types = _own_fields(kind)
    check_keys(settings, types, prefix="model.")
    for key, value in settings.items():
        check_type(f"model.{key}", value, types[key])
    if settings.get("hidden_ratio") is not None and settings.get("intermediate_size") is not None:
        raise ValueError("model.hidden_ratio has no effect beside model.intermediate_size; set one of them to null")
    base = {} if saved is None else {key: getattr(saved, key) for key in types}
    return kind(**_merged(base | {"fuse_linear_cross_entropy": True}, settings))


def _foreign_config(kind: Any, section: dict[str, Any], saved: Any) -> Any:
    check_choice("model.impl", section.get("impl"), IMPLS)  # The trainer's own key, for `fla.patch` and the loss
    types = dict.fromkeys(inspect.signature(kind).parameters.keys() - {"kwargs"} - _fields(PreTrainedConfig).keys())
    types |= _own_fields(kind) | dict.fromkeys(["attn_implementation", "tie_word_embeddings"])
    settings = {kind.attribute_map.get(key, key): value for key, value in section.items() if key != "impl"}
    settings |= {key: float(x) for key, x in settings.items() if type(x) is int and types.get(key) is float}
    base = {} if saved is None else saved.to_dict()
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
    check_keys([key for key in settings if key in vars(config) and key not in rope], types, prefix="model.")
    for name in kind.sub_configs.keys() & settings.keys():
        part = getattr(config, name)
        check_keys(settings[name].keys() & vars(part).keys(), _fields(type(part)), prefix=f"model.{name}.")
    return config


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


def new_model(config: PreTrainedConfig) -> Any:
    try:
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    except (TypeError, LookupError, AttributeError, ArithmeticError, AssertionError, ImportError) as error:
        raise ValueError(f"model: these keys give no {config.model_type}: {type(error).__name__}: {error}") from error


def _shapes(config: PreTrainedConfig) -> dict[str, torch.Size]:
    with torch.device("meta"):
        model = new_model(copy.deepcopy(config))
    return {name: parameter.shape for name, parameter in model.named_parameters()}


def _reshapes(build: Any, saved: PreTrainedConfig, change: dict[str, Any], shapes: dict[str, torch.Size]) -> bool:
    try:
        return _shapes(build(type(saved), change, saved)) != shapes
    except Exception:  # Alone, it gives no model at all.
        return True


def _fit_tokenizer(config: Any, tokenizer: PreTrainedTokenizerBase) -> None:
    """A model that already stops at the tokenizer's end token keeps its special tokens."""
    text, size = config.get_text_config(), vocabulary_size(tokenizer)
    if text.vocab_size < size:
        raise ValueError(f"model.vocab_size is {text.vocab_size}, and the tokenizer has {size} tokens")
    _mark_documents(text, tokenizer)


def _mark_documents(settings: Any, tokenizer: PreTrainedTokenizerBase) -> None:
    (start, end), ends = document_marks(tokenizer), getattr(settings, "eos_token_id", None)
    if end not in (ends if isinstance(ends, list) else [ends]):
        settings.bos_token_id, settings.eos_token_id = start, end


def fit_built_model(model: Any, tokenizer: PreTrainedTokenizerBase) -> PreTrainedConfig:
    _fit_tokenizer(model.config, tokenizer)
    if model.can_generate():
        _mark_documents(model.generation_config, tokenizer)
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


def check_positions(config: Any, seq_len: int) -> None:
    if (limit := position_limit(config)) is not None and limit < seq_len:
        raise ValueError(f"seq_len is {seq_len}, and the model has {limit} positions (model.max_position_embeddings)")


def position_limit(config: Any) -> int | None:
    """Rotary positions and recurrent layers have none."""
    text = config.get_text_config()
    is_free = isinstance(text, DeltaConfig) or getattr(text, "rope_parameters", None)
    limit = getattr(text, "max_position_embeddings", None)
    return None if is_free or limit is None or limit < 1 else limit


def _fields(kind: Any) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(kind)}


def _own_fields(kind: Any) -> dict[str, Any]:
    return {key: annotation for key, annotation in _fields(kind).items() if key not in _fields(PreTrainedConfig)}
