"""The collectives as torch.library ops, for autograd and `torch.compile`.

Whatever depends on the rank is inside them. So every rank has the same graph, and no compiler drops a collective on a
rank that has no use for its result.
"""

from typing import Any

import torch
from torch import Tensor

from fla.ops.cp import comm


@torch.library.custom_op("fla::from_neighbour", mutates_args=())
def from_neighbour(x: Tensor, group_name: str, step: int) -> Tensor:
    return comm.from_neighbour(x, comm.GROUPS[group_name], step)


def save_arguments(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.arguments = inputs[1:]


def neighbour_grad(ctx: Any, grad: Tensor) -> tuple:
    group_name, step = ctx.arguments
    return from_neighbour(grad, group_name, -step), None, None


from_neighbour.register_fake(lambda x, *_: x.new_empty(x.shape))
from_neighbour.register_autograd(neighbour_grad, setup_context=save_arguments)
