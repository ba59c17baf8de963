"""The model that a run starts from: new, loaded from a folder, or the caller's."""

import contextlib
from typing import Any

import torch
from transformers import PreTrainedConfig

from fla.models.contract import drive
from fla.models.contract.loading import load_model, new_model, with_fused_mixers
from fla.train.config import TrainConfig
from fla.train.parallel import Processes
from fla.train.sharding import Parked, shard


def build_model(model_config: PreTrainedConfig, config: TrainConfig, processes: Processes, model: Any = None) -> Any:
    """In float32, on the device, and under FSDP2 in shards.

    New weights depend on the seed and the kind of device, not on the processes.
    """
    torch.manual_seed(config.seed)
    parked = Parked()
    if model is not None:
        model.float()
    elif config.init_from is not None:
        model = load_model(config.init_from, config=model_config, dtype=torch.float32)
    else:
        with processes.device, parked.building() if processes.sharded else contextlib.nullcontext():
            model = new_model(model_config)
    with_fused_mixers(model, config.model.get("impl"))
    if config.gradient_checkpointing:
        drive(model).checkpoint_blocks()
    if processes.sharded:  # Not through accelerate, which skips FSDP on a CPU: this way a CPU tests what a GPU runs.
        shard(model, drive(model).blocks("FSDP2"), processes.device, processes.reshards, parked)
        return model
    return model.to(processes.device)
