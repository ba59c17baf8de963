"""Look up tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.modules.backend import kernels, runs_kernels
from fla.ops.inputs import Impl
from fla.runtime.autograd import needs_grad, once_differentiable
from fla.runtime.modules import unmodified_weights


class Embed(torch.autograd.Function):
    """Its backward is one kernel, which needs no partial sums in memory."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int | None) -> Tensor:
        ctx.words, ctx.padding = len(weight), -1 if padding is None else padding % len(weight)
        ctx.save_for_backward(ids)
        return F.embedding(ids, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return kernels().embed_backward(dy, *ctx.saved_tensors, ctx.words, ctx.padding), None, None


def embed(module: Any, ids: Any, impl: Impl | str | None) -> Tensor:
    """`module(ids)`"""
    if needs_grad(unmodified_weights(module, nn.Embedding) or ()):
        has_options = module.max_norm is not None or module.scale_grad_by_freq or module.sparse
        if not has_options and runs_kernels(impl, module.weight):
            return Embed.apply(module.weight, ids, module.padding_idx)
    return module(ids)
