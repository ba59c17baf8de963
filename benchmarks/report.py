"""Results as Markdown. They are {"facts": {...}, "cases": {case: {side: row}}}."""

import math
from typing import Any

from benchmarks.cases import CASES
from benchmarks.sides import SIDES
from benchmarks.tuning import CANDIDATE_MS

PASSES = {"forward": "Forward", "step": "Step: forward and backward"}
TOLERANCE = 0.1  # Both sides round to bf16 at every stage; a wrong result is off by about 1.
TIMES = "\N{MULTIPLICATION SIGN}"


def compare(rows: dict[str, Any]) -> None:
    """Replace the sides' samples by their relative L2 distances from the peer's, or from ours without a peer."""
    samples = {side: row.pop("samples") for side, row in rows.items() if "samples" in row}
    base = "peer" if "peer" in samples else "ours"
    for side in samples.keys() - {base} if base in samples else ():
        distances = {
            name: math.dist(samples[side][name], x) / (math.hypot(*x) or 1e-30) for name, x in samples[base].items()
        }
        rows[side] |= {"compared_with": base, "distances": distances}


def problems(results: dict[str, Any]) -> list[str]:
    """One line for each, with the cases and sides that have it."""
    found: dict[str, list[str]] = {}
    for case, rows in results["cases"].items():
        for side, row in rows.items():
            if "error" in row:
                found.setdefault(f"failed: {' '.join(row['error'].split())[-400:]}", []).append(f"{case} ({side})")
            if far := [f"{name} by {x:.2g}" for name, x in row.get("distances", {}).items() if not x <= TOLERANCE]:
                problem = f"differs from {row['compared_with']} in {', '.join(far)}"
                found.setdefault(problem, []).append(f"{case} ({side})")
    return [f"{', '.join(where)}: {problem}" for problem, where in found.items()]


def sweep_curves(results: dict[str, Any], name: str) -> dict[tuple[str, str], dict[int, float]]:
    """{(op, side): {tokens: milliseconds}} for one pass."""
    curves: dict[tuple[str, str], dict[int, float]] = {}
    for case, rows in results["cases"].items():
        for side, row in rows.items():
            if case.startswith("sweep:") and name in row:
                curves.setdefault((CASES[case].label, side), {})[CASES[case].shape.tokens] = row[name]["kernel_ms"]
    return curves


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def table(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def ops_table(results: dict[str, Any], name: str) -> list[list[str]]:
    cases = {case: rows for case, rows in results["cases"].items() if not case.startswith("sweep:")}
    sides = [side for side in SIDES if any(side in rows for rows in cases.values())]
    bandwidth = results["facts"].get("bytes_per_ms")
    header = ["Op", f"Batch {TIMES} tokens {TIMES} heads", *(SIDES[side].label for side in sides)]
    lines = [[*header, "Traffic alone", "Launches", "Peak MB"]]
    for key, rows in cases.items():
        case = CASES[key]
        if name == "step" and not case.backward:
            continue
        figures = {side: row[name] for side, row in rows.items() if name in row}
        times = {side: x["wall_ms" if case.host_bound else "kernel_ms"] for side, x in figures.items()}
        shape = f"{case.shape.batch} {TIMES} {case.shape.tokens:,} {TIMES} {case.shape.value_heads}"
        line = [case.label + (", wall time" if case.host_bound else ""), shape]
        for side in sides:
            cell = number(times[side]) if side in times else "failed" if side in rows else ""
            if side != "peer" and {side, "peer"} <= times.keys():
                cell += f" (**{times['peer'] / times[side]:.2f}**)"
            line.append(cell)
        moved = [x["traffic_bytes"] for x in figures.values()]
        line.append(number(moved[-1] / bandwidth) if moved and bandwidth else "")
        pair = [figures.get(side) for side in ("peer", "ours")]
        line.append(" / ".join(str(x["launches"]) if x else "-" for x in pair))
        line.append(" / ".join(number(x["peak_mb"]) if x else "-" for x in pair))
        if pair[0] and pair[1] and pair[1]["peak_mb"]:
            line[-1] += f" (**{pair[0]['peak_mb'] / pair[1]['peak_mb']:.2f}**)"
        lines.append(line)
    return lines


def sweep_table(results: dict[str, Any], name: str) -> list[list[str]]:
    curves = sweep_curves(results, name)
    lines = [["Tokens", *(op if side == "sdpa" else f"{op}, {side}" for op, side in curves)]]
    for tokens in sorted({tokens for curve in curves.values() for tokens in curve}):
        lines.append([f"{tokens:,}", *(number(x[tokens]) if tokens in x else "" for x in curves.values())])
    return lines


def markdown(results: dict[str, Any]) -> str:
    facts, notes = results["facts"], []
    if "card" in facts:
        notes.append(f"{facts['card']}, torch {facts['torch']}, Triton {facts['triton']}; bf16 with heads of 128.")
    if "peer" in facts:
        notes.append(f"The peer is flash-linear-attention {facts['peer']}, tuned by its own autotuner.")
        notes.append(f"Each candidate ran for {CANDIDATE_MS} ms, on each shape; the sweep was tuned at 8,192 tokens.")
    if facts.get("guard_lifted"):
        notes.append(f"Its guard against Triton {facts['triton']} on Hopper was lifted for the timing.")
    notes.append("Times are the kernels' milliseconds, unless marked. In bold is the peer's figure over ours.")
    notes.append("Launches and peak memory beyond the inputs are the peer's, then ours.")
    if "bytes_per_ms" in facts:
        speed = f"{facts['bytes_per_ms'] / 1e6:,.0f} GB/s"
        notes.append(f"Traffic alone is the time to move the inputs, outputs and gradients at a copy's {speed}.")
    parts = ["\n".join(notes)]
    for make, suffix in ((ops_table, ""), (sweep_table, ", for one sequence of 16 heads")):
        for name, title in PASSES.items():
            if len(lines := make(results, name)) > 1:
                parts += [f"### {title}{suffix}", table(lines)]
    if found := problems(results):
        parts += ["### Problems", "\n".join(f"- {line}" for line in found)]
    return "\n\n".join(parts) + "\n"
