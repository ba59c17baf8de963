"""What a launch configuration may know of the GPU."""

import functools
from typing import Any, NamedTuple

import torch

KIB = 1024


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_memory: int  # Bytes that one program may use


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(90, 132, 227 * KIB)  # The interpreter runs an H100's configurations.
    card: Any = torch.cuda.get_device_properties(device)
    return Card(10 * card.major + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin)


def why_unsupported(device: torch.device) -> str | None:
    """Why no kernel runs on this kind of GPU."""
    need = "the kernels need an NVIDIA GPU of sm_80 or newer"
    if torch.version.hip:  # Its tensors say "cuda" too.
        return f"{need}, got ROCm"
    capability = card_of(device).capability
    return f"{need}, got sm_{capability}" if capability < 80 else None
