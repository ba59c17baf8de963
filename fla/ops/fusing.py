"""When a call is large enough, and of the right kind, for the kernels in kernels/gluon/fused/. Measured on an H100."""

from collections.abc import Callable
from operator import index

import torch

from fla.ops.inputs import Options, Tensors, segment_slots
from fla.ops.rules import Rule

MIN_BACKWARD_STEPS = 3  # For each multiprocessor. With fewer, the stages are as fast.
MIN_FORWARD_STEPS = 24  # With fewer, a packed row's longest document is likely to be several shares long.
MAX_FORWARD_PERCENT = 150  # A mean sequence, of a share. Past that, its run-ups cost more than fusing saves.
REACH = 2**33  # How many numbers the copy engine's coordinates can span


def share_of(x: Tensors, options: Options, programs: int) -> int:
    """The chunks that each program takes, if the documents fill theirs."""
    B, T, HV, _ = x.v.shape
    return (B * ((T + options.chunk_size - 1) // options.chunk_size) * HV + programs - 1) // programs


def backward_pays(x: Tensors, options: Options, programs: int) -> bool:
    K, V = map(index, (x.k.shape[3], x.v.shape[3]))
    return min(K, V) > 64 and share_of(x, options, programs) >= MIN_BACKWARD_STEPS


def forward_pays(x: Tensors, options: Options, programs: int) -> bool:
    """Also what KDA's backward needs, since it saves less than Gated DeltaNet's and its run-ups cost more."""
    lanes = segment_slots(x, options) * x.v.shape[2]
    return share_of(x, options, programs) >= MIN_FORWARD_STEPS and MAX_FORWARD_PERCENT * lanes >= 100 * programs


def fuses_backward(x: Tensors, rule: Rule, options: Options, at_once: Callable[..., int]) -> bool:
    """`at_once` is the kernels' `fused_at_once`."""
    (B, T, HV, _), (C, K, V) = x.v.shape, map(index, (options.chunk_size, x.k.shape[3], x.v.shape[3]))
    if rule.erase != "beta" or x.g.dtype == torch.float64 or x.sequences == 0 or options.saves_all:
        return False
    programs = at_once(x.v.device, x.v.dtype, C, K, V)
    if not (programs > 0 and backward_pays(x, options, programs) and 0 < B * T * HV * max(K, V) < REACH):
        return False
    return not rule.per_channel(K) or forward_pays(x, options, programs)


def fuses_forward(x: Tensors, options: Options, programs: int) -> bool:
    """For a call whose backward is fused. Maps need all chunks prepared before the scan."""
    return not (options.split_size or options.group_name) and forward_pays(x, options, programs)
