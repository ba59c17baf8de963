"""The model that a run starts from: new, loaded from a folder, or the caller's."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import patch_environment
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from fla.layers.attention import Attention
from fla.models.config import DeltaConfig
from fla.models.decoder import DeltaBlock
from fla.models.patching import patch
from fla.models.patching.families import stock_mixer
from fla.train.config import TrainConfig
from fla.train.model import new_model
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
        model = load_on_host(config.init_from, model_config)
    else:
        with processes.device, parked.building() if processes.sharded else contextlib.nullcontext():
            model = new_model(model_config)
    with_fused_mixers(model, config.model.get("impl"))
    if config.gradient_checkpointing:
        # Newer releases of transformers warn of the older name.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    if processes.sharded:  # Not through accelerate, which skips FSDP on a CPU: this way a CPU tests what a GPU runs.
        shard(model, blocks_of(model, "FSDP2"), processes.device, processes.reshards, parked)
        return model
    return model.to(processes.device)


def with_fused_mixers(model: Any, impl: str | None = None) -> Any:
    """`fla.patch`, if the model has a mixer for it and is not patched yet."""
    is_due = any(stock_mixer(type(module)) and not hasattr(module, "fla_patch") for module in model.modules())
    return patch(model, impl=impl) if is_due else model


def load_on_host(name: str | Path, model_config: PreTrainedConfig, kind: Any = AutoModelForCausalLM) -> Any:
    name = str(Path(name).expanduser())
    # accelerate's launcher turns this on, and transformers then loads on only the first process of a node.
    with patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
        model, report = kind.from_pretrained(name, config=model_config, dtype=torch.float32, output_loading_info=True)
    if wrong := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        raise ValueError(f"the weights in {name} do not fit its config: {wrong[0]} is missing or has no place")
    return model


def blocks_of(model: Any, needed_by: str) -> list[nn.Module]:
    names = model._no_split_modules or ()

    def within(module: nn.Module) -> list[nn.Module]:
        if isinstance(module, GradientCheckpointingLayer) or type(module).__name__.removeprefix("FSDP") in names:
            return [module]
        return [block for child in module.children() for block in within(child)]

    if not (blocks := list(dict.fromkeys(within(model)))):
        raise ValueError(f"{needed_by} goes block by block: name {type(model).__name__}'s in its _no_split_modules")
    return blocks


def compile_blocks(model: Any) -> None:
    """One graph serves all of a kind, names stay as they are, and FSDP's hooks stay outside it.

    This comes after sharding, which gives each block a new class: only that class's `forward` does the checkpointing.
    """
    if torch.cuda.is_available():
        torch.cuda.init()  # Even for a run on the CPU the compiler would, and torch refuses that inside a checkpoint.
    for block in blocks_of(model, "compile"):
        # Our softmax attention runs each document alone, which a graph cannot: it would do every pair of tokens.
        part = block.mlp if isinstance(block, DeltaBlock) and isinstance(block.attn, Attention) else block
        # Another model's block may have parts that no graph can hold, such as a loop over its experts.
        part.forward = torch.compile(part.forward, fullgraph=isinstance(model.config, DeltaConfig))
