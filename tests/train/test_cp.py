"""`context_parallel` on four real processes, against one. Where there is a GPU, they all use it."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from accelerate import PartialState
from safetensors.torch import load_file

from fla.train import Trainer
from tests.ranks import LENGTHY, on_ranks, with_ranks
from tests.train.common import HYBRID, foreign_config, small_config, write_documents
from tests.train.ranks import train
from tests.train.test_parallel import assert_close

pytestmark = with_ranks(4)
MODEL = HYBRID | {"impl": None}
# One team runs out of sequences, and the last held-out sequence has too few tokens to share.
UNEVEN = {"seq_len": 20, "batch_size": 3, "micro_batch_size": 1, "eval_tokens": 70, "eval_every": 2}


def join(group, folder, monkeypatch, mode="ddp"):
    """Set what a launcher would."""
    monkeypatch.chdir(folder)
    rank, size = str(group.rank()), str(group.size())
    launched = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "OMP_NUM_THREADS": "1"}
    for name, value in (launched | {"MASTER_ADDR": "127.0.0.1", "ACCELERATE_USE_FSDP": str(mode == "fsdp")}).items():
        monkeypatch.setenv(name, value)
    PartialState._reset_state()


@on_ranks
def train_on_ranks(group, folder, config, mode, monkeypatch, steps=None):
    """`steps` are those to begin and to end with."""
    join(group, folder, monkeypatch, mode)
    trainer, (first, last) = Trainer(config), steps or (0, config.steps)
    assert (trainer.step, trainer.processes.count, trainer.processes.sharded) == (first, 4, mode == "fsdp")
    for line in trainer.run():
        if line["step"] + 1 == last:
            trainer.stop()
    assert trainer.step == last


def assert_trains_as_one_process(group, config, mode, size, tolerance=1e-4):
    shared = dataclasses.replace(config, context_parallel=size, output="shared")
    train_on_ranks(group, folder=Path.cwd(), config=shared, mode=mode)
    one = train(dataclasses.replace(config, compile=False))
    assert_close("shared", one.folder, tolerance)
    return one


@pytest.mark.parametrize(
    ("mode", "size"),
    [("ddp", 2), *(pytest.param(*case, marks=LENGTHY) for case in [("ddp", 4), ("fsdp", 2), ("fsdp", 4)])],
)
def test_the_losses_and_weights_are_those_of_one_process(group, mode, size):
    config = small_config(MODEL, steps=2, eval_data=write_documents("short.jsonl", ["twenty letters, then"]), **UNEVEN)
    one = assert_trains_as_one_process(group, config, mode, size)
    assert one.mix.parts[1].held_out_tokens % 20 == 1
    weights = (load_file(Path(folder, "final/model.safetensors")) for folder in ("shared", one.folder))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-3)
    ours, theirs = (
        json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[0]) for folder in ("shared", one.folder)
    )
    assert 4 * ours["tflops"] / ours["tokens_per_second"] == pytest.approx(
        theirs["tflops"] / theirs["tokens_per_second"]
    )


@pytest.mark.parametrize("mode", [pytest.param(mode, marks=LENGTHY) for mode in ("ddp", "fsdp")])
def test_in_bf16_with_checkpointing(group, mode):
    model = MODEL | {"model_type": "gated_deltanet"}
    assert_trains_as_one_process(
        group, small_config(model, precision="bf16", gradient_checkpointing=True), mode, 4, 0.02
    )


@pytest.mark.slow
def test_compiled(group):
    assert_trains_as_one_process(group, small_config(MODEL, compile=True, gradient_checkpointing=True), "ddp", 2)


@pytest.mark.parametrize("mode", [pytest.param("ddp", marks=LENGTHY), "fsdp"])
def test_a_run_resumes_with_another_context_parallel(group, mode):
    config = small_config({"impl": None}, steps=7, warmup_steps=2, output="moved")
    train(config, stop=2)
    for size, steps in (4, (2, 4)), (2, (4, 6)):
        moved = dataclasses.replace(config, context_parallel=size)
        train_on_ranks(group, folder=Path.cwd(), config=moved, mode=mode, steps=steps)
    assert train(config).step == 7
    assert_close("moved", train(dataclasses.replace(config, output="unbroken")).folder)


def activation_bytes(config):
    """What the first step's forward keeps for its backward, but the weights."""
    trainer, sizes = Trainer(config), {}

    def note(x):
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        next(steps := trainer.run())
    steps.close()
    weights = {parameter.untyped_storage().data_ptr() for parameter in trainer.model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)


@on_ranks
def assert_keeps_its_share(group, folder, config, whole, monkeypatch):
    join(group, folder, monkeypatch)
    assert activation_bytes(config) == pytest.approx(whole / config.context_parallel, rel=0.05)


def test_activations_fall_in_proportion(group):
    data = write_documents("long.jsonl", ["".join(f"{n} " for n in range(9000))])
    config = small_config({"impl": None}, data=data, seq_len=2048, batch_size=1, eval_tokens=16)
    whole = activation_bytes(config)
    for size in 2, 4:
        shared = dataclasses.replace(config, context_parallel=size, output=f"shared-{size}")
        assert_keeps_its_share(group, folder=Path.cwd(), config=shared, whole=whole)


@on_ranks
def assert_refused(group, folder, config, message, monkeypatch):
    join(group, folder, monkeypatch)
    with pytest.raises(ValueError, match=message):
        Trainer(config)


def test_every_process_refuses_what_cannot_be_shared(group):
    for message, keys in {
        r"context_parallel \(3\) must divide the number of processes \(4\)": {"context_parallel": 3, "seq_len": 33},
        r"leaves a process 2 of seq_len's tokens, and the convolution's width \(4\)": {
            "context_parallel": 4,
            "seq_len": 8,
        },
    }.items():
        assert_refused(group, folder=Path.cwd(), config=small_config(**keys), message=message)
    assert not Path("runs").exists()
    with pytest.raises(ValueError, match=r"context_parallel \(3\) must divide seq_len \(32\)"):
        small_config(context_parallel=3)
    with pytest.raises(ValueError, match="context_parallel must be at least 1"):
        small_config(context_parallel=0)
    with pytest.raises(ValueError, match=r"must divide the number of processes \(1\)"):
        Trainer(small_config(context_parallel=2))


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("qwen3_5_text", "ddp"),
        *(pytest.param(*x, marks=LENGTHY) for x in [("qwen3_5_text", "fsdp"), ("kimi_linear", "ddp")]),
    ],
)
def test_a_patched_model(group, family, mode):
    assert_trains_as_one_process(group, foreign_config(family, steps=2, **UNEVEN), mode, 2)
