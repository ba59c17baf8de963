import json
import math
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from fla.train import Trainer, load_config
from fla.train.optim import learning_rate_at
from fla.train.output import save_final
from fla.train.tokenizer import byte_tokenizer
from tests.models.common import tiny_model, tokens

MODEL_TYPES = ["kda", "gated_deltanet"]


def column(lines, name):
    return [line[name] for line in lines]


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_run_learns_and_writes_a_line_a_step(make_config, model_type):
    trainer = Trainer(make_config({"model_type": model_type}, steps=25, eval_every=10))
    lines = list(trainer.run())
    assert list(map(json.loads, (trainer.folder / "metrics.jsonl").read_text().splitlines())) == lines
    assert column(lines, "step") == list(range(1, 26))
    assert [line["step"] for line in lines if "eval_loss" in line] == [10, 20, 25]
    assert lines[0]["loss"] == pytest.approx(math.log(257), abs=0.1)
    assert lines[-1]["eval_loss"] < 3

    held_out = torch.tensor(trainer.eval_data.tolist(), device=trainer.device)
    assert lines[-1]["eval_loss"] == pytest.approx(trainer.model(held_out, labels=held_out).loss.item(), rel=1e-5)


def test_uneven_micro_batches_change_nothing(make_config):
    whole, pieces = (list(Trainer(make_config(micro_batch_size=size)).run()) for size in (None, 3))
    for name in ("loss", "grad_norm"):
        assert column(pieces, name) == pytest.approx(column(whole, name), rel=1e-4)


def test_the_saved_config_repeats_the_run_in_a_new_folder(make_config):
    first = Trainer(make_config(seed=5, learning_rate=1e-5))
    losses = column(first.run(), "loss")
    second = Trainer(load_config(first.folder / "config.yaml"))
    assert column(second.run(), "loss") == pytest.approx(losses, rel=1e-6)
    assert (first.folder, second.folder) == (Path("runs/kda-1"), Path("runs/kda-2"))


def test_a_model_trained_on_the_kernels_loads_for_a_cpu(tmp_path):
    model, ids = tiny_model("kda", "cpu", impl="fused"), tokens("cpu", 1, 9)
    save_final(tmp_path, model, byte_tokenizer())
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    assert (model.config.impl, loaded.config.impl) == ("fused", None)
    assert loaded.config.architectures == ["KDAForCausalLM"]
    torch.testing.assert_close(loaded(ids).logits, tiny_model("kda", "cpu")(ids).logits)


def test_a_used_folder_is_refused(make_config, tmp_path):
    (tmp_path / "out").mkdir()
    Trainer(make_config(output="out"))
    with pytest.raises(FileExistsError, match="another --output"):
        Trainer(make_config(output="out", seed=1))
    assert load_config(tmp_path / "out/config.yaml").seed == 0


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_weight_decay_spares_the_decay_parameters_and_norms(make_config, model_type):
    trainer = Trainer(make_config({"model_type": model_type}, weight_decay=0.1, learning_rate=0.5))
    with torch.no_grad():
        for parameter in trainer.model.parameters():
            parameter.fill_(1)
            parameter.grad = torch.zeros_like(parameter)
    trainer.optimizer.step()
    for name, parameter in trainer.model.named_parameters():
        spared = name.endswith(("A_log", "bias", "norm.weight"))
        torch.testing.assert_close(parameter, torch.full_like(parameter, 1 if spared else 0.95), msg=name)


@pytest.mark.parametrize("limit", [0.01, None])
def test_gradients_are_clipped(make_config, limit):
    trainer = Trainer(make_config(steps=1, max_grad_norm=limit))
    (line,) = trainer.run()
    # After one step Adam's first moment is (1 - beta1) times the gradient that it was given.
    moments = torch.cat([state["exp_avg"].flatten() for state in trainer.optimizer.state.values()])
    assert line["grad_norm"] > 0.1
    assert moments.norm().item() / 0.1 == pytest.approx(limit or line["grad_norm"], rel=1e-3)


def test_schedule(make_config):
    config = make_config(steps=20, warmup_fraction=0.2, learning_rate=1, final_lr_fraction=0.1)
    assert [learning_rate_at(step, config) for step in (1, 2, 4, 12, 20)] == pytest.approx([0.25, 0.5, 1, 0.55, 0.1])


def test_a_non_finite_loss_stops_the_run(make_config):
    trainer = Trainer(make_config())
    steps = trainer.run()
    next(steps)
    trainer.model.lm_head.weight.data.fill_(math.nan)
    with pytest.raises(FloatingPointError, match="loss is nan at step 2"):
        next(steps)
    assert len((trainer.folder / "metrics.jsonl").read_text().splitlines()) == 1
    assert not (trainer.folder / "final").exists()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("ACCELERATE_MIXED_PRECISION", "fp16", "set to fp16"),
        ("ACCELERATE_USE_FSDP", "true", "FSDP"),
        ("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "2", "micro_batch_size"),
    ],
)
def test_launcher_settings_that_would_not_apply_are_refused(make_config, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=message):
        Trainer(make_config())
    assert not Path("runs").exists()
