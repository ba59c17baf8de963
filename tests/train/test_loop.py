import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from fla.models.contract.flops import FlopCounter
from fla.train import TrainConfig, Trainer, load_config, usage
from fla.train.optim import Optimizers, learning_rate_at
from tests.train.common import HYBRID, MODEL_TYPES, ROOT, column, held_out, read_metrics, small_config


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_run_learns_and_reports_each_step(model_type):
    trainer = Trainer(small_config({"model_type": model_type}, steps=25, eval_every=10, peak_tflops=2))
    lines = list(trainer.run())
    assert list(map(json.loads, (trainer.folder / "metrics.jsonl").read_text().splitlines())) == lines
    assert column(lines, "step") == list(range(1, 26))
    assert [line["step"] for line in lines if "eval_loss" in line] == [10, 20, 25]
    assert lines[0]["loss"] == pytest.approx(math.log(257), abs=0.1)
    assert lines[-1]["eval_loss"] < 3
    per_token = FlopCounter(trainer.model)(np.array([0, 1]))
    assert lines[-1]["mfu"] == pytest.approx(per_token * lines[-1]["tokens_per_second"] / 2e12)
    assert 0 < lines[0]["peak_memory_gb"] <= lines[-1]["peak_memory_gb"] < 100
    assert (trainer.folder / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_losses_are_those_of_each_document_alone(model_type):
    trainer = Trainer(small_config(HYBRID | {"model_type": model_type, "initializer_range": 0.3}, steps=1))

    def loss_alone(numbers):
        ids, targets, offsets = trainer.mix.pack(numbers)
        assert len(offsets) > len(numbers) + 1
        documents = torch.tensor(ids, device=trainer.device).split(np.diff(offsets).tolist(), dim=1)
        logits = torch.cat([trainer.model(document).logits[0] for document in documents])
        return F.cross_entropy(logits, torch.tensor(targets[0], device=trainer.device)).item()

    before = loss_alone(trainer.mix.of_step(1, 4, 0))
    (line,) = trainer.run()
    assert line["loss"] == pytest.approx(before, rel=1e-5)
    assert line["eval_loss"] == pytest.approx(loss_alone(held_out(trainer)), rel=1e-5)


@pytest.mark.parametrize("keys", [{"micro_batch_size": 3}, {"gradient_checkpointing": True}], ids=str)
def test_ways_to_save_memory_change_nothing(keys):
    expected, trainer = list(Trainer(small_config(HYBRID)).run()), Trainer(small_config(HYBRID, **keys))
    calls = []
    trainer.model.model.layers[0].attn.register_forward_hook(lambda *_: calls.append(trainer.model.training))
    lines = list(trainer.run())
    assert sum(calls) == 2 * len(lines)
    for name in ("loss", "grad_norm"):
        assert column(lines, name) == pytest.approx(column(expected, name), rel=1e-4)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_run_saves_a_plain_model(backend, monkeypatch):
    torch.compiler.reset()
    graphs, compile = [], torch.compile

    def counted(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=counted, **options))
    model = HYBRID | {"num_hidden_layers": 3, "impl": None}
    plain, compiled = (
        Trainer(small_config(model, compile=flag, gradient_checkpointing=flag)) for flag in (False, True)
    )
    assert column(compiled.run(), "loss") == pytest.approx(column(plain.run(), "loss"), rel=1e-3)
    assert (
        len(graphs) == 2
    )  # One for both recurrent blocks whatever the documents, and one for the softmax block's MLP.
    for folder in ("final", "checkpoints/step-00000004"):
        assert load_file(compiled.folder / folder / "model.safetensors").keys() == plain.model.state_dict().keys()
        assert not any(
            AutoModelForCausalLM.from_pretrained(compiled.folder / folder, output_loading_info=True)[1].values()
        )


def test_the_saved_config_repeats_the_run_in_a_new_folder():
    first = Trainer(small_config(seed=5, learning_rate=1e-5))
    losses = column(first.run(), "loss")
    second = Trainer(load_config(first.folder / "config.yaml"))
    assert column(second.run(), "loss") == pytest.approx(losses, rel=1e-6)
    assert (first.folder, second.folder) == (Path("runs/kda-1"), Path("runs/kda-2"))


@pytest.mark.parametrize("tied", [False, True])
def test_the_final_model_is_the_trained_one_for_any_device(tied):
    trainer = Trainer(small_config({"tie_word_embeddings": tied}))
    list(trainer.run())
    loaded = AutoModelForCausalLM.from_pretrained(trainer.folder / "final")
    assert (trainer.model.config.impl, loaded.config.impl) == ("reference", None)
    assert (loaded.config.architectures, loaded.generation_config.pad_token_id) == (["KDAForCausalLM"], 256)
    assert (loaded.lm_head.weight is loaded.model.embeddings.weight) == tied
    torch.testing.assert_close(loaded.state_dict(), trainer.model.cpu().state_dict(), rtol=0, atol=0)


def test_init_from_starts_at_a_models_weights():
    first = Trainer(small_config(steps=20))
    trained = list(first.run())[-1]["eval_loss"]
    keys = {"init_from": str(first.folder / "final"), "data": "corpus.jsonl", "seq_len": 32, "precision": "float32"}
    (line,) = Trainer(TrainConfig(steps=1, learning_rate=1e-12, **keys)).run()
    assert line["eval_loss"] == pytest.approx(trained, rel=1e-3)

    with pytest.raises(ValueError, match=r"model\.hidden_size is 64, but .*final has 32"):
        Trainer(TrainConfig(model={"hidden_size": 64}, **keys))
    with pytest.raises(FileNotFoundError, match="subfolder final"):
        Trainer(TrainConfig(**keys | {"init_from": str(first.folder)}))
    config = first.folder / "final/config.json"
    config.write_text(config.read_text().replace('"num_hidden_layers": 1', '"num_hidden_layers": 2'))
    with pytest.raises(ValueError, match=r"model\.layers\.1\..* is missing"):
        Trainer(TrainConfig(**keys))


def test_init_from_a_folder_without_a_tokenizer_needs_one_that_fits():
    keys = {"init_from": str(ROOT / "tests/models/checkpoints/kda"), "data": "corpus.jsonl"}
    with pytest.raises(ValueError, match="--tokenizer"):
        Trainer(TrainConfig(**keys))
    with pytest.raises(ValueError, match=r"vocab_size is \d+, and the tokenizer has 257"):
        Trainer(TrainConfig(tokenizer="bytes", **keys))


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_weight_decay_spares_the_decay_parameters_and_norms(model_type):
    trainer = Trainer(small_config({"model_type": model_type}, weight_decay=0.1, learning_rate=0.5))
    with torch.no_grad():
        for parameter in trainer.model.parameters():
            parameter.fill_(1)
            parameter.grad = torch.zeros_like(parameter)
    trainer._optimizers.adamw.step()
    for name, parameter in trainer.model.named_parameters():
        spared = name.endswith(("A_log", "bias", "norm.weight"))
        torch.testing.assert_close(parameter, torch.full_like(parameter, 1 if spared else 0.95), msg=name)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_they_are_spared_whatever_their_shape(optimizer):
    shapes = {"A_log": (1, 1, 2, 1), "stacked_bias": (2, 3), "weight": (2, 3)}
    model = torch.nn.ParameterDict({name: torch.ones(shape) for name, shape in shapes.items()})
    model.get_output_embeddings = lambda: None
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    Optimizers(model, small_config(optimizer=optimizer, weight_decay=0.1)).step(0.5)
    means = {name: parameter.mean().item() for name, parameter in model.items()}
    assert means == pytest.approx({"A_log": 1, "stacked_bias": 1, "weight": 0.95})


def test_muon_takes_the_hidden_matrices_and_adamw_the_rest():
    trainer, grads = Trainer(small_config(steps=1, optimizer="muon", max_grad_norm=None, final_lr_fraction=0.5)), {}
    before = {name: torch.nn.Parameter(p.detach().clone()) for name, p in trainer.model.named_parameters()}
    for name, parameter in trainer.model.named_parameters():
        parameter.register_hook(lambda grad, name=name: grads.update({name: grad.clone()}))
    list(trainer.run())
    for name, parameter in trainer.model.named_parameters():
        expected, decay = before[name], 0.1 * (parameter.ndim > 1)
        expected.grad = grads[name]
        if "layers" in name and parameter.ndim == 2:
            torch.optim.Muon([expected], 2.5e-3, decay, adjust_lr_fn="match_rms_adamw").step()
        else:
            torch.optim.AdamW([expected], 2.5e-3, (0.9, 0.95), weight_decay=decay).step()
        torch.testing.assert_close(parameter, expected, msg=name)


@pytest.mark.parametrize("limit", [0.01, None])
def test_gradients_are_clipped(limit):
    trainer = Trainer(small_config(steps=1, max_grad_norm=limit))
    (line,) = trainer.run()
    # After one step Adam's first moment is (1 - beta1) times the gradient that it was given.
    moments = torch.cat([state["exp_avg"].flatten() for state in trainer._optimizers.adamw.state.values()])
    assert line["grad_norm"] > 0.1
    assert moments.norm().item() / 0.1 == pytest.approx(limit or line["grad_norm"], rel=1e-3)


@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ({}, {1: 0.25, 4: 1, 12: 0.55, 20: 0.1}),
        ({"schedule": "wsd"}, {1: 0.25, 4: 1, 16: 1, 18: 0.55, 20: 0.1}),
        ({"schedule": "wsd", "decay_steps": 10}, {10: 1, 15: 0.55, 20: 0.1}),
        ({"schedule": "wsd", "decay_steps": 0}, {20: 1}),
    ],
)
def test_schedules(keys, rates):
    config = small_config(steps=20, learning_rate=1, **keys)
    assert {step: learning_rate_at(step, 4, config) for step in rates} == pytest.approx(rates)


def test_flops_are_those_of_the_products():
    attn = [{"layers": [1], "num_heads": 2}, {"layers": [2], "num_heads": 2, "window_size": 3}]
    trainer = Trainer(small_config({"num_hidden_layers": 3, "attn": attn, "tie_word_embeddings": True}))
    with FlopCounterMode(display=False) as counter:
        trainer.model(torch.zeros(1, 7, dtype=torch.int64, device=trainer.device))
    counts = counter.get_flop_counts()
    linear = [name for name, module in trainer.model.named_modules() if isinstance(module, torch.nn.Linear)]
    projections = sum(sum(counts[f"KDAForCausalLM.{name}"].values()) for name in linear)
    recurrence = 7 * 2 * 3 * (2 * 16 * 16)
    pairs = (15 + 3) + (12 + 3)  # In documents of 5 and 2 tokens: without a window, and with one.
    assert FlopCounter(trainer.model)(np.array([0, 5, 7])) == 3 * (projections + recurrence + pairs * 4 * 32)


@pytest.mark.parametrize(
    ("card", "peak"),
    [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA A100-SXM4-80GB", 312), ("RTX A1000", None)],
)
def test_the_peak_follows_the_card(monkeypatch, card, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: card)
    assert usage.peak_tflops(torch.device("cuda")) == peak


def test_tensorboard_gets_each_step_once_across_a_resume():
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    config = small_config(steps=6, save_every=3, trackers=["tensorboard"], output="out", peak_tflops=1)
    for line in Trainer(config).run():
        if line["step"] == 5:
            break
    list(Trainer(config).run())
    events = accumulator.EventAccumulator("out/tensorboard").Reload()
    assert {"learning_rate", "grad_norm", "tokens_per_second", "mfu", "peak_memory_gb"} < {*events.Tags()["scalars"]}
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(column(read_metrics("out"), "loss"))


def test_wandb_gets_the_steps_in_one_run(monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    config, seen = small_config(trackers=["wandb"], output="out"), []
    for _ in range(2):
        trainer = Trainer(config)
        for line in trainer.run():
            assert (wandb.run.summary["loss"], wandb.run.config["seq_len"]) == (line["loss"], 32)
            seen.append((wandb.run.id, line["step"]))
            trainer.stop()
    wandb.teardown()
    assert seen == [(seen[0][0], step) for step in (1, 2, 3, 4)]


def test_a_missing_tracker_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ValueError, match="pip install wandb"):
        Trainer(small_config(trackers=["wandb"]))


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("ACCELERATE_MIXED_PRECISION", "fp16", "set to fp16"),
        ("ACCELERATE_USE_DEEPSPEED", "true", "DDP or FSDP2"),
        ("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "2", "micro_batch_size"),
        ("ACCELERATE_DYNAMO_BACKEND", "INDUCTOR", "the key compile"),
        ("FSDP_VERSION", "1", "fsdp_version to 2"),
        ("FSDP_OFFLOAD_PARAMS", "true", "offloaded"),
    ],
)
def test_launcher_settings_that_would_not_apply_are_refused(monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=message):
        Trainer(small_config())
    assert not Path("runs").exists()
