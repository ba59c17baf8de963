"""When to scan a sequence as several segments at once."""

import torch

from fla.ops.inputs import Tensors

MIN_TOKENS = 2048  # Below this a sequence's scan takes less time than the two extra launches.
MIN_SEGMENTS = 4  # Splitting about triples the scan's work.
GRAIN = 256  # A multiple of every chunk size, and long enough to pay for a segment's map.


@torch.compiler.assume_constant_result
def multiprocessors(index: int) -> int:
    return torch.cuda.get_device_properties(index).multi_processor_count


def choose_split_size(x: Tensors, split_size: int | None) -> int:
    """Tokens in a segment, or 0 for whole sequences. None splits until the scan's programs fill the card."""
    B, T, HV, V = x.v.shape
    if split_size is not None:
        return int(split_size) if split_size < T else 0
    if not x.v.is_cuda or x.sequences == 0 or T < MIN_TOKENS:
        return 0
    rows = 16 if x.v.dtype == torch.float32 else 128  # The most values that one program scans
    room = multiprocessors(x.v.device.index) // (HV * ((V + rows - 1) // rows))
    if room < MIN_SEGMENTS * x.sequences:
        return 0
    segments = room // B if x.cu_seqlens is None else room - x.sequences + 1  # Each sequence may end in a short one.
    return (T + segments * GRAIN - 1) // (segments * GRAIN) * GRAIN
