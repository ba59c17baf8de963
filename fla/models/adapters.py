"""Have PEFT take `embeddings` for the input embedding, as it takes a Llama's `embed_tokens`.

PEFT knows tied embeddings only by a list of names, and ours is fixed by the checkpoints.
"""

import contextlib
import copy
import functools
import importlib.util
import sys
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME, cached_file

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


def name_the_embedding() -> None:
    from peft.config import PeftConfigMixin
    from peft.utils.constants import EMBEDDING_LAYER_NAMES

    EMBEDDING_LAYER_NAMES.append("embeddings")
    load = vars(PeftConfigMixin)["from_pretrained"].__func__

    @functools.wraps(load)
    def from_pretrained(cls: type, pretrained_model_name_or_path: Any, subfolder: Any = None, **options: Any) -> Any:
        """Under 0.7, `ensure_weight_tying` missed the embedding. An adapter of that time opens as it was trained."""
        config = load(cls, pretrained_model_name_or_path, subfolder, **options)
        if getattr(config, "ensure_weight_tying", False):
            weights = saved_weights(pretrained_model_name_or_path, subfolder, options)
            config.ensure_weight_tying = not were_trained_apart(weights)
        return config

    PeftConfigMixin.from_pretrained = classmethod(from_pretrained)  # type: ignore[method-assign,assignment]


class AfterImport:
    """An import finder that waits for PEFT, which is optional and slow to import."""

    searching = False

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != "peft" or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            execute, spec.loader = spec.loader.exec_module, copy.copy(spec.loader)  # Other modules may share it.

            def exec_module(module: Any) -> None:
                execute(module)
                name_the_embedding()

            spec.loader.exec_module = exec_module
        return spec


@functools.cache
def introduce_to_peft() -> None:
    """Called when a model is built, so that PEFT stays as it is in a process that only uses the ops."""
    if sys.modules.get("peft") is not None:
        name_the_embedding()
    else:
        sys.meta_path.insert(0, AfterImport())
