"""What test_parallel.py runs on two processes, in one launch. Each leaves its findings in rank-N.json."""

import dataclasses
import gc
import hashlib
import itertools
import json
import math
import os
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils.launch import prepare_multi_gpu_env
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from fla.data import shards
from fla.train import Trainer, load_config, moments
from fla.train.origin import Origin
from fla.train.parallel import Processes
from fla.train.sharding import Parked, shard, whole
from tests.train.common import (
    HYBRID,
    MODEL_TYPES,
    ROOT,
    foreign_config,
    free_port,
    held_out,
    model_config,
    small_config,
)

# Odd sizes: the processes get unequal shares of a batch and of the held-out part, and one of them runs out.
UNEVEN = {"batch_size": 3, "micro_batch_size": 1, "eval_tokens": 96, "eval_every": 10}
RUNS = {
    "kda": small_config(steps=20, warmup_steps=4, **UNEVEN),
    "hybrid": small_config(
        HYBRID | {"model_type": "gated_deltanet", "tie_word_embeddings": True, "fuse_linear_cross_entropy": True},
        gradient_checkpointing=True,
        eval_every=2,
    ),
    # Unclipped: FSDP adds up the norm in another order, and bf16 would magnify that last bit in the weights.
    "bf16": small_config(HYBRID, steps=3, precision="bf16", max_grad_norm=None),
    "qwen": foreign_config("qwen3_5_text", {"tie_word_embeddings": True}, steps=3, batch_size=3, eval_tokens=70),
    "experts": foreign_config("kimi_linear", steps=3, batch_size=3, micro_batch_size=1, eval_tokens=70),
    "muon": small_config(steps=3, optimizer="muon"),
}
DEEP = {
    "kda": small_config({"num_hidden_layers": 6}),
    "llama": foreign_config("llama", {"num_hidden_layers": 6}),
    "gpt2": foreign_config("gpt2", {"num_hidden_layers": 6}),
}
MOVED = small_config(steps=9, warmup_steps=2, output="moved")
CONTINUED = dataclasses.replace(small_config(steps=2), model={}, init_from="parent/final")


def launcher_environment(name):
    """What `accelerate launch` adds to the environment, given one of the shipped files."""
    arguments = ["--config_file", f"{ROOT}/configs/accelerate/{name}.yaml", "--main_process_port", str(free_port())]
    args = _validate_launch_command(launch_command_parser().parse_args([*arguments, "unused.py"]))[0]
    return dict(prepare_multi_gpu_env(args).items() - os.environ.items())


def train(config, stop=None):
    trainer = Trainer(config)
    for line in trainer.run():
        if line["step"] + 1 == stop and trainer.processes.index == trainer.processes.count - 1:
            trainer.stop()
    return trainer


def samples_seen(count):
    """The numbered samples that this process trains on in one epoch."""
    batch_size = 4 if count == 64 else 5
    keys = {"seq_len": 8, "eval_tokens": 8, "batch_size": batch_size, "steps": count // batch_size}
    trainer, seen = Trainer(small_config(data=f"samples-{count}.jsonl", **keys)), []

    def record(model, args, kwargs):
        if model.training:
            seen.extend(int(bytes(row[1:])) for row in kwargs["input_ids"].view(-1, 8).tolist())

    trainer.model.register_forward_pre_hook(record, with_kwargs=True)
    held = trainer.mix.pack(held_out(trainer)).input_ids[0, 1:].tolist()
    return {"steps": len(list(trainer.run())), "seen": seen, "held_out": [int(bytes(held))]}


def losses_cast_to_bf16():
    """Three steps of a model whose parameters are bf16."""
    trainer = Trainer(small_config(precision="bf16"))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(trainer.model.config).bfloat16()
    if trainer.processes.sharded:
        shard(model, list(model.model.layers), trainer.device, True, Parked())
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    ids = torch.arange(32)[None] % 4
    for _ in range(3):
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def initial_weights(model_type, meta):
    """Each parameter's mean and spread, after a plain build or one that starts sharded on the meta device."""
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_heads": 256, "head_dim": 4, "vocab_size": 100}
    config = AutoConfig.for_model(model_type, **sizes)
    with torch.device("meta" if meta else "cpu"):
        model = AutoModelForCausalLM.from_config(config)
    if meta:
        if dist.is_initialized():
            for module in (*model.model.layers, model):
                fully_shard(module)
        model.to_empty(device="cpu")
        for parameter in model.parameters():
            torch.nn.init.constant_(parameter, math.nan)
        model.init_weights()
    tensors = {name: whole(parameter.detach()) for name, parameter in model.named_parameters()}
    return {name: [tensor.mean().item(), tensor.std().item()] for name, tensor in tensors.items()}


def most_whole_at_once(config):
    """The largest share of the weights that this process holds whole while a Trainer is built, and their digest."""
    parameters, sizes = [], [0]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            storages = {storage for reference in parameters if (storage := reference()) is not None}
            sizes.append(sum(storage.nbytes() for storage in storages if storage.device.type != "meta"))
            return op(*args, **kwargs or {})

    def note(module, name, parameter):
        if not isinstance(parameter, DTensor):
            parameters.append(weakref.ref(parameter.untyped_storage()))

    with register_module_parameter_registration_hook(note), Watch():
        processes = Processes(config)
        model = Origin(config).build_model(model_config(config.model), processes)
    digest = hashlib.sha256(
        b"".join(whole(x).detach().numpy().tobytes() for x in [*model.parameters(), *model.buffers()])
    )
    return max(sizes) / (4 * model.num_parameters()), digest.hexdigest()


def train_with_a_late_folder(tries):
    """As on NFS, the second process is at first told that the output does not exist."""
    exists, asked = Path.exists, itertools.count()

    def stale(path):
        return exists(path) and not (dist.get_rank() and "late" in str(path) and next(asked) < tries)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "exists", stale)
        if tries == math.inf:
            patch.setattr("fla.train.parallel.SECONDS_TO_APPEAR", 0.1)
        try:
            return train(small_config(steps=1, output=f"late-{tries}")).step
        except ValueError as error:
            return str(error)


def gathered_dtypes(config):
    """Of the parameters as a bf16 run's first block reads them, and of the gradients that the processes reduce."""
    trainer, found = Trainer(dataclasses.replace(config, precision="bf16", steps=1, output=None)), {"reduced": []}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "reduce_scatter" in str(op):
                found["reduced"].append(str(args[0].dtype))
            return op(*args, **kwargs or {})

    def note(block, args):
        found.update({name: str(parameter.dtype) for name, parameter in block.named_parameters()})

    for block in trainer.model.model.layers:
        block.register_forward_pre_hook(note)
    with Watch():
        list(trainer.run())
    return found


def train_with_a_full_disk():
    """The second process cannot write its part of the second checkpoint. Returns the error and the last step."""
    write = moments.Staged.write

    def failing(staged, folder):
        if dist.get_rank() and "step-00000004" in folder.name:
            raise OSError("No space left on device")
        return write(staged, folder)

    trainer = Trainer(small_config(steps=20, save_every=2, keep_checkpoints=1, output="full"))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError) as caught:
        patch.setattr(moments.Staged, "write", failing)
        list(trainer.run())
    return str(caught.value), trainer.step


def main():
    shards.SHARD_TOKENS = 9 * 8
    Processes(small_config(timeout_minutes=45))
    found = {"sharded": {}, "timeout": dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.seconds}
    for mode in ("ddp", "fsdp"):
        os.environ.update(launcher_environment(mode))
        train(dataclasses.replace(CONTINUED, output=f"{mode}-continued"))
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("parent/final"))
        model.lm_head.weight.data.fill_(dist.get_rank() + 1)
        processes = Processes(small_config())
        Origin(small_config()).build_model(model.config, processes, model)
        found[f"{mode} starts from"] = whole(model.lm_head.weight.detach()).unique().tolist()
        for name, config in RUNS.items():
            os.environ["FSDP_RESHARD_AFTER_FORWARD"] = str(name != "hybrid")
            trainer = train(dataclasses.replace(config, output=f"{mode}-{name}"))
        found[f"{mode} wrappers left"] = sum(type(x) is DistributedDataParallel for x in gc.get_objects())
        found["sharded"][mode] = sorted({isinstance(parameter, DTensor) for parameter in trainer.model.parameters()})
        found[f"moved to {mode}"] = [Trainer(MOVED).step, train(MOVED, stop=4 if mode == "ddp" else 6).step]
    found["whole at once"] = {name: most_whole_at_once(config) for name, config in DEEP.items()}
    for name, first, second in (("qwen", 1, None), ("muon", None, 1)):
        config = dataclasses.replace(RUNS[name], output=f"replicated-{name}")
        assert train(dataclasses.replace(config, shard_size=first), stop=2).step == 2
        train(dataclasses.replace(config, shard_size=second))
    train(load_config(fork_from="moved/checkpoints/step-00000004", output="forked"))
    found["dtypes"] = {name: gathered_dtypes(RUNS[name]) for name in ("bf16", "qwen", "experts")}
    found["failed save"] = train_with_a_full_disk()
    for name in ("qwen", "muon"):
        train(config := dataclasses.replace(RUNS[name], output=f"resumed-{name}"), stop=2)
        train(config)
    found["late folder"] = [train_with_a_late_folder(tries) for tries in (3, math.inf)]
    found["cast"] = losses_cast_to_bf16()
    found["meta"] = {model_type: initial_weights(model_type, meta=True) for model_type in MODEL_TYPES}
    found["samples"] = {count: samples_seen(count) for count in (64, 15)}
    try:
        Trainer(dataclasses.replace(MOVED, seed=1))
    except FileExistsError as error:
        found["refusal"] = str(error)
    Path(f"rank-{dist.get_rank()}.json").write_text(json.dumps(found | {"world": dist.get_world_size()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
