"""`precision: fp8`. On a CPU, Triton's interpreter runs its kernels."""

import dataclasses

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from fla.modules import fp8
from fla.train import Trainer
from tests.train.common import column, foreign_config, read_metrics, run, small_config
from tests.train.test_graphs import RUNS, allow_graphs


def assert_close_to_bf16(lines, config):
    wanted = list(Trainer(dataclasses.replace(config, precision="bf16", compile=False, output=None)).run())
    assert column(lines, "loss") != column(wanted, "loss")
    assert column(lines, "loss") == pytest.approx(column(wanted, "loss"), rel=0.01)
    assert column(lines, "grad_norm") == pytest.approx(column(wanted, "grad_norm"), rel=0.1)
    assert lines[-1]["eval_loss"] == pytest.approx(wanted[-1]["eval_loss"], rel=0.01)


@pytest.mark.parametrize(
    ("name", "cuda_graphs"),
    [
        ("llama", True),
        ("llama", False),
        *(
            pytest.param(name, True, marks=pytest.mark.gpu)
            for name in ("kda", "checkpointed", "qwen", "compiled", "recomputed")
        ),
    ],
)
def test_it_trains_as_bf16_does_and_leaves_a_plain_model(monkeypatch, name, cuda_graphs):
    allow_graphs(monkeypatch)
    config = dataclasses.replace(RUNS[name], precision="fp8", cuda_graphs=cuda_graphs, steps=4, batch_size=3)
    assert_close_to_bf16(list((trainer := Trainer(config)).run()), config)
    assert {type(x) for x in trainer.model.modules() if isinstance(x, nn.Linear)} == {nn.Linear}
    saved = AutoModelForCausalLM.from_pretrained(trainer.folder / "final").to(trainer.device)
    torch.testing.assert_close(saved.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)


def test_it_resumes():
    config = dataclasses.replace(RUNS["llama"], precision="fp8", steps=4, batch_size=2, save_every=2, output="out")
    assert (run(config, until=3), run(config)) == ([1, 2, 3], [3, 4])
    assert_close_to_bf16(read_metrics("out"), config)


def test_a_cpu_is_refused_by_name(on_cpu, monkeypatch):
    monkeypatch.setattr(fp8.load_kernels(), "INTERPRETED", False)
    with pytest.raises(ValueError, match=r"precision cannot be fp8: .*sm_89.* on the CPU"):
        Trainer(small_config(precision="fp8"))


def test_the_model_is_plain_until_the_run_begins():
    trainer = Trainer(dataclasses.replace(RUNS["llama"], precision="fp8"))
    assert {type(x) for x in trainer.model.modules() if isinstance(x, nn.Linear)} == {nn.Linear}


def test_experts_are_refused():
    with pytest.raises(ValueError, match="is an expert's"):
        Trainer(foreign_config("mixtral", precision="fp8"))
