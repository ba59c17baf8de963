"""Line plots, as PNG files."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from fla.train.atomic import writing


def save_plot(path: Path, curves: Mapping[str, Mapping[float, float]], x: str, y: str, log_x: bool = False) -> None:
    """Each curve maps x to y, and is named in the legend."""
    figure = Figure(figsize=(7, 4), dpi=130, layout="constrained")
    axes = figure.subplots()
    for label, points in curves.items():
        if points:
            axes.plot(list(points), list(points.values()), label=label, lw=1, marker="o" if len(points) < 40 else "")
    axes.set(xlabel=x, ylabel=y, xscale="log" if log_x else "linear")
    axes.grid(alpha=0.3)
    if len(axes.lines) > 1:
        axes.legend()
    with writing(path):
        figure.savefig(path)
