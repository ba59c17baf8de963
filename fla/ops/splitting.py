"""When to scan a sequence as several segments at once."""

from operator import index
from typing import Any

import torch

from fla.ops.backend import load_kernels
from fla.ops.inputs import Tensors
from fla.ops.rules import Rule

MIN_TOKENS = 2048  # Below this a sequence's scan takes less time than the two extra launches.
MIN_SEGMENTS = 4  # Splitting about triples the scan's work.
MIN_SEGMENTS_ON_A_RANK = 2  # A rank of several finds a sequence's map whether or not it is split.
GRAIN = 256  # A multiple of every chunk size, and long enough to pay for a segment's map.


@torch.compiler.assume_constant_result
def scans_at_once(*args: Any) -> int:
    return load_kernels().scans_at_once(*args)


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
