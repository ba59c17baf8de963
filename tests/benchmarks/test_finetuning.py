import math
import sys
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5 import modeling_qwen3_5

from benchmarks import calls, cases, finetuning, measure, models, patched, report
from benchmarks.__main__ import make_plan
from benchmarks.calls import Call, Shape
from benchmarks.sides import SIDES
from tests.models.test_transformers_models import send_cpu_tensors_to_our_ops

TINY = Shape(1, 24, 1, 1, packed_median=4)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(calls, "DEVICE", "cpu")
    monkeypatch.setattr(measure, "trace", lambda run, calls: run() or [("a", 500.0), ("b", 1500.0)])
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: 3e9)
    for name in ("synchronize", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)


def tiny_job(name, monkeypatch, **options):
    small = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 8, "vocab_size": 32, "head_dim": 32}
    monkeypatch.setattr(finetuning, "SIZES", dict.fromkeys(finetuning.SIZES, small | {"initializer_range": 0.1}))
    monkeypatch.setattr(models, "VOCABULARY", 32)
    torch.manual_seed(0)
    return cases.CASES[name].draw(TINY, layers=4, **options)


def stand_in_for_the_stack(monkeypatch, tmp_path):
    """Its kernels need a GPU. Our ops and modules have the peer's names, and the rest is plain torch."""

    def varlen_attn(q, k, v, offsets, *_, scale, window_size):
        documents = zip(*(x.transpose(0, 1).split(offsets.diff().tolist(), 1) for x in (q, k, v)), strict=True)
        parts = [F.scaled_dot_product_attention(*x, is_causal=window_size == (-1, 0), scale=scale) for x in documents]
        return torch.cat(parts, 1).transpose(0, 1)

    def head(hidden, weight, bias, targets, *_):
        return (-F.cross_entropy(F.linear(hidden, weight, bias), targets, reduction="none"),)

    monkeypatch.setattr(patched, "ROOT", tmp_path)
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", varlen_attn)
    monkeypatch.setattr(modeling_qwen3_5, "causal_conv1d_fn", modeling_qwen3_5.causal_conv1d_fn)  # To restore it
    send_cpu_tensors_to_our_ops("qwen3_5", monkeypatch)
    for name in ("liger_kernel.transformers", "trl.kernels", "trl.trainer.utils"):
        monkeypatch.setitem(sys.modules, name, Mock(ChunkedLogProbFunction=Mock(apply=head)))


@pytest.mark.parametrize("name", ["finetune:full", "finetune:lora"])
def test_both_sides_take_the_same_step(name, monkeypatch, tmp_path):
    call = tiny_job(name, monkeypatch)
    before = {key: x.clone() for key, x in call.parameters.items()}
    ours = call.function(checked=True)
    assert all(("lora" in key) == ("lora" in name) and x.grad is None for key, x in call.parameters.items())
    assert any(not x.equal(before[key]) for key, x in call.parameters.items())
    stand_in_for_the_stack(monkeypatch, tmp_path)
    theirs = tiny_job(name, monkeypatch, stack=True).function(checked=True)
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=0.002)
    assert ours["gradient norm"] == pytest.approx(theirs["gradient norm"], rel=0.03)


@pytest.mark.parametrize(("size", "name", "billions"), [("0.8B", "full", 0.752), ("4B", "lora", 4.206)])
def test_the_models_have_the_released_sizes(size, name, billions, monkeypatch):
    monkeypatch.setattr(calls, "DEVICE", "meta")
    monkeypatch.setattr(torch.optim, "AdamW", Mock())
    monkeypatch.setattr(finetuning, "packed_row", Mock())
    parameters = finetuning.job(cases.CASES[f"finetune:{name}"].shape, size).parameters.values()
    assert round(sum(x.numel() for x in parameters) / 1e9, 3) == billions


@pytest.mark.parametrize(("name", "warm_up", "timed"), [("full", [0, 1, 2], [3, 4, 5, 6, 7]), ("long", [0], [1])])
def test_the_clock_and_the_profiler_see_the_same_new_rows(name, warm_up, timed):
    case, step = cases.CASES[f"finetune:{name}"], Mock(return_value={})
    figures = measure.measure(case, Call(step, {}))
    assert [call.args[0] for call in step.call_args_list] == warm_up + 2 * timed
    assert (figures["kernel_ms"], figures["peak_gb"], len(figures["rounds_ms"])) == (2, 3, len(timed))
    assert measure.measure(case, Call(Mock(side_effect=torch.OutOfMemoryError), {})) == {"out_of_memory": True}


def test_the_jobs_run_first_and_lead_the_report():
    def row(ms, loss=12.0):
        return {"wall_ms": ms, "kernel_ms": ms / 2, "peak_gb": ms / 10, "samples": {"loss": [loss]}}

    plan = make_plan(["*"], list(SIDES))
    assert plan["stack"][:4] == plan["ours"][:4] == cases.select(["finetune"])
    rows = {
        "finetune:full": {"stack": row(240), "ours": row(100)},
        "finetune:short": {"ours": row(60)},
        "finetune:lora": {"stack": row(700), "ours": row(400, math.nan)},
        "finetune:long": {"stack": {"out_of_memory": True}, "ours": {"error": "fault"}},
    }
    for pair in rows.values():
        report.compare(pair)
    text = report.markdown({"facts": {}, "cases": rows}).split("### ")
    assert "weights | 8,192 | 240 / 100 (**2.40**) | 120 / 50.0 (**2.40**) | 24.0 / 10.0 (**2.40**) |" in text[1]
    assert "| 2,048 | - / 60.0 |" in text[1] and "| 65,536 | out of memory / failed |" in text[1]
    assert "finetune:lora (ours): differs from stack in loss" in text[2]
