"""A causal LM with new weights, or with those of a folder or a hub model."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import patch_environment
from safetensors import SafetensorError
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from fla.models.missing import check_not_missing
from fla.models.patching import patch
from fla.models.patching.families import stock_mixer

REGISTER = "name the file that registers it with --imports"


@contextlib.contextmanager
def explain_missing_model(name: str, subfolder: str = "") -> Iterator[str]:
    """Around the loading of a config. Yields the folder, or else the hub name."""
    path = Path(name).expanduser()
    if path.exists() and not (path / subfolder / "config.json").is_file():
        raise FileNotFoundError(f"{name} has no config.json; a run keeps its model in the subfolder final")
    try:
        yield str(path) if path.exists() else name
    except OSError as error:
        if path.exists():
            raise
        raise FileNotFoundError(f"{name} is not a folder, and did not load as a hub name: {error}") from error
    except ValueError as error:
        settings = PreTrainedConfig.get_config_dict(path if path.exists() else name, subfolder=subfolder)[0]
        if (model_type := settings.get("model_type")) is None or model_type in CONFIG_MAPPING:
            raise
        check_not_missing(model_type)
        raise ValueError(
            f"{name} has the model type {model_type!r}, which is not known to transformers; upgrade that, or {REGISTER}"
        ) from error


def saved_config(name: str) -> Any:
    with explain_missing_model(name) as found:
        return AutoConfig.from_pretrained(found, trust_remote_code=False)


def new_model(config: PreTrainedConfig) -> Any:
    try:
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    except (TypeError, LookupError, AttributeError, ArithmeticError, AssertionError, ImportError) as error:
        raise ValueError(f"model: these keys give no {config.model_type}: {type(error).__name__}: {error}") from error


def load_model(name: str | Path, kind: Any = AutoModelForCausalLM, **options: Any) -> Any:
    """`from_pretrained`, but no weight may be missing or, if the options have a `config`, be left over."""
    # transformers 5.27 would fetch kernels from the hub on a GPU, which a model with new weights does not use.
    options = {"use_kernels": False, "trust_remote_code": False} | options
    # accelerate's launcher turns this on, and transformers then loads on only the first process of a node.
    with patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
        try:
            model, report = kind.from_pretrained(str(Path(name).expanduser()), output_loading_info=True, **options)
        except SafetensorError as error:
            raise ValueError(f"the weights in {name} are damaged: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"the weights in {name} do not fit its config: {missing[0]} is missing, and would be random")
    if "config" in options and (extra := sorted(report["unexpected_keys"])):
        raise ValueError(f"the weights in {name} do not fit its config: {extra[0]} has no place")
    return model


def with_fused_mixers(model: Any, impl: str | None = None) -> Any:
    """`fla.patch`, if the model has a mixer for it and is not patched yet."""
    is_due = any(stock_mixer(type(module)) and not hasattr(module, "fla_patch") for module in model.modules())
    return patch(model, impl=impl) if is_due else model
