"""Line plots and heatmaps, as image files."""

import itertools
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fla.cli.atomic import writing

Curves = Mapping[str, Mapping[float, float]]  # Each maps x to y, and is named in the legend.

_STYLES = [{"ls": dashes, "color": f"C{color}"} for dashes in ("-", "--", ":", "-.") for color in range(10)]


class Panel(NamedTuple):
    curves: Curves
    x: str
    y: str
    log_x: bool = False
    y_range: tuple[float, float] | None = None


def save_plot(path: Path, curves: Curves, x: str, y: str, log_x: bool = False) -> None:
    save_panels(path, [[Panel(curves, x, y, log_x)]])


def save_panels(path: Path, rows: Sequence[Sequence[Panel]]) -> None:
    """A grid with one legend: a name has the same style in every panel."""
    panels = [panel for row in rows for panel in row]
    styles = dict(zip(dict.fromkeys(name for panel in panels for name in panel.curves), itertools.cycle(_STYLES)))
    width, height = 2 + 5 * len(rows[0]), 1 + 3 * len(rows)
    figure = Figure(figsize=(width, height), dpi=130, layout="constrained")
    lines = {}
    for axes, panel in zip(figure.subplots(len(rows), len(rows[0]), squeeze=False).flat, panels, strict=True):
        for name, points in panel.curves.items():
            if points:
                marker = "o" if len(points) < 40 else ""
                (lines[name],) = axes.plot(list(points), list(points.values()), lw=1, marker=marker, **styles[name])
        axes.set(xlabel=panel.x, xscale="log" if panel.log_x else "linear", ylim=panel.y_range)
        axes.set_ylabel(textwrap.fill(panel.y, 34), parse_math=False)
        axes.grid(alpha=0.3)
    if len(lines) > 1:
        with rc_context({"text.parse_math": False}):  # A folder's name may have dollar signs.
            legend = figure.legend(lines.values(), lines, loc="outside right upper")
        box = legend.get_window_extent()  # The panels keep their room.
        figure.set_size_inches(width + box.width / figure.dpi, max(height, box.height / figure.dpi + 0.3))
    with writing(path):
        figure.savefig(path)


def save_heatmaps(path: Path, maps: Mapping[str, Mapping[str, Mapping[str, float]]], x: str, y: str, of: str) -> None:
    """One map below the other, each with shares from 0 to 1 by the label of their row and then of their column."""
    grids = [np.array([list(row.values()) for row in rows.values()]) for rows in maps.values()]
    height, width = np.max([grid.shape for grid in grids], axis=0)
    figure = Figure(figsize=(3 + 0.8 * max(width, 4), (1.2 + 0.4 * max(height, 2)) * len(maps)), dpi=130)
    figure.set_layout_engine("constrained")
    for axes, grid, (title, rows) in zip(
        figure.subplots(len(maps), squeeze=False).flat, grids, maps.items(), strict=True
    ):
        image = axes.imshow(grid, vmin=0, vmax=1, aspect="auto")
        for (row, column), share in np.ndenumerate(grid):
            axes.text(column, row, f"{share:.0%}", ha="center", va="center", color="white" if share < 0.6 else "black")
        axes.set(xlabel=x, ylabel=y, xticks=range(grid.shape[1]), yticks=range(len(grid)))
        axes.set(xticklabels=list(next(iter(rows.values()))), yticklabels=list(rows))
        axes.set_title(textwrap.fill(title, 50), parse_math=False)
    figure.colorbar(image, ax=figure.axes, label=of, format=PercentFormatter(1))
    with writing(path):
        figure.savefig(path)
