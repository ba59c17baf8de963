"""The convolution on one rank of several: the previous one's last tokens are its first document's state."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.modules.convolve import check_branch
from fla.modules.inputs import Branch
from fla.ops.cp import FLACPContext, library
from fla.runtime.tracing import is_eager


class WithTail(torch.autograd.Function):
    """x and its last tokens. The gradient of a slice would be padded to x's size, and then added to x's own.

    This x must go to the convolution alone, whose gradient for it is new and so may be written to.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return x, x[:, -count:].clone()

    @staticmethod
    def backward(ctx: Any, dx: Tensor, dtail: Tensor) -> tuple[Tensor, None]:
        dx[:, -dtail.shape[1] :] += dtail
        return dx, None


def with_tail(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return WithTail.apply(x, count) if is_eager(x) else (x, x[:, -count:])


def check_width(context: FLACPContext, W: int) -> int:
    """Returns the context's width, which must cover a convolution's W."""
    if (width := context.conv1d_kernel_size) is None:
        raise ValueError("a convolution needs a cp_context that was built with conv1d_kernel_size, got None")
    if width < W:
        raise ValueError(f"a convolution of width {W} needs a conv1d_kernel_size of {W} or more, got {width}")
    return width


def across_seam(branches: Sequence[Branch], context: FLACPContext) -> tuple[Branch, ...]:
    """The branches with their states, for one all-gather each way."""
    for branch in branches:
        check_branch(branch, context.cu_seqlens)
        width = check_width(context, branch.weight.shape[-1])
    if context.world_size == 1 or width == 1:
        return tuple(branches)

    xs, tails = zip(*(with_tail(branch.x, width - 1) for branch in branches), strict=True)
    history = library.from_neighbour(torch.cat(tails, dim=2), context.group_name, -1).mT
    in_document = torch.arange(width - 1, 0, -1, device=history.device) <= context.start_position
    states = F.pad(history.where(in_document, 0), (1, 0, 0, 0, 0, context.cu_seqlens.shape[0] - 2))
    parts = zip(branches, xs, states.split([x.shape[2] for x in xs], dim=1), strict=True)
    return tuple(y._replace(x=x, state=state[..., width - y.weight.shape[-1] :]) for y, x, state in parts)
