"""The processes of a run: what the launcher asked for, who takes which sequences, and DDP."""

import contextlib
import datetime
import logging
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fla.modules.fp8 import why_no_fp8
from fla.train.config import TrainConfig

logger = logging.getLogger(__name__)

T = TypeVar("T")

# NFS remembers for up to a minute that a name did not exist.
SECONDS_TO_APPEAR = 75

# What `accelerate launch` passes on that would not apply: the values that are harmless, and what to do instead.
_LAUNCHER_SETTINGS = {
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": (("1",), "set the keys batch_size and micro_batch_size instead"),
    "ACCELERATE_DYNAMO_BACKEND": (("no",), "set the key compile instead"),
    "ACCELERATE_USE_DEEPSPEED": (("false",), "use DDP or FSDP2"),
    "ACCELERATE_USE_MEGATRON_LM": (("false",), "use DDP or FSDP2"),
    "ACCELERATE_USE_PARALLELISM_CONFIG": (("false",), "set the keys shard_size and context_parallel instead"),
    "FSDP_VERSION": (("2",), "set fsdp_version to 2"),
    "FSDP_RESHARD_AFTER_FORWARD": (("true", "false"), "set fsdp_reshard_after_forward to true or false"),
    "FSDP_ACTIVATION_CHECKPOINTING": (("false",), "set the key gradient_checkpointing instead"),
    "FSDP_OFFLOAD_PARAMS": (("false",), "parameters cannot be offloaded"),
    "FSDP_AUTO_WRAP_POLICY": (("transformer_based_wrap",), "each block is always one unit"),
    "FSDP_IGNORED_MODULES": ((), "every module is sharded"),
}

# Launchers that set no LOCAL_RANK: their names for the number of processes, the rank, and the same on one node.
# mpirun may run inside a step of SLURM's. SLURM_NTASKS is also set in a batch script, which is one process.
_OTHER_LAUNCHERS = [
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
]


def launcher_variables(env: Mapping[str, str]) -> dict[str, str]:
    """What torchrun would have set, for processes that srun or mpirun started. Without it each would train alone."""
    if "LOCAL_RANK" in env or env.get("WORLD_SIZE") == "1":
        return {}
    found = next((names for names in _OTHER_LAUNCHERS if all(name in env for name in names[:3])), None)
    if found is None or (found[0].startswith("SLURM") and "SLURM_PTY_PORT" in env):  # That is a shell, of srun --pty.
        if name := next((x for x in ("WORLD_SIZE", "PMI_SIZE") if env.get(x, "1") != "1"), None):
            raise ValueError(f"{name} is {env[name]}, but LOCAL_RANK is not set; set it, or launch with torchrun")
        return {}
    size, rank, local_rank = (env[name] for name in found[:3])
    if size == "1":
        return {}
    if env.get(found[3]) != size and "MASTER_ADDR" not in env:
        raise ValueError(f"these {size} processes may span several nodes: set MASTER_ADDR to the first node's name")
    port = 29500 + int(env.get("SLURM_JOB_ID", 0)) % 1000  # Two jobs may share a node.
    meeting = {"MASTER_ADDR": env.get("MASTER_ADDR", "127.0.0.1"), "MASTER_PORT": env.get("MASTER_PORT", str(port))}
    return {"WORLD_SIZE": size, "RANK": rank, "LOCAL_RANK": local_rank} | meeting


def _launched(variable: str, default: str = "") -> str:
    return os.environ.get(variable, default).lower()


class Processes:
    """Joins the launcher's other processes. Without a launcher there is just this one.

    They form `teams` of `team_size`, which is `context_parallel`. A team shares out the tokens of the same sequences.
    """

    def __init__(self, config: TrainConfig) -> None:
        for variable, (harmless, advice) in _LAUNCHER_SETTINGS.items():
            if variable in os.environ and _launched(variable) not in harmless:
                raise ValueError(f"accelerate is set to {variable}={os.environ[variable]}; {advice}")
        cpu = _launched("ACCELERATE_USE_CPU") in ("1", "true") or not torch.cuda.is_available()
        self.precision = config.precision or ("float32" if cpu else "bf16")
        autocast = "bf16" if self.precision == "fp8" else self.precision
        self.in_bf16 = autocast == "bf16"
        if (launched := _launched("ACCELERATE_MIXED_PRECISION", "no")) not in ("no", self.precision, autocast):
            raise ValueError(f"accelerate is set to {launched}, but the run to {self.precision}; set the key precision")

        timeout = datetime.timedelta(minutes=config.timeout_minutes) if config.timeout_minutes else None
        if timeout and dist.is_initialized():
            logger.warning("timeout_minutes does not apply to the process group, which was started before this run")
        if not dist.is_initialized():
            os.environ.update(launcher_variables(os.environ))
        # Without cpu=True, processes launched on a CPU would each train alone.
        state = PartialState(cpu=cpu, timeout=timeout)
        self.device = torch.device("cpu") if cpu else state.device
        if self.precision == "fp8" and (reason := why_no_fp8(self.device)):
            raise ValueError(f"precision cannot be fp8: {reason}")
        self.index, self.count = state.process_index, state.num_processes
        self.sharded = _launched("ACCELERATE_USE_FSDP") in ("1", "true")
        self.reshards = _launched("FSDP_RESHARD_AFTER_FORWARD") != "false"
        if self.sharded and not dist.is_initialized():
            dist.init_process_group("gloo" if cpu else "nccl", store=dist.HashStore(), rank=0, world_size=1)
        if config.shard_size and not self.sharded:
            raise ValueError("shard_size is for FSDP2; launch with it, or set shard_size=null")
        self.shard_size = (config.shard_size or self.count) if self.sharded else 1
        if self.count % self.shard_size:
            raise ValueError(f"shard_size ({self.shard_size}) must divide the number of processes ({self.count})")
        if self.count > 1:  # The threads that save must neither use the GPU nor come between training's collectives.
            self._background = dist.new_group(timeout=timeout, backend="gloo" if "nccl" in dist.get_backend() else None)

        self.team_size, self.team = config.context_parallel, None
        self.teams, rest = divmod(self.count, self.team_size)
        if rest:
            raise ValueError(f"context_parallel ({self.team_size}) must divide the number of processes ({self.count})")
        if self.team_size > 1:  # A team's processes are neighbours, and so on one node if they fit.
            self.team = dist.new_subgroups(self.team_size, timeout=timeout)[0]
        share = math.ceil(config.batch_size / self.teams)
        self.micro_batch_size = min(config.micro_batch_size or share, share)

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def share_weights(self, model: nn.Module) -> None:
        """Give every process the first one's."""
        for tensor in (*model.parameters(), *model.buffers()) if self.count > 1 else ():
            dist.broadcast(values := tensor.detach().contiguous(), 0)
            tensor.detach().copy_(values)

    def wrap(self, model: nn.Module, has_unused: bool = False) -> nn.Module:
        """The module to call in a training step."""
        if self.count == 1 or self.sharded:
            return model
        return DistributedDataParallel(
            model, gradient_as_bucket_view=True, find_unused_parameters=has_unused, init_sync=False
        )

    def deal(self, numbers: Sequence[int]) -> list[tuple[Sequence[int], float]]:
        """This team's micro-batches of at most `micro_batch_size`, each with its share of the whole.

        Every team gets equally many, since their calls are collective. One that runs out repeats a sequence, with
        a share of zero.
        """
        own, size = numbers[self.index // self.team_size :: self.teams], self.micro_batch_size
        batches = [own[start : start + size] for start in range(0, len(numbers[:: self.teams]), size)]
        return [(batch or numbers[:1], len(batch) / len(numbers)) for batch in batches]

    def gather(self, values: Tensor) -> Tensor:
        """Every process's values, stacked."""
        if self.count == 1:
            return values[None]
        parts = [torch.empty_like(values) for _ in range(self.count)]
        dist.all_gather(parts, values)
        return torch.stack(parts)

    def most(self, *values: int) -> list[int]:
        """The largest that any process has of each."""
        if self.count == 1:
            return list(values)
        return self.gather(torch.tensor(values, dtype=torch.long, device=self.device)).amax(0).tolist()

    def check_all(self, holds: bool, message: str) -> None:
        if not self.gather(torch.tensor([int(holds)], device=self.device)).all():
            raise ValueError(message)

    def check_shared(self, path: Path) -> None:
        """Every process must come to see what the first one does."""
        deadline = time.monotonic() + SECONDS_TO_APPEAR
        while not (seen := path.exists()) and time.monotonic() < deadline:
            for folder in reversed(path.absolute().parents):
                with contextlib.suppress(OSError), os.scandir(folder):  # Opening a folder makes NFS ask anew.
                    pass
            time.sleep(0.2)
        self.check_all(seen, f"every node must see {path}; share the output folder")

    def on_main(self, function: Callable[[], T]) -> T:
        """Run on the first process only. All wait for it, and get its result or its error."""
        if self.count == 1:
            return function()
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = function()
            except (ValueError, OSError, FloatingPointError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def in_background(self, function: Callable[[], T]) -> list[T]:
        """For a thread beside the training: run on every process, and get all their results or the first error."""
        if self.count == 1:
            return [function()]
        outcomes: list[Any] = [None] * self.count
        try:
            outcome: Any = function()
        except Exception as error:  # The others wait, whatever it is.
            outcome = error
        dist.all_gather_object(outcomes, outcome, self._background)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def leave(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()
