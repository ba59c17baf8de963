"""Checkpoints that are written while training goes on."""

import dataclasses
import shutil
import threading
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from fla.train import Trainer, moments, saver
from tests.train.common import column, foreign_config, model_config, read_metrics, run, small_config
from tests.train.test_resume import assert_same_run, checkpoints


@pytest.fixture
def gate(monkeypatch):
    """No tensor is written until it is set."""
    event, save = threading.Event(), saver.save_file
    monkeypatch.setattr(saver, "save_file", lambda *args, **keys: event.wait(60) and save(*args, **keys))
    yield event
    event.set()


def test_training_goes_on_during_a_save_which_holds_the_state_of_its_step(on_cpu, gate, monkeypatch):
    monkeypatch.setattr(moments, "_FILE_BYTES", 50_000)
    trainer = Trainer(config := small_config(steps=6, save_every=3, output="out"))
    steps = trainer.run()
    assert column([next(steps) for _ in range(5)], "step") == [1, 2, 3, 4, 5]
    assert checkpoints("out") == ["step-00000003.partial"]
    shutil.copytree("out", "killed")
    gate.set()
    trainer.wait_for_checkpoint()
    assert len(list(Path("out/checkpoints/step-00000003/optimizer").iterdir())) > 2
    shutil.copytree("out", "saved")
    list(steps)
    for name, first in (("killed", 1), ("saved", 4)):
        assert run(dataclasses.replace(config, output=name))[0] == first
        assert_same_run(name, "out")


def test_the_thread_asks_cuda_nothing(on_cpu, monkeypatch):
    """A CUDA call from another thread can spoil a graph that is being captured."""
    trainer, calls = Trainer(small_config(steps=1)), []

    def note(name, result):
        return lambda *args, **keys: calls.append(name) if threading.current_thread() != main else result

    main, available = threading.current_thread(), torch.cuda.is_available
    monkeypatch.setattr(torch.cuda, "is_available", lambda: threading.current_thread() != main or available())
    monkeypatch.setattr(torch.Tensor, "is_pinned", note("is_pinned", False))
    for name in ("current_stream", "synchronize", "Stream"):
        monkeypatch.setattr(torch.cuda, name, note(name, None))
    list(trainer.run())
    assert calls == [] and checkpoints(trainer.folder) == ["step-00000001"]


def test_a_failed_save_stops_the_run_at_the_next_step(on_cpu, monkeypatch):
    def fail(*args):
        raise OSError("No space left on device")

    monkeypatch.setattr(moments.Staged, "write", fail)
    trainer = Trainer(small_config(steps=9, save_every=3, output="out"))
    with pytest.raises(OSError, match="step-00000003 could not be written: No space"):
        for _ in trainer.run():
            for thread in (x for x in threading.enumerate() if x.name.startswith("checkpoint")):
                thread.join()
    assert (trainer.step, checkpoints("out")) == (4, [])


@pytest.mark.gpu
def test_graphs_are_captured_and_replayed_during_saves():
    sizes = {"impl": "fused", "hidden_size": 128, "num_hidden_layers": 2, "head_dim": 64, "vocab_size": 50_000}
    config = small_config(sizes, precision="bf16", steps=6, save_every=1, cuda_graphs=True, output="out")
    assert run(config, until=4) + run(config) == [1, 2, 3, 4, 5, 6]
    run(dataclasses.replace(config, save_every=None, output="unbroken"))
    assert column(read_metrics("out"), "loss") == pytest.approx(column(read_metrics("unbroken"), "loss"), rel=1e-3)


def test_a_scalar_parameter_resumes(on_cpu):
    def finish(output, stops):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(model_config(foreign_config("llama").model))
        model.gain = torch.nn.Parameter(torch.tensor(1.0))
        model.model.norm.register_forward_hook(lambda module, args, output: output * model.gain)
        trainer = Trainer(small_config(steps=3, output=output), model=model)
        if stops:
            trainer.stop()
        list(trainer.run())
        return model.gain.item()

    assert 1 != finish("out", stops=True) != finish("out", stops=False) == finish("unbroken", stops=False)
