import pytest
import torch

from benchmarks import calls, context_parallel, measure


def test_a_middle_rank_is_set_against_the_plain_call(monkeypatch, capsys):
    """The clocks need a GPU, so they stand in with the size of dv, which the other ranks' maps change."""

    def kernel_figures(step, rounds):
        return {"kernel_ms": step()["v"].float().norm().item(), "launches": 1, "kernels_us": []}

    torch.manual_seed(0)
    monkeypatch.setattr(calls, "DEVICE", "cpu")
    monkeypatch.setattr(measure, "kernel_figures", kernel_figures)
    monkeypatch.setattr(measure, "wall_figures", lambda step, **_: {"wall_ms": 2.0})
    context_parallel.main(["--tokens", "4", "--heads", "2"])
    title, _, header, _, *rows = capsys.readouterr().out.splitlines()
    assert title.startswith("Rank 4 of 8, 4 tokens") and len(rows) == 2
    for cells in (row.split("|") for row in rows):
        alone, shared, ratio = map(float, cells[2:5])
        assert len(cells) == len(header.split("|")) and cells[-2].strip() == f"{2 * 128 * 256 * 4:,}"
        assert shared != alone and ratio == pytest.approx(shared / alone, rel=0.02)
