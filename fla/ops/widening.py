"""When KDA's scans are wide, and make their own operands as in kernels/gluon/operands.py."""

from collections.abc import Callable
from operator import index

import torch

from fla.ops.inputs import Options, Tensors
from fla.ops.rules import Rule

MIN_WIDE_PERCENT = 60  # Of the card. On an H100, wide scans lose a tenth of a step at 55 and win from 61 on.


def wide_scans_pay(lanes: int, room: int, K: int, V: int) -> bool:
    """They run in waves of `room`, and an almost empty wave takes as long as a full one."""
    places = (lanes + room - 1) // room * room
    return K > 64 and 64 < V <= 128 and 100 * lanes >= MIN_WIDE_PERCENT * places


def scans_wide(x: Tensors, rule: Rule, options: Options, at_once: Callable[..., int]) -> bool:
    """`at_once` is the kernels' `wide_scans_at_once`. Their shared memory has no room for float64 gates."""
    B, _, HV, V = x.v.shape
    if rule.erase != "beta" or options.split_size or options.group_name or x.g.dtype == torch.float64:
        return False
    C, K, V = map(index, (options.chunk_size, x.k.shape[3], V))
    room = at_once(x.v.device, x.v.dtype, C, K, V) if rule.per_channel(K) else 0
    return room > 0 and wide_scans_pay(B * HV, room, K, V)  # A packed row counts once, since one sequence may fill it.
