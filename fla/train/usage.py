"""How much of the hardware a step uses: FLOPs and memory."""

import sys
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn

from fla.layers.attention import Attention
from fla.layers.delta import DeltaLayer

# Dense bf16, in TFLOP/s. The first name that is a run of words in the card's name counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
}


def peak_tflops(device: torch.device) -> float | None:
    """None for a CPU and for a card that is not listed."""
    name = torch.cuda.get_device_name(device).replace("-", " ") if device.type == "cuda" else ""
    return next((peak for card, peak in _PEAKS.items() if f" {card} " in f" {name} "), None)


class FlopCounter:
    """The products that the model's equations need, forward and backward: 6 FLOPs for each multiplication and sum.

    What the kernels add or recompute is not counted.
    """

    def __init__(self, model: Any) -> None:
        modules = list(model.modules())
        weights = sum(module.weight.numel() for module in modules if isinstance(module, nn.Linear))
        # A token reads the state with k, writes it, and reads it with q.
        states = sum(3 * layer.value_dim * layer.head_k_dim for layer in modules if isinstance(layer, DeltaLayer))
        self._per_token = 6 * (weights + states)
        self._softmax = [layer for layer in modules if isinstance(layer, Attention)]

    def __call__(self, offsets: np.ndarray) -> int:
        lengths = np.diff(offsets).astype(np.int64)
        flops = self._per_token * int(lengths.sum())
        for layer in self._softmax:
            reach = np.minimum(lengths, layer.window_size or lengths)
            pairs = (reach * (reach + 1) // 2 + (lengths - reach) * reach).sum()
            flops += 6 * 2 * layer.num_heads * layer.head_dim * int(pairs)
        return flops


def peak_memory(device: torch.device) -> int:
    """The most bytes so far: of tensors on a GPU, and of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
