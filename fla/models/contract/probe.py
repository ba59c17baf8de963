"""Finds which tokens a prediction can see, by a gradient that is exactly zero at all the others."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def reach(model: Any, find_logits: Callable[[], Tensor], tokens: slice, fills_grads: bool) -> Tensor:
    """For each token, the size of the gradient that the logits of `tokens` give its embedding.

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
