"""The tables of the report, each a header and lines of cells."""

from collections.abc import Callable
from typing import Any

from benchmarks.calls import HEAD_SIZE, Shape
from benchmarks.cases import CASES
from benchmarks.sides import SIDES

PASSES = {"forward": "Forward", "step": "Step: forward and backward"}
TIMES = "\N{MULTIPLICATION SIGN}"
SHAPE = f"Batch {TIMES} tokens {TIMES} heads"
PASS_HEADER = ("Pass", "Peer", "Ours", "Launches", "Peak MB")
Table = list[list[str]]


def cases_in(results: dict[str, Any], group: str) -> dict[str, Any]:
    return {case: rows for case, rows in results["cases"].items() if CASES[case].group == group}


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def ratio(peer: float | None, ours: float | None) -> str:
    return f" (**{peer / ours:.2f}**)" if peer and ours else ""


def shape_cell(shape: Shape) -> str:
    sizes = "" if shape.K == shape.V == HEAD_SIZE else f", K/V {shape.K}/{shape.V}"
    return f"{shape.batch} {TIMES} {shape.tokens:,} {TIMES} {shape.value_heads}{sizes}"


def time_cells(rows: dict[str, Any], times: dict[str, float], sides: list[str]) -> list[str]:
    def cell(side: str) -> str:
        if side not in times:
            return "failed" if side in rows else ""
        return number(times[side]) + ("" if side == "peer" else ratio(times.get("peer"), times[side]))

    return [cell(side) for side in sides]


def cost_cells(figures: dict[str, Any]) -> list[str]:
    """Launches and peak memory."""
    pair = [figures.get(side, {}) for side in ("peer", "ours")]
    peaks = " / ".join(number(x["peak_mb"]) if x else "-" for x in pair)
    return [" / ".join(str(x.get("launches", "-")) for x in pair), peaks + ratio(*(x.get("peak_mb") for x in pair))]


def job_cell(rows: dict[str, Any], name: str) -> str:
    """The other side's figure, then ours."""

    def cell(row: dict[str, Any]) -> str:
        return number(row[name]) if name in row else "out of memory" if "out_of_memory" in row else "failed"

    pair = [rows.get("stack") or rows.get("peer", {}), rows.get("ours", {})]
    return " / ".join(cell(x) if x else "-" for x in pair) + ratio(*(x.get(name) for x in pair))


def finetuning_table(results: dict[str, Any]) -> Table:
    figures = {"wall_ms": "Wall ms", "kernel_ms": "Kernel ms", "peak_gb": "Peak GB"}
    lines = [["Job", "Tokens", *figures.values()]]
    for key, rows in cases_in(results, "finetuning").items():
        lines.append([CASES[key].label, f"{CASES[key].shape.tokens:,}", *(job_cell(rows, name) for name in figures)])
    return lines


def traffic_cell(results: dict[str, Any], figures: dict[str, Any]) -> str:
    """The time that a copy takes to move as many bytes."""
    moved = [x["traffic_bytes"] for x in figures.values() if "traffic_bytes" in x]
    bandwidth = results["facts"].get("bytes_per_ms")
    return number(moved[-1] / bandwidth) if moved and bandwidth else ""


def ops_table(results: dict[str, Any], name: str) -> Table:
    cases = cases_in(results, "ops")
    sides = [side for side in SIDES if not SIDES[side].variant_of and any(side in rows for rows in cases.values())]
    header = ["Op", SHAPE, *(SIDES[side].label for side in sides)]
    lines = [[*header, "Traffic alone", "Launches", "Peak MB"]]
    for key, rows in cases.items():
        case = CASES[key]
        if name in case.passes and rows.keys() & sides:
            figures = {side: row[name] for side, row in rows.items() if name in row}
            times = {side: x["wall_ms" if case.host_bound else "kernel_ms"] for side, x in figures.items()}
            label = case.label + (", wall time" if case.host_bound else "")
            shape, traffic = shape_cell(case.shape), traffic_cell(results, figures)
            lines.append([label, shape, *time_cells(rows, times, sides), traffic, *cost_cells(figures)])
    return lines


def pass_cells(rows: dict[str, Any], name: str) -> list[str]:
    """Under PASS_HEADER."""
    figures = {side: row[name] for side, row in rows.items() if name in row}
    times = {side: x["kernel_ms"] for side, x in figures.items()}
    return [name, *time_cells(rows, times, ["peer", "ours"]), *cost_cells(figures)]


def pair_table(
    results: dict[str, Any], first: str, second: str, passes: tuple[str, ...] = tuple(PASSES), of: Callable = all
) -> Table:
    """The cases that `all` or `any` of two sides ran, with the first in the peer's place."""
    lines = [["Op", SHAPE, "Pass", SIDES[first].label, SIDES[second].label, *PASS_HEADER[3:]]]
    for key, rows in results["cases"].items():
        if of(side in rows for side in (first, second)):
            case = CASES[key]
            pair = {role: rows[side] for role, side in (("peer", first), ("ours", second)) if side in rows}
            lines += [[case.label, shape_cell(case.shape), *pass_cells(pair, name)] for name in passes]
    return lines


def layers_table(results: dict[str, Any], group: str = "layers") -> Table:
    lines = [["Module", *PASS_HEADER]]
    for key, rows in cases_in(results, group).items():
        lines += [[CASES[key].label, *pass_cells(rows, name)] for name in CASES[key].passes]
    return lines


def generation_table(results: dict[str, Any]) -> Table:
    lines = [["Job", f"Batch {TIMES} prompt", "ms per token", "Memory bound, ms", "Whole call, ms", "Peak GB"]]
    for key, rows in cases_in(results, "generation").items():
        batch, tokens, *_ = CASES[key].shape
        token, *rest = (job_cell(rows, name) for name in ("token_ms", "wall_ms", "peak_gb"))
        lines.append([CASES[key].label, f"{batch} {TIMES} {tokens}", token, traffic_cell(results, rows), *rest])
    return lines


def pretraining_table(results: dict[str, Any]) -> Table:
    lines = [["Model", "Parameters", f"Batch {TIMES} tokens", "Tokens a second", "Peak GB"]]
    for key, rows in cases_in(results, "pretraining").items():
        (row,), (batch, tokens, *_) = rows.values(), CASES[key].shape
        if "wall_ms" in row:
            figures = [f"{round(1000 * batch * tokens / row['wall_ms'], -2):,.0f}", number(row["peak_gb"])]
        else:
            figures = ["out of memory" if "out_of_memory" in row else "failed", ""]
        size = f"{row['parameters'] / 1e6:.0f}M" if "parameters" in row else ""
        lines.append([CASES[key].label, size, f"{batch} {TIMES} {tokens:,}", *figures])
    return lines


def sweep_curves(results: dict[str, Any], name: str) -> dict[tuple[str, str], dict[int, float]]:
    """{(op, side): {tokens: milliseconds}} for one pass."""
    curves: dict[tuple[str, str], dict[int, float]] = {}
    for case, rows in cases_in(results, "sweep").items():
        for side, row in rows.items():
            if name in row:
                curves.setdefault((CASES[case].label, side), {})[CASES[case].shape.tokens] = row[name]["kernel_ms"]
    return curves


def sweep_table(results: dict[str, Any], name: str) -> Table:
    curves = sweep_curves(results, name)
    lines = [["Tokens", *(op if side == "sdpa" else f"{op}, {side}" for op, side in curves)]]
    for tokens in sorted({tokens for curve in curves.values() for tokens in curve}):
        lines.append([f"{tokens:,}", *(number(x[tokens]) if tokens in x else "" for x in curves.values())])
    return lines
