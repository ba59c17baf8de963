"""Look up tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.modules.backend import run, runs_kernels
from fla.modules.plain import is_plain
from fla.ops.dispatch import needs_grad
from fla.ops.inputs import Impl
from fla.ops.library import once_differentiable


class Embed(torch.autograd.Function):
    """Its backward is one kernel, which needs no partial sums in memory."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int | None) -> Tensor:
        ctx.settings = len(weight), -1 if padding is None else padding % len(weight)
        ctx.save_for_backward(ids)
        return F.embedding(ids, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return run("embed_backward", ctx.settings, dy, *ctx.saved_tensors)[0], None, None


def embed(module: Any, ids: Any, impl: Impl | str | None) -> Tensor:
    """`module(ids)`"""
    if type(module) is nn.Embedding and needs_grad([module.weight]) and is_plain(module):
        has_options = module.max_norm is not None or module.scale_grad_by_freq or module.sparse
        if not has_options and runs_kernels(impl, module.weight):
            return Embed.apply(module.weight, ids, module.padding_idx)
    return module(ids)
