"""The collectives. Every rank of the group must make the same calls, in the same order."""

import weakref

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

__all__ = ["conv_cp_send_recv_bwd", "conv_cp_send_recv_fwd"]

GROUPS: weakref.WeakValueDictionary[str, ProcessGroup] = weakref.WeakValueDictionary()


def name_of(group: ProcessGroup) -> str:
    """The group's key in `GROUPS`."""
    GROUPS[group.group_name] = group
    return group.group_name


def all_gather(x: Tensor, group: ProcessGroup) -> Tensor:
    """Every rank's x, stacked."""
    gathered = x.new_empty(group.size(), *x.shape)
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch 2.13 deprecates the older name.
    gather(gathered.view(-1), x.detach().contiguous().view(-1), group=group)
    return gathered


def reduce_scatter(stacked: Tensor, group: ProcessGroup) -> Tensor:
    """The sum of what every rank has stacked for this one."""
    total = stacked.new_empty(stacked.shape[1:])
    reduce = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    reduce(total.view(-1), stacked.view(-1), group=group)
    return total


def from_neighbour(x: Tensor, group: ProcessGroup, step: int) -> Tensor:
    """The x of the rank that is `step` after this one, or zeros if there is none."""
    gathered, source = all_gather(x, group), group.rank() + step
    return gathered[source].clone() if 0 <= source < len(gathered) else gathered.new_zeros(x.shape)


def conv_cp_send_recv_fwd(tails: Tensor, group: ProcessGroup) -> Tensor:
    """The previous rank's tensor, and zeros on the first."""
    return from_neighbour(tails, group, -1)


def conv_cp_send_recv_bwd(d_initial_state: Tensor, group: ProcessGroup) -> Tensor:
    """The next rank's tensor, and zeros on the last."""
    return from_neighbour(d_initial_state, group, 1)
