import json
import math
import statistics
import sys
from unittest.mock import Mock

import pytest
import torch

from benchmarks import calls, cases, measure, ops, report
from benchmarks.__main__ import fit_to_card, main, make_plan, sides_to_tune
from benchmarks.sides import PEERS, SIDES


def row(ms, samples=(3.0, 4.0)):
    figures = {"kernel_ms": ms, "wall_ms": 10 * ms, "launches": int(ms), "peak_mb": 100 * ms, "traffic_bytes": 5e8}
    return {"forward": figures, "step": figures, "samples": {"o": samples}}


def results_of(rows_by_case):
    for rows in rows_by_case.values():
        report.compare(rows)
    facts = {"card": "H100", "torch": "2.11", "triton": "3.6", "peer": "0.6.2", "guard_lifted": True}
    return {"facts": facts | {"bytes_per_ms": 2e9}, "cases": rows_by_case}


def test_the_table_has_ratios_and_judges_short_inputs_by_wall_time():
    results = results_of(
        {
            "kda:train": {"peer": row(6), "ours": row(2), "no-gluon": row(3)},
            "kda:short": {"peer": row(6), "ours": row(2), "no-gluon": {"error": "out of memory"}},
        }
    )
    text = report.markdown(results)
    assert "| 6.00 | 2.00 (**3.00**) | 3.00 (**2.00**) | 0.250 | 6 / 2 | 600 / 200 (**3.00**) |" in text
    assert "| 60.0 | 20.0 (**3.00**) | failed |" in text
    assert "flash-linear-attention 0.6.2" in text and "was lifted" in text
    assert report.problems(results) == ["kda:short (no-gluon): failed: out of memory"]


def test_the_figures_without_hoppers_products_have_a_table_of_their_own():
    variants = {"peer-no-wgmma": row(8), "ours-no-wgmma": row(5)}
    results = results_of(
        {
            "kda:train": {"peer": row(6), "ours": row(2)} | variants,
            "gdn:train": {"peer-no-wgmma": row(8), "ours-no-wgmma": row(4, samples=(3.0, 9.0))},
            "gdn:olmo": {"peer": row(6), "ours": row(3)},
        }
    )
    usual, own = report.markdown(results).replace("\N{MULTIPLICATION SIGN}", "x").split("### Without Hopper's products")
    assert "| KDA | 8 x 4,096 x 16 | 6.00 | 2.00 (**3.00**) | 0.250 |" in usual and "| Gated DeltaNet |" not in usual
    assert "OLMo-Hybrid | 2 x 8,192 x 30, K/V 96/192 | 6.00 |" in usual and "OLMo" not in own
    for name in ("forward", "step"):
        assert f"| KDA | 8 x 4,096 x 16 | {name} | 8.00 | 5.00 (**1.60**) | 8 / 5 | 800 / 500 (**1.60**) |" in own
    assert report.problems(results) == ["gdn:train (ours-no-wgmma): differs from peer-no-wgmma in o by 1"]


def test_cudnn_and_the_cost_of_not_recomputing_have_tables_of_their_own():
    rows = {"kda:train": {"ours": row(2), "no-recompute": row(4)}, "cudnn:gdn:train": {"ours": row(2), "cudnn": row(5)}}
    text = report.markdown(results_of(rows)).replace("\N{MULTIPLICATION SIGN}", "x")
    assert "| KDA | 8 x 4,096 x 16 | step | 2.00 | 4.00 (**0.50**) | 2 / 4 | 200 / 400 (**0.50**) |" in text
    assert "| Gated DeltaNet | 8 x 4,096 x 16 | forward | 5.00 | 2.00 (**2.50**) |" in text
    assert "`gdn_hopper_cuda`" in text
    assert list(fit_to_card(make_plan(["cudnn"], list(SIDES)), (8, 9))) == ["ours"]


@pytest.mark.parametrize(("rule", "name"), [("kda", "kimi_delta_attention"), ("gdn", "gated_delta_net")])
def test_cudnn_gets_our_inputs_as_one_packed_row(rule, name, monkeypatch):
    monkeypatch.setattr(calls, "DEVICE", "cpu")
    draw, shape = cases.CASES[f"cudnn:{rule}:train"].draw, calls.Shape(2, 5, 1, 1)
    ours, x, _ = draw(shape)

    def stand_in(q, k, v, g, beta, offsets, plan_name):
        assert (plan_name, offsets.tolist(), g.min() >= -5) == (f"{rule}_hopper_cuda", [0, 5, 10], True)
        return ours(q[None], k[None], v[None], g[None], beta[None], cu_seqlens=offsets)[0][0], None

    monkeypatch.setitem(sys.modules, "cudnn.linear_attention.ops", Mock(**{name: stand_in}))
    torch.testing.assert_close(draw(shape, theirs=True).function(**x)[0], ours(**x)[0])


def test_only_the_chosen_peers_are_tuned():
    assert sides_to_tune(list(SIDES)) == PEERS and sides_to_tune(["ours", "peer"]) == ["peer"]
    with pytest.raises(ValueError, match="--sides names neither"):
        sides_to_tune(["ours"])


def test_only_hopper_runs_without_its_products(capsys):
    plan = make_plan(["gdn"], [*PEERS, "ours-no-wgmma"])
    assert plan["peer-no-wgmma"] == plan["ours-no-wgmma"] == ["gdn:train", "gdn:grouped", "gdn:wide"]
    assert fit_to_card(plan, (9, 0)) == plan
    assert list(fit_to_card(plan, (10, 0))) == ["peer"]
    assert "leaving out peer-no-wgmma, ours-no-wgmma" in capsys.readouterr().err
    with pytest.raises(ValueError, match="only a Hopper card can run ours-no-wgmma"):
        fit_to_card(make_plan(["*"], ["ours-no-wgmma"]), (8, 9))


@pytest.mark.parametrize("name", ["kda:tall", "kda:half", "kda:chats", "gdn:olmo", "gdn:wide", "gdn:half"])
def test_an_op_runs_with_the_head_sizes_and_dtype_of_its_case(name, monkeypatch):
    monkeypatch.setattr(calls, "DEVICE", "cpu")
    case = cases.CASES[name]
    shape = case.shape._replace(batch=1, tokens=4, heads=1, value_heads=2)
    function, x, _ = case.draw(shape)
    output = function(**x)[0]
    assert x["k"].shape == (1, 4, 1, shape.K) and output.shape == (1, 4, 2, shape.V)
    assert output.dtype == x["beta"].dtype == (torch.float16 if "half" in name else torch.bfloat16)
    assert output.isfinite().all() and ("cu_seqlens" in x) == (name == "kda:chats")


@pytest.mark.parametrize(("name", "median"), [("kda:packed", 665), ("kda:chats", 81)])
def test_packed_lengths_have_their_median(name, median):
    offsets = ops.packed_offsets(2**21, cases.CASES[name].shape.packed_median)
    lengths = torch.tensor(offsets).diff().tolist()
    assert sum(lengths) == 2**21 and min(lengths) > 0
    assert statistics.median(lengths) == pytest.approx(median, rel=0.1)


def test_layers_and_pretraining_have_tables_of_their_own():
    slow_loss = row(6) | {"step": row(6)["step"] | {"kernels_us": ["30.0 a gemm", "40.0 scan", "30.0 a gemm"]}}
    results = results_of(
        {
            "kdalayer:train": {"peer": row(6), "ours": {"error": "fault"}},
            "model:train": {"peer": slow_loss, "ours": row(2)},
            "pretrain:kda:4096": {"ours": {"parameters": 4.056e8, "wall_ms": 500, "peak_gb": 41.23}},
            "pretrain:gdn:4096": {"ours": {"error": "fault"}},
            "pretrain:llama:32768": {"sdpa": {"parameters": 4e8, "out_of_memory": True}},
        }
    )
    text = report.markdown(results).replace("\N{MULTIPLICATION SIGN}", "x")
    assert "| KDA layer | forward | 6.00 | failed | 6 / - | 600 / - |" in text
    assert "2 layers | step | 6.00 | 2.00 (**3.00**) | 6 / 2 | 600 / 200 (**3.00**) |" in text
    assert "2 layers | forward" not in text and "| Traffic alone" not in text
    assert "60 % of its step in `a gemm`" in text
    assert "| `kda-340m` | 406M | 8 x 4,096 | 65,500 | 41.2 |" in text
    assert "| Llama, SDPA | 400M | 1 x 32,768 | out of memory |  |" in text
    assert report.problems(results) == ["kdalayer:train (ours), pretrain:gdn:4096 (ours): failed: fault"]


def test_every_case_has_a_side():
    plan = make_plan(["*"], list(SIDES))
    assert {case for own in plan.values() for case in own} == set(cases.CASES)
    assert {cases.CASES[case].group for case in plan["no-gluon"]} == {"ops"}


def test_wall_time_is_the_median_round_over_its_calls(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(measure, "time", Mock(perf_counter=Mock(side_effect=[0, 9, 10, 12, 20, 21])))
    assert measure.wall_figures(run := Mock(), rounds=3, calls=4)["wall_ms"] == 500
    assert run.call_count == 12


@pytest.mark.parametrize(
    ("samples", "flagged"), [((3.0, 4.1), False), ((3.0, 5.0), True), ((3.0, math.nan), True), ((3.0,), True)]
)
def test_disagreement_is_flagged(samples, flagged):
    assert bool(report.problems(results_of({"gdn:train": {"peer": row(2), "ours": row(1, samples)}}))) == flagged


def test_the_report_and_plot_are_redrawn_from_json(tmp_path, monkeypatch):
    sweep = {name: {"sdpa" if "sdpa" in name else "ours": row(1)} for name in cases.select(["sweep"])}
    (tmp_path / "results.json").write_text(json.dumps(results_of(sweep)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--report", "results.json", "--out", "."])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert "| 131,072 | 1.00 | 1.00 | 1.00 |" in (tmp_path / "report.md").read_text()
    assert (tmp_path / "sweep.png").stat().st_size


def test_the_command_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["benchmarks"])
    with pytest.raises(SystemExit, match="needs an NVIDIA GPU"):
        main()


def test_cases_are_selected_by_prefix_or_wildcard():
    assert cases.select(["gla", "kda*:packed"]) == ["kda:packed", "gla:train", "gla:long"]
    with pytest.raises(ValueError, match="no case matches 'kd'"):
        cases.select(["kd"])


def test_traffic_counts_inputs_outputs_and_gradients(monkeypatch):
    monkeypatch.setattr(calls, "DEVICE", "cpu")
    monkeypatch.setattr(measure, "peak_mb", lambda run: 0)
    monkeypatch.setattr(measure, "kernel_figures", lambda run, rounds: {})
    shape, tile = calls.Shape(1, 4, 1, 1), 4 * 128 * 2
    figures = measure.measure(cases.CASES["gdn:train"], ops.gdn(shape))
    inputs = 3 * tile + 4 * 4 + 4 * 2
    assert figures["forward"]["traffic_bytes"] == inputs + tile
    assert figures["step"]["traffic_bytes"] == 3 * inputs + 2 * tile
    assert list(figures["samples"]) == ["o", "dq", "dk", "dv", "dg", "dbeta"]


def test_a_round_that_lost_events_does_not_count(monkeypatch):
    traces = iter([[("a", 1.0)] * 5, [("a", 9.0)] * 6, [("a", 4.0)] * 6])
    monkeypatch.setattr(measure, "trace", lambda run: next(traces))
    assert measure.kernel_figures(None, 3) == {"kernel_ms": 0.008, "launches": 2, "kernels_us": ["4.0 a"] * 2}
    monkeypatch.setattr(measure, "trace", lambda run: [])
    with pytest.raises(RuntimeError, match="no whole trace"):
        measure.kernel_figures(None, 3)
