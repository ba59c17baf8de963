"""Tries a model out: which tokens a prediction can see, and whether our softmax attention can replace its own."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from fla.layers.softmax import attention_forward
from fla.models.contract.flops import softmax_layers
from fla.models.patching.decoder import MASKED, AttentionConfig

TRIAL = "fla_trial"


def reach(model: Any, find_logits: Callable[[], Tensor], tokens: slice, fills_grads: bool) -> Tensor:
    """For each token, the size of the gradient that the logits of `tokens` give its embedding: 0 if they cannot see it.

    The model's buffers stay as they are. Its parameters get gradients only with `fills_grads`.
    """
    embedded: list[Tensor] = []

    def watch(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        embedded.append(output.requires_grad_())
        output.retain_grad()
        return output.clone()  # Some models scale it in place.

    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    try:
        with model.get_input_embeddings().register_forward_hook(watch), torch.enable_grad():
            logits = find_logits()
            logits.flatten(0, 1)[tokens].float().logsumexp(1).sum().backward(inputs=None if fills_grads else embedded)
    finally:
        for name, buffer in buffers.items():
            setattr(model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2], buffer)
    grads = [x.grad.reshape(math.prod(logits.shape[:2]), -1) for x in embedded if x.grad is not None]
    return torch.stack([grad.abs().amax(1) for grad in grads]).amax(0)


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
