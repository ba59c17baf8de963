from unittest.mock import Mock

import pytest
import torch
from transformers import GenerationMixin

from benchmarks import calls, cases, finetuning, generation, measure, models, report, worker
from benchmarks.__main__ import make_plan
from benchmarks.calls import Call, Shape
from benchmarks.sides import SIDES
from fla.runtime import replay
from fla.utils import setting_of
from tests.benchmarks.test_finetuning import stand_in_for_the_stack

JOBS, TINY = cases.select(["generate"]), Shape(3, 12, 1, 1)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(calls, "DEVICE", "cpu")
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: 3e9)
    for name in ("synchronize", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)


@pytest.fixture
def tiny(monkeypatch):
    small = {"hidden_size": 32, "num_hidden_layers": 4, "intermediate_size": 8}
    monkeypatch.setattr(generation, "KDA", small)
    small = small | {"num_attention_heads": 8, "vocab_size": 32, "head_dim": 32}
    monkeypatch.setattr(finetuning, "SIZES", dict.fromkeys(finetuning.SIZES, small))
    monkeypatch.setattr(models, "VOCABULARY", 32)
    for name in JOBS:
        monkeypatch.setitem(cases.CASES, name, cases.CASES[name]._replace(shape=TINY))


def draw(name, side="ours", task="measure"):
    return worker.Worker.draw(Mock(settings=Mock(side=side, task=task)), name)


@pytest.mark.parametrize(("name", "side"), [(x, "ours") for x in JOBS] + [(x, "stack") for x in JOBS if "qwen" in x])
def test_each_call_has_another_padded_prompt_and_every_token(name, side, tiny, monkeypatch, tmp_path):
    if side == "stack":
        stand_in_for_the_stack(monkeypatch, tmp_path)
    seen, generate = [], GenerationMixin.generate
    monkeypatch.setattr(GenerationMixin, "generate", lambda *x, **call: seen.append(call) or generate(*x, **call))
    call = draw(name, side)
    assert [call.function(new)[0].shape for new in (2, 3)] == [(3, 7 + 2), (3, 8 + 3)]
    assert seen[0]["attention_mask"].tolist() == [[0] * pads + [1] * (7 - pads) for pads in range(3)]
    sampling = [seen[0].get(option) for option in ("do_sample", "top_k", "top_p")]
    assert sampling == ([True, 20, 0.95] if "rollout" in name else [False, None, None])


@pytest.mark.parametrize("name", cases.select(["generate:*:rollout"]))
def test_the_pass_that_compiles_survives_garbage(name, tiny, monkeypatch):
    compiling, measuring, linear = draw(name, task="compile"), draw(name), torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *args: linear(*args) * torch.nan)
    assert compiling.function()[0].shape == (3, 7 + generation.WARM_UP)
    with pytest.raises(RuntimeError, match=r"(?i)nan"):
        measuring.function()


def test_the_pass_that_compiles_keeps_our_loop_and_replays_no_launch(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("FLA_REPLAY", "0")
    compiler = Mock(settings=Mock(side="ours", task="compile"))
    compiler.case = lambda name: (setting_of("FLA_REPLAY"), replay.setting_of("FLA_REPLAY"))
    try:
        assert [worker.Worker.answer(compiler, name) for name in (JOBS[0], "finetune:full")] == [("1", "0"), ("0", "0")]
    finally:
        setting_of.cache_clear()


@pytest.mark.parametrize(
    ("name", "weights", "states", "keys"),
    [
        ("kda:chat", 2 * 1.363e9, 24 * 16, 0),
        ("kda:rollout", 2 * 1.363e9, 64 * 24 * 16, 0),
        ("qwen:chat", 2 * 0.752e9, 18 * 16, 6 * 2 * 576),
        ("qwen:rollout", 2 * 4.206e9, 64 * 24 * 32, 64 * 8 * 4 * 320),
    ],
)
def test_a_token_moves_the_weights_states_and_keys(name, weights, states, keys, monkeypatch):
    monkeypatch.setattr(calls, "DEVICE", "meta")
    monkeypatch.setattr("fla.models.patching.patch", Mock())
    monkeypatch.setattr("fla.KDAForCausalLM.generate", Mock())
    monkeypatch.setattr(GenerationMixin, "generate", Mock())
    expected = weights + states * 2 * 128 * 128 * 4 + keys * 2 * 256 * 2
    assert draw(f"generate:{name}").function()[1] == pytest.approx(expected, abs=2e6)


def test_a_tokens_time_leaves_out_the_prompt_and_the_slower_calls(monkeypatch):
    monkeypatch.setattr(measure, "time", Mock(perf_counter=Mock(side_effect=[0, 9, 0, 1, 0, 7, 0, 8])))
    case, generate = cases.CASES[JOBS[0]], Mock(return_value=(None, 5))
    row = measure.measure(case, Call(generate, {}))
    assert [call.args for call in generate.call_args_list] == [(), (8,), (8,), (128,), (128,)]
    assert [row[name] for name in ("token_ms", "wall_ms", "peak_gb", "traffic_bytes")] == [50, 7000, 3, 5]
    assert measure.measure(case, Call(Mock(side_effect=torch.OutOfMemoryError), {})) == {"out_of_memory": True}


def test_each_job_stands_beside_one_other_side():
    def row(ms):
        return {"token_ms": ms, "wall_ms": 130 * ms, "peak_gb": ms / 2, "traffic_bytes": 3e9}

    assert make_plan(["generate"], list(SIDES)) == {"peer": JOBS[:2], "stack": JOBS[2:], "ours": JOBS}
    pairs = [
        {"peer": row(50), "ours": row(2)},
        {"ours": row(4)},
        {"stack": row(40), "ours": row(2)},
        {"stack": {"out_of_memory": True}, "ours": {"error": "fault"}},
    ]
    text = report.markdown({"facts": {"bytes_per_ms": 2e9}, "cases": dict(zip(JOBS, pairs, strict=True))})
    assert "512 | 50.0 / 2.00 (**25.00**) | 1.50 | 6,500 / 260 (**25.00**) | 25.0 / 1.00 (**25.00**) |" in text
    assert "256 | - / 4.00 | 1.50 |" in text and "512 | 40.0 / 2.00 (**20.00**) | 1.50 |" in text
    assert "256 | out of memory / failed |  | out of memory / failed |" in text
