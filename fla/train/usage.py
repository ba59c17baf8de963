"""How much of the hardware a step uses: the GPU's peak, and memory."""

import sys

import psutil
import torch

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


def peak_memory(device: torch.device) -> int:
    """The most bytes so far: of tensors on a GPU, and of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
