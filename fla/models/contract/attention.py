"""Finds whether our softmax attention can take the place of a model's own, for packed documents."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from fla.layers.softmax import attention_forward
from fla.models.contract.flops import softmax_layers
from fla.models.patching.decoder import MASKED, AttentionConfig

TRIAL = "fla_trial"


def has_ours(model: Any) -> bool:
    """`fla.patch` has put it there, under the name "sdpa"."""
    return any(isinstance(vars(module).get("config"), AttentionConfig) for module in model.modules())


def can_take_ours(model: Any, run_trial: Callable[[], object]) -> bool:
    """Ours gets no mask, so each layer must hand it the documents and its window, and ask for nothing else.

    `run_trial` is a forward pass with the attention `TRIAL`.
    """
    config = model.config.get_text_config()
    is_masked = set(getattr(config, "layer_types", None) or ()) <= MASKED
    if not is_masked or getattr(config, "attention_chunk_size", None) or not model.is_backend_compatible():
        return False
    windows: set[object] = set()

    def trial(module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple:
        with contextlib.suppress(NotImplementedError):  # An error halfway through a pass would leave FSDP2 stuck in it.
            result = attention_forward(module, q, k, v, *args, **kwargs)
            windows.add(kwargs.get("sliding_window") if "documents" in kwargs else "no documents")
            return result
        windows.add("refused")
        return v.new_zeros(len(q), q.shape[2], q.shape[1], v.shape[3]), None

    AttentionInterface.register(TRIAL, trial)
    try:
        run_trial()
    except Exception:  # Code that we do not know may need its mask in any way.
        return False
    return bool(windows) and windows == {window for _, window in softmax_layers(config)}
