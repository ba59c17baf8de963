"""The optimizer's state through `torch.distributed.checkpoint`: each process writes and reads only its own shards.

Its safetensors storage is used, since the default one unpickles what it loads.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.checkpoint import (
    DefaultLoadPlanner,
    DefaultSavePlanner,
    HuggingFaceStorageReader,
    HuggingFaceStorageWriter,
    WriteItem,
)

from fla.train.optim import Optimizers
from fla.train.parallel import Processes

FOLDER = "optimizer"
_FILE_BYTES = 2**27  # The writer builds a whole file in memory, and the training thread may have to wait for that.


def dealt(tensors: Mapping[str, Tensor], hands: int) -> dict[str, int]:
    """Which of so many writers gets each tensor, so that all have about as much."""
    loads, owners = [0] * hands, {}
    for name in sorted(tensors, key=lambda name: -tensors[name].numel()):
        owners[name] = owner = loads.index(min(loads))
        loads[owner] += tensors[name].numel()
    return owners


class Staged(DefaultSavePlanner):
    """This process's shards, copied to the host. Processes that hold the same shards take turns.

    `dcp.async_save` plans in its thread, which asks CUDA about each tensor. That must not happen while a graph is being
    captured, so the plan is made here, and `write` touches only the host.
    """

    def __init__(self, optimizers: Optimizers, processes: Processes) -> None:
        super().__init__(flatten_state_dict=False)
        tensors, self._rank = _named(optimizers), processes.index
        owners, own = dealt(tensors, processes.count // processes.shard_size), processes.index // processes.shard_size
        self.set_up_planner({name: tensor for name, tensor in tensors.items() if owners[name] == own})
        self._copies: dict[str, Tensor] = {}
        self._files: dict[str, int] = {}
        size = 0
        for item in self.create_local_plan().items:
            if (shard := torch.as_tensor(super().resolve_data(item))).numel():
                self._copies[item.index.fqn], self._files[item.index.fqn] = on_host(shard), 1 + size // _FILE_BYTES
                size += shard.nbytes
        self.state_dict = {}

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self._copies[write_item.index.fqn]

    def write(self, checkpoint: Path) -> set[str]:
        """Returns the names of this process's files in the checkpoint."""
        writer = HuggingFaceStorageWriter(str(checkpoint / FOLDER), self._files, save_distributed=True)
        writer.per_thread_copy_ahead = 0  # Otherwise it synchronizes a CUDA stream.
        plan = dataclasses.replace(self.plan, items=[x for x in self.plan.items if x.index.fqn in self._copies])
        plan = writer.prepare_global_plan([writer.prepare_local_plan(plan)] * (self._rank + 1))[-1]
        return {f"{FOLDER}/{result.storage_data.relative_path}" for result in writer.write_data(plan, self).wait()}


def load(checkpoint: Path, optimizers: Optimizers) -> None:
    """In place, whatever the shards were that the checkpoint was written from."""
    reader, planner = HuggingFaceStorageReader(str(checkpoint / FOLDER)), DefaultLoadPlanner(flatten_state_dict=False)
    reader.set_up_storage_reader(metadata := reader.read_metadata(), True)
    planner.set_up_planner(_named(optimizers), metadata)
    reader.read_data(planner.create_local_plan(), planner).wait()


def on_host(tensor: Tensor) -> Tensor:
    """A copy even on a CPU, where training goes on with the original."""
    return tensor.detach().to("cpu", copy=True).contiguous()


def _named(optimizers: Optimizers) -> dict[str, Tensor]:
    return {f"{kind}.{name}": x for kind, own in optimizers.moments().items() for name, x in own.items() if x.numel()}
