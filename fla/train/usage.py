"""How much of the hardware a step uses, and which key to change when a run is out of memory."""

import contextlib
import sys
from collections.abc import Iterator

import psutil
import torch

from fla.train.config import TrainConfig

FOR_WEIGHTS = "shard the model over more processes with FSDP2, or choose a smaller one"
# A CPU's allocator, CUDA's libraries and Triton raise a plain RuntimeError.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")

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


def advice_for_a_step(config: TrainConfig, micro_batch_size: int, is_graphed: bool) -> str:
    resumes = "the batches stay the same, and the run resumes from its last checkpoint"
    if is_graphed:
        resumes = f"cuda_graphs=false also saves a little; {resumes}"
    if (size := micro_batch_size) > 1:
        return f"lower micro_batch_size from {size}, as with micro_batch_size={size // 2}; {resumes}"
    if not config.gradient_checkpointing:
        return f"micro_batch_size is down to 1, so set gradient_checkpointing=true; {resumes}"
    return f"raise context_parallel, lower seq_len in a new run, {FOR_WEIGHTS}"


@contextlib.contextmanager
def advising(where: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError, ValueError) as error:
        cause = error.__cause__ if isinstance(error, ValueError) else error  # The probe words any failure as a refusal.
        is_said = isinstance(cause, RuntimeError) and any(sign in str(cause) for sign in _OUT_OF_MEMORY)
        if not (is_said or isinstance(cause, torch.OutOfMemoryError | MemoryError)):
            raise
        raise torch.OutOfMemoryError(f"out of memory {where}: {advice}\n{cause}") from cause
