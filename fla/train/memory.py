"""Says which key to change when a run is out of memory."""

import contextlib
from collections.abc import Iterator

import torch

from fla.train.config import TrainConfig
from fla.train.parallel import Processes

FOR_WEIGHTS = "shard the model over more processes with FSDP2, or choose a smaller one"


def is_out_of_memory(error: BaseException | None) -> bool:
    """A CPU's allocator, CUDA's libraries and Triton raise a plain RuntimeError."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")
    is_said = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_said or isinstance(error, torch.OutOfMemoryError | MemoryError)


def advice_for_a_step(config: TrainConfig, processes: Processes, is_graphed: bool) -> str:
    resumes = "the batches stay the same, and the run resumes from its last checkpoint"
    if is_graphed:
        resumes = f"cuda_graphs=false also saves a little; {resumes}"
    if (size := processes.micro_batch_size) > 1:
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
        if not is_out_of_memory(cause):
            raise
        raise torch.OutOfMemoryError(f"out of memory {where}: {advice}\n{cause}") from cause
