from unittest.mock import Mock

import pytest
import torch

import fla
from benchmarks import calls, cases, measure, models, patched, worker
from benchmarks.calls import Call, Shape
from tests.models.test_transformers_models import send_cpu_tensors_to_our_ops

TINY = Shape(2, 8, 1, 1)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(calls, "DEVICE", "cpu")
    monkeypatch.setattr(models, "VOCABULARY", 32)
    monkeypatch.setattr(measure, "kernel_figures", lambda run, rounds: {})
    for name in ("synchronize", "reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)


@pytest.mark.parametrize(
    ("name", "passes", "gradient"),
    [
        ("kdalayer:train", {"forward", "step"}, "dx"),
        ("gdnlayer:train", {"forward", "step"}, "dx"),
        ("model:train", {"step"}, "dmodel.embeddings.weight"),
    ],
)
def test_layers_give_samples_that_do_not_depend_on_their_own_initialisation(name, passes, gradient):
    rows = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        rows.append(measure.measure(cases.CASES[name], cases.CASES[name].draw(TINY)))
    assert rows[0] == rows[1] and rows[0].keys() == {"samples", *passes}
    assert list(rows[0]["samples"]) == ["o", gradient] and any(rows[0]["samples"][gradient])


@pytest.mark.parametrize("name", cases.select(["pretrain:*:4096"]))
def test_a_pretraining_step_updates_every_weight(name, monkeypatch):
    small = {"hidden_size": 32, "head_dim": 4, "intermediate_size": 32, "impl": None, "num_hidden_layers": 1}
    settings = models.model_settings
    monkeypatch.setattr(models, "model_settings", lambda config: settings(config) | small)
    call = cases.CASES[name].draw(TINY, **{"layers": worker.COMPILED_LAYERS} if "hybrid" in name else {})
    before = {key: x.clone() for key, x in call.parameters.items()}
    call.function(**call.inputs)
    for key, x in call.parameters.items():
        assert x.dtype == torch.float32 and x.grad is None and not x.equal(before[key]), key


def test_the_pretrained_models_are_of_one_size(monkeypatch):
    monkeypatch.setattr(calls, "DEVICE", "meta")
    monkeypatch.setattr(torch.optim, "AdamW", Mock())
    drawn = [cases.CASES[name].draw(TINY) for name in cases.select(["pretrain:*:4096"])]
    sizes = [sum(x.numel() for x in call.parameters.values()) for call in drawn]
    assert len(sizes) == 4 and max(sizes) < 1.02 * min(sizes)


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.select(["patched"]))
@pytest.mark.parametrize("side", ["ours", "peer"])
def test_only_our_side_is_patched_and_neither_gives_samples(name, side, monkeypatch, tmp_path):
    if side == "peer":
        monkeypatch.setattr(patched, "ROOT", tmp_path)
        send_cpu_tensors_to_our_ops("qwen3_5", monkeypatch)  # They stand in for the peer's.
    monkeypatch.setattr("fla.models.patching.patch", spy := Mock(wraps=fla.patch))
    call = cases.CASES[name].draw(Shape(1, 16, 1, 1, packed_median=4))
    assert measure.measure(cases.CASES[name], call).keys() == {"step"} and spy.called == (side == "ours")
    assert all(grad.isfinite().all() for grad in measure.passes_of(call, True)["step"]().values())


def test_running_out_of_memory_is_a_result():
    call = Call(Mock(side_effect=torch.OutOfMemoryError), {}, {"weight": torch.ones(3)})
    assert measure.measure(cases.CASES["pretrain:kda:4096"], call) == {"parameters": 3, "out_of_memory": True}
