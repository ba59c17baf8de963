import json
import math
import sys

import pytest
import torch

from benchmarks import cases, measure, report
from benchmarks.__main__ import main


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


@pytest.mark.parametrize(("samples", "flagged"), [((3.0, 4.1), False), ((3.0, 5.0), True), ((3.0, math.nan), True)])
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
    monkeypatch.setattr(cases, "DEVICE", "cpu")
    monkeypatch.setattr(measure, "peak_mb", lambda run: 0)
    monkeypatch.setattr(measure, "kernel_figures", lambda run, rounds: {})
    shape, tile = cases.Shape(1, 4, 1, 1), 4 * 128 * 2
    figures = measure.measure(cases.CASES["gdn:train"], cases.gdn(shape), 1)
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
