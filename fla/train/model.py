"""The model that a run starts from: new, from its config's `model` section, or loaded from a folder."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import patch_environment
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedTokenizerBase

from fla.layers.attention import Attention
from fla.models import GatedDeltaNetConfig, KDAConfig
from fla.train.config import TrainConfig, check_keys, check_type
from fla.train.tokenizer import document_marks, load_tokenizer

_CLASSES: dict[str, type[PreTrainedConfig]] = {cls.model_type: cls for cls in (KDAConfig, GatedDeltaNetConfig)}
_TOKEN_KEYS = {"bos_token_id", "eos_token_id", "pad_token_id"}
# These leave alone what given weights compute.
_FREE_KEYS = {
    *("impl", "attn_mode", "max_position_embeddings", "use_cache", "use_l2warp", "initializer_range"),
    *("fuse_norm", "fuse_swiglu", "fuse_cross_entropy", "fuse_linear_cross_entropy"),
}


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
        return AutoConfig.from_pretrained(folder or name, trust_remote_code=False)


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
    saved = None if init_from is None else saved_config(init_from)
    settings = dict(section)
    model_type = settings.pop("model_type", saved and saved.model_type)
    if not isinstance(model_type, str) or model_type not in _CLASSES:
        raise ValueError(f"model.model_type must be {' or '.join(_CLASSES)}, not {model_type!r}")
    inherited = _field_types(PreTrainedConfig)
    types = {key: annotation for key, annotation in _field_types(_CLASSES[model_type]).items() if key not in inherited}
    check_keys(settings, types, prefix="model.")
    for key, value in settings.items():
        check_type(f"model.{key}", value, types[key])
    if taken := sorted(settings.keys() & _TOKEN_KEYS):
        raise ValueError(f"model.{taken[0]} follows from the tokenizer; leave it out")
    if settings.get("hidden_ratio") is not None and settings.get("intermediate_size") is not None:
        raise ValueError("model.hidden_ratio has no effect beside model.intermediate_size; set one of them to null")

    settings.setdefault("fuse_linear_cross_entropy", True)
    if saved is not None:
        for key, value in section.items():
            if key not in _FREE_KEYS and value != (own := getattr(saved, key, None)):
                raise ValueError(f"model.{key} is {value!r}, but {init_from} has {own!r}; leave it out")
        if saved.model_type != model_type:
            raise ValueError(f"model.model_type is {model_type}, but {init_from} has {saved.model_type}")
        settings = {key: getattr(saved, key) for key in types} | settings
    # No pad token: its embedding would never train, and it is often the end token as well.
    start, end = document_marks(tokenizer)
    size = max(tokenizer.get_vocab().values()) + 1
    settings = {"vocab_size": size} | settings | {"bos_token_id": start, "eos_token_id": end, "pad_token_id": None}
    if settings["vocab_size"] < size:
        raise ValueError(f"model.vocab_size is {settings['vocab_size']}, and the tokenizer has {size} tokens")
    return _CLASSES[model_type](**settings)


def build_model(model_config: PreTrainedConfig, config: TrainConfig, device: torch.device) -> Any:
    """Whole and in float32. The weights depend on the seed and the kind of device, not on the processes."""
    torch.manual_seed(config.seed)
    model: Any
    if config.init_from is None:
        with device:
            model = AutoModelForCausalLM.from_config(model_config, dtype=torch.float32)
    else:
        name = str(Path(config.init_from).expanduser())
        # accelerate's launcher turns this on, and transformers then loads on only the first process of a node.
        with patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                name, config=model_config, dtype=torch.float32, output_loading_info=True
            )
        model, report = loaded
        if wrong := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
            raise ValueError(f"the weights in {name} do not fit its config: {wrong[0]} is missing or has no place")
        model.to(device)
    if config.gradient_checkpointing:
        # Newer releases of transformers warn of the older name.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    return model


def compile_blocks(model: Any) -> None:
    """One graph serves them all, names stay as they are, and FSDP's hooks stay outside it.

    This comes after sharding, which gives each block a new class: only that class's `forward` does the checkpointing.
    """
    for block in model.model.layers:
        # Softmax attention runs each document alone, which a graph cannot: it would do every pair of tokens.
        part = block.mlp if isinstance(block.attn, Attention) else block
        part.forward = torch.compile(part.forward, fullgraph=True)


def _field_types(config_class: Any) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(config_class)}
