"""When a call is large enough, and of the right kind, for the fused kernels in kernels/gluon/."""

from collections.abc import Callable
from operator import index

import torch

from fla.ops.inputs import Options, Tensors, segment_slots
from fla.ops.rules import Rule

MIN_BACKWARD_STEPS = 2  # For each multiprocessor. Shorter calls are bound by the host.
MIN_FORWARD_STEPS = 24  # With fewer, a packed row's longest document is likely to be several shares long.
MAX_FORWARD_PERCENT = 150  # A mean sequence, of a share. Past that, its run-up costs more than fusing saves.


def share_of(x: Tensors, options: Options, programs: int) -> int:
    """The chunks that each program takes, if the documents fill theirs."""
    B, T, HV, _ = x.v.shape
    return (B * ((T + options.chunk_size - 1) // options.chunk_size) * HV + programs - 1) // programs


def backward_pays(x: Tensors, options: Options, programs: int) -> bool:
    K, V = map(index, (x.k.shape[3], x.v.shape[3]))
    return min(K, V) > 64 and share_of(x, options, programs) > MIN_BACKWARD_STEPS


def forward_pays(x: Tensors, options: Options, programs: int) -> bool:
    lanes = segment_slots(x, options) * x.v.shape[2]
    return share_of(x, options, programs) >= MIN_FORWARD_STEPS and MAX_FORWARD_PERCENT * lanes >= 100 * programs


def fuses_backward(x: Tensors, rule: Rule, options: Options, at_once: Callable[..., int]) -> bool:
    """`at_once` is the kernels' `fused_at_once`."""
    C, K, V = map(index, (options.chunk_size, x.k.shape[3], x.v.shape[3]))
    if rule.erase != "beta" or x.g.dtype == torch.float64:
        return False
    programs = at_once(x.v.device, x.v.dtype, C, K, V)
    return programs > 0 and backward_pays(x, options, programs)


def fuses_forward(x: Tensors, options: Options, programs: int) -> bool:
    """For a call whose backward is fused. Maps need all chunks prepared before the scan."""
    return not (options.split_size or options.group_name or options.saves_all) and forward_pays(x, options, programs)
