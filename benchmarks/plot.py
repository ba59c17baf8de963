"""The sweep as time per token, which is level where cost grows in proportion to the length."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.cases import SWEPT
from benchmarks.tables import PASSES, sweep_curves


def save_plot(results: dict[str, Any], path: Path) -> None:
    colours = {label: f"C{index}" for index, (label, _) in enumerate(SWEPT.values())}
    names = {"ours": ", ours", "peer": f", flash-linear-attention {results['facts'].get('peer')}", "sdpa": ""}
    figure = Figure(figsize=(9, 4.2), dpi=100, layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, 2, sharey=True), PASSES.items(), strict=True):
        curves = sweep_curves(results, name)
        for (op, side), curve in curves.items():
            per_token = [1e6 * ms / tokens for tokens, ms in curve.items()]
            style = "o--" if side == "peer" else "o-"
            axes.loglog(list(curve), per_token, style, color=colours[op], label=op + names[side], lw=1.3, ms=3)
        lengths = sorted({tokens for curve in curves.values() for tokens in curve})
        axes.set_xticks(lengths, [f"{tokens // 1024}k" if tokens >= 1024 else str(tokens) for tokens in lengths])
        axes.set_xticks([], minor=True)
        axes.set(title=title, xlabel="Tokens", ylabel="Kernel time per token (ns)")
        axes.label_outer()
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    figure.suptitle(f"One sequence, 16 heads of 128, on an {results['facts']['card']}", fontsize=10)
    figure.savefig(path)
