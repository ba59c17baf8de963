"""Have PEFT treat our models as a Llama: adapt the same projections by default, and find the input embedding.
Refuse the prompts that it would learn wrongly.

PEFT knows tied embeddings only by a list of names, and asks the model nothing before it reads that list. Our name is
fixed by the checkpoints. Other models use it too, so it is on the list only while one of ours gets its adapter.
"""

import contextlib
import copy
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME, cached_file

from fla.layers.boundaries import find_documents
from fla.layers.cache import NO_PREFIX
from fla.layers.delta import DeltaLayer

NAME = "embeddings"
HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "token")


def saved_weights(adapter: Any, subfolder: str | None, options: dict[str, Any]) -> dict[str, Tensor]:
    """Those of a folder or a hub name, by their names in the model; none if only a config was saved."""
    options = {name: options[name] for name in HUB_OPTIONS if name in options}
    for name in (ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME):
        with contextlib.suppress(OSError):
            if file := cached_file(adapter, name, subfolder=subfolder or "", **options):
                return {key.removeprefix("base_model.model."): x for key, x in load_state_dict(file).items()}
    return {}


def were_trained_apart(weights: dict[str, Tensor]) -> bool:
    """Whether an adapter changes the embedding and not the head with it. Its config does not tell."""
    if "model.embeddings.lora_embedding_A" in weights:
        return "lm_head.lora_A.weight" not in weights
    embedding, head = weights.get("model.embeddings.weight"), weights.get("lm_head.weight")
    return embedding is not None and (head is None or not torch.equal(embedding, head))


def names_the_embedding(config: Any) -> bool:
    targets, saved = (getattr(config, key, None) or () for key in ("target_modules", "modules_to_save"))
    if isinstance(targets, str):
        targets = [NAME] if re.fullmatch(targets, NAME) else []
    return any(name.split(".")[-1] == NAME for name in (*targets, *saved))


def note_training(config: Any, adapter: Any, subfolder: str | None, options: dict[str, Any]) -> None:
    """PEFT shapes an adapter before it reads the weights, so the config carries what they show. It is never saved."""
    if config is not None:
        config._was_saved = True
    if getattr(config, "ensure_weight_tying", False) and names_the_embedding(config):
        config._trained_apart = were_trained_apart(saved_weights(adapter, subfolder, options))


def with_our_names(config: Any) -> Any:
    """A copy that says `embeddings` for `embed_tokens`, as most recipes and TRL call it, if it names that."""
    changes: dict[str, Any] = {}
    for key in ("target_modules", "modules_to_save", "trainable_token_indices"):
        if isinstance(names := getattr(config, key, None), dict | list | set):
            ours = [re.sub(r"\bembed_tokens$", NAME, x) if isinstance(x, str) else x for x in names]
            if ours != list(names):
                changes[key] = (
                    dict(zip(ours, names.values(), strict=True)) if isinstance(names, dict) else type(names)(ours)
                )
    if not changes or getattr(config, "_was_saved", False):  # A saved adapter that has the name was trained without.
        return config
    vars(config := copy.copy(config)).update(changes)
    return config


def check_prompt(model: Any, call: dict[str, Any]) -> None:
    """PEFT puts one prompt before a whole row, and drops the positions or leaves the offsets where they were."""
    if not any(isinstance(module, DeltaLayer) or hasattr(module, "fla_patch") for module in model.modules()):
        return
    if model.active_peft_config.peft_type in ("PREFIX_TUNING", "CARTRIDGE"):
        raise ValueError(NO_PREFIX)
    tokens = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
    if tokens is not None and find_documents(tokens, call.get("attention_mask"), call).offsets is not None:
        raise ValueError("a learnt prompt would reach only the first of a row's packed documents: pad them instead")


def with_checked_prompt(method: Callable) -> Callable:
    @functools.wraps(method)
    def checked(model: Any, *args: Any, **kwargs: Any) -> Any:
        if model.active_peft_config.is_prompt_learning:
            check_prompt(model, dict(zip(("input_ids", "attention_mask"), args, strict=False)) | kwargs)
        return method(model, *args, **kwargs)

    return checked


def once_peft_is_imported(action: Callable[[Any], None]) -> Callable[[Any], None]:
    """PEFT is optional, and slow to import. So the action waits for it, and runs once for each argument."""
    return functools.cache(lambda argument: wrapt.register_post_import_hook(lambda _: action(argument), "peft"))


@once_peft_is_imported
def introduce_to_peft(ours: type[nn.Module]) -> None:
    """Called when one of our models is built, or another is patched. Until then PEFT's code stays as it is."""
    from peft import PeftModel
    from peft.config import PeftConfigMixin
    from peft.tuners.tuners_utils import BaseTuner
    from peft.utils.constants import EMBEDDING_LAYER_NAMES

    read, load = (vars(cls)["from_pretrained"].__func__ for cls in (PeftConfigMixin, PeftModel))
    inject = BaseTuner.inject_adapter

    @functools.wraps(read)
    def read_config(cls: type, pretrained_model_name_or_path: Any, subfolder: Any = None, **options: Any) -> Any:
        config = read(cls, pretrained_model_name_or_path, subfolder, **options)
        note_training(config, pretrained_model_name_or_path, subfolder, options)
        return config

    @functools.wraps(load)
    def load_model(cls: type, model: nn.Module, model_id: Any, *args: Any, **options: Any) -> Any:
        """A config that is given may have been written anew, or read before PEFT was wrapped."""
        note_training(options.get("config"), model_id, options.get("subfolder"), options)
        return load(cls, model, model_id, *args, **options)

    @functools.wraps(inject)
    def inject_adapter(tuner: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(module, ours) for module in model.modules()):
            return inject(tuner, model, adapter_name, *args, **kwargs)
        # Under 0.7, `ensure_weight_tying` missed the embedding. An adapter of that time opens as it was trained.
        config = tuner.peft_config[adapter_name] = with_our_names(tuner.peft_config[adapter_name])
        if getattr(config, "_trained_apart", False):
            config.ensure_weight_tying = False
        EMBEDDING_LAYER_NAMES.append(NAME)
        try:
            return inject(tuner, model, adapter_name, *args, **kwargs)
        finally:
            EMBEDDING_LAYER_NAMES.remove(NAME)

    for kind in PeftModel.__subclasses__():
        for name in vars(kind).keys() & {"forward", "generate"}:
            setattr(kind, name, with_checked_prompt(vars(kind)[name]))
    PeftConfigMixin.from_pretrained = classmethod(read_config)  # type: ignore[method-assign,assignment]
    PeftModel.from_pretrained = classmethod(load_model)  # type: ignore[method-assign,assignment]
    BaseTuner.inject_adapter = inject_adapter  # type: ignore[method-assign,assignment]


@once_peft_is_imported
def give_peft_targets(model_type: str) -> None:
    """Each method has a table of its default `target_modules`. Only the projections have a Llama's names here."""
    from peft.utils import constants

    for name, table in vars(constants).items():
        if name.endswith("_MODULES_MAPPING") and all(x.endswith("_proj") for x in table.get("llama", ["none"])):
            table.setdefault(model_type, list(table["llama"]))
