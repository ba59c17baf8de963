"""How a call's scans fill the card: a few sequences are split into segments, and many may be scanned wide."""

from operator import index
from typing import Any

import torch

from fla.ops.backend import load_kernels
from fla.ops.inputs import Options, Tensors
from fla.ops.rules import Rule

MIN_TOKENS = 2048  # Below this a sequence's scan takes less time than the two extra launches.
MIN_SEGMENTS = 4  # Splitting about triples the scan's work.
MIN_SEGMENTS_ON_A_RANK = 2  # A rank of several finds a sequence's map whether or not it is split.
GRAIN = 256  # A multiple of every chunk size, and long enough to pay for a segment's map.
MIN_WIDE_PERCENT = 60  # Of the card. On an H100, wide scans lose a tenth of a step at 55 and win from 61 on.


@torch.compiler.assume_constant_result
def scans_at_once(*args: Any) -> int:
    return load_kernels().scans_at_once(*args)


@torch.compiler.assume_constant_result
def wide_scans_at_once(*args: Any) -> int:
    return load_kernels().wide_scans_at_once(*args)


def choose_split_size(x: Tensors, rule: Rule, chunk_size: int, split_size: int | None) -> int:
    """Tokens in a segment, or 0 for whole sequences. None splits until the scan's programs fill the card."""
    B, T, HV, V = x.v.shape
    if split_size is not None:
        return int(split_size) if split_size < T else 0
    if not x.v.is_cuda or x.sequences == 0 or T < MIN_TOKENS:
        return 0
    C, K, V = map(index, (chunk_size, x.k.shape[3], V))
    room = scans_at_once(x.v.device, x.v.dtype, rule.delta, rule.per_channel(K), C, K, V) // HV
    if room < (MIN_SEGMENTS if x.partners is None else MIN_SEGMENTS_ON_A_RANK) * x.sequences:
        return 0
    segments = room // B if x.cu_seqlens is None else room - x.sequences + 1  # Each sequence may end in a short one.
    return (T + segments * GRAIN - 1) // (segments * GRAIN) * GRAIN


def wide_scans_pay(lanes: int, room: int, K: int, V: int) -> bool:
    """They run in waves of `room`, and an almost empty wave takes as long as a full one."""
    places = (lanes + room - 1) // room * room
    return K > 64 and 64 < V <= 128 and 100 * lanes >= MIN_WIDE_PERCENT * places


def scans_wide(x: Tensors, rule: Rule, options: Options) -> bool:
    """Whether a call is one for kernels/gluon/operands.py, whose shared memory has no room for float64 gates."""
    B, _, HV, V = x.v.shape
    if rule.erase != "beta" or options.split_size or options.group_name or x.g.dtype == torch.float64:
        return False
    C, K, V = map(index, (options.chunk_size, x.k.shape[3], V))
    room = wide_scans_at_once(x.v.device, x.v.dtype, C, K, V) if rule.per_channel(K) else 0
    return room > 0 and wide_scans_pay(B * HV, room, K, V)  # A packed row counts once, since one sequence may fill it.
