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


@torch.library.custom_op("fla::all_gather", mutates_args=())
def all_gather(x: Tensor, group_name: str, after: Tensor) -> Tensor:
    """For integers. `after` is not read: it keeps a compiler from moving this ahead of the collectives that made it."""
    return comm.all_gather(x, comm.GROUPS[group_name])


all_gather.register_fake(lambda x, group_name, _: x.new_empty(comm.GROUPS[group_name].size(), *x.shape))


@torch.library.custom_op("fla::prepend_earlier", mutates_args=())
def prepend_earlier(x: Tensor, group_name: str, reach: int, count: int) -> Tensor:
    """x `[T,...]` after the `count` tokens that precede it. Each rank sends its last `reach`, which is T or enough."""
    group = comm.GROUPS[group_name]
    tails, end = comm.all_gather(x[-reach:], group).flatten(0, 1), group.rank() * reach
    return torch.cat([tails[end - count : end], x])


@torch.library.custom_op("fla::prepend_earlier_backward", mutates_args=())
def prepend_earlier_backward(grad: Tensor, group_name: str, reach: int, count: int) -> Tensor:
    group = comm.GROUPS[group_name]
    dtails, end = grad.new_zeros(group.size(), reach, *grad.shape[1:]), group.rank() * reach
    dtails.flatten(0, 1)[end - count : end] = grad[:count]
    dx = grad[count:].clone(memory_format=torch.contiguous_format)
    dx[-reach:] += comm.reduce_scatter(dtails, group)
    return dx


prepend_earlier.register_fake(lambda x, _, reach, count: x.new_empty(x.shape[0] + count, *x.shape[1:]))
prepend_earlier_backward.register_fake(lambda x, _, reach, count: x.new_empty(x.shape[0] - count, *x.shape[1:]))
prepend_earlier.register_autograd(
    lambda ctx, grad: (prepend_earlier_backward(grad, *ctx.arguments), None, None, None), setup_context=save_arguments
)
