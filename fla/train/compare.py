"""Plot the losses of several runs together, by tokens and by time, and print a table of them."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

from fla.cli.flags import Parser, exit_on_error
from fla.data.settings import read_value
from fla.reporting.history import Step, read_history
from fla.reporting.plot import Panel, save_panels
from fla.reporting.table import format_table
from fla.train.checkpoints import Progress, progress_or_none

__all__ = ["main"]

LOG = "metrics.jsonl"
FORMATS = (".png", ".svg", ".pdf")
MOST_POINTS = 200  # in a curve of the training loss
TAIL = 0.05  # The table's training loss is the mean over this last share of a run's tokens.
HEAD = 0.1  # The loss over this first share may leave the plot, or it would flatten the differences.

Runs = Mapping[str, Sequence[Step]]


def find_logs(paths: Sequence[Path]) -> dict[str, Path]:
    """Each run's log, by a name: its path without the folders that all share."""
    logs: list[Path] = []
    for path in map(Path.expanduser, paths):
        log = path / LOG if path.is_dir() else path
        if not log.exists():
            hint = f"has no {LOG}; name a run's own folder, such as runs/kda-1" if path.is_dir() else "does not exist"
            raise FileNotFoundError(f"{path} {hint}")
        if any(map(log.samefile, logs)):
            raise ValueError(f"the run {path} is given twice")
        logs.append(log)
    places = [Path(os.path.abspath(log.parent if log.name == LOG else log)) for log in logs]
    shared = os.path.commonpath([place.parent for place in places])
    return {place.relative_to(shared).as_posix(): log for place, log in zip(places, logs, strict=True)}


def held_out_keys(runs: Runs) -> list[str]:
    return sorted({key for steps in runs.values() for step in steps for key in step.held_out})


def heading(key: str) -> str:
    return key.replace("eval_loss", "held out", 1).replace("/", ": ", 1)


def summarize(runs: Runs) -> list[dict[str, str]]:
    """The table's rows."""
    rows, keys = [], held_out_keys(runs)
    for name, steps in runs.items():
        last = steps[-1]
        minutes, seconds = divmod(round(last.seconds), 60)
        row = {
            "run": name,
            "steps": f"{last.number:,}",
            "tokens": f"{last.tokens:,}",
            "time": f"{minutes // 60}:{minutes % 60:02}:{seconds:02}",
            "tokens/s": f"{median(step.tokens_per_second for step in steps):,.0f}",
            "training": f"{fmean(step.loss for step in steps if step.tokens > (1 - TAIL) * last.tokens):.4f}",
        } | dict.fromkeys(map(heading, keys), "-")
        latest = {key: step for step in steps for key in step.held_out}
        for key, step in latest.items():
            row[heading(key)] = f"{step.held_out[key]:.4f}" + ("" if step is last else f" (step {step.number:,})")
        rows.append(row)
    return rows


def training_curve(steps: Sequence[Step]) -> list[Step]:
    """The mean loss of each group of steps, at the group's middle step."""
    size = -(-len(steps) // MOST_POINTS)
    groups = (steps[start : start + size] for start in range(0, len(steps), size))
    return [group[len(group) // 2]._replace(loss=fmean(step.loss for step in group)) for group in groups]


def held_out_curve(steps: Sequence[Step], key: str) -> list[Step]:
    return [step._replace(loss=step.held_out[key]) for step in steps if key in step.held_out]


def lay_out(runs: Runs) -> list[list[Panel]]:
    """A row for each kind of loss: by tokens, and by time."""
    losses = {"training": {name: training_curve(steps) for name, steps in runs.items()}}
    for key in held_out_keys(runs):
        losses[heading(key)] = {name: held_out_curve(steps, key) for name, steps in runs.items()}
    longest = max(steps[-1].seconds for steps in runs.values())
    unit, seconds = ("hours", 3600) if longest > 7200 else ("minutes", 60) if longest > 120 else ("seconds", 1)
    rows = []
    for kind, curves in losses.items():
        low = min(point.loss for curve in curves.values() for point in curve)
        high = max(point.loss for curve in curves.values() for point in curve if point.tokens > HEAD * curve[-1].tokens)
        y = f"{kind} (nats a token)"
        y_range = (low - (high - low) / 20, high + (high - low) / 10) if high > low else None
        by_tokens = {name: {float(point.tokens): point.loss for point in curve} for name, curve in curves.items()}
        by_time = {name: {point.seconds / seconds: point.loss for point in curve} for name, curve in curves.items()}
        rows.append([Panel(by_tokens, "tokens", y, y_range=y_range), Panel(by_time, unit, y, y_range=y_range)])
    return rows


def caveats(runs: Runs, logs: Mapping[str, Path]) -> Iterator[str]:
    """What makes the table less than a fair comparison."""
    for name, steps in runs.items():
        if lost := (own := steps[-1].number - steps[-1].fork_step) - len(steps):
            yield f"the log of {name} lacks {lost:,} of its {own:,} steps, so its time may be off"
    lasts = [steps[-1] for steps in runs.values()]
    shortest, longest = min(last.tokens for last in lasts), max(last.tokens for last in lasts)
    differ = longest - shortest >= max((last.tokens - last.earlier_tokens) / last.number for last in lasts)
    if differ and all(steps[0].tokens <= shortest for steps in runs.values()):  # A second phase follows its parent.
        yield f"the runs differ in length; --max-tokens {shortest} compares them where the shortest ends"
    saved = {name: found for name, log in logs.items() if log.name == LOG and (found := _progress_of(log.parent))}
    trained = {}
    scored: dict[str, dict[str, Hashable]] = defaultdict(dict)
    for name, progress in saved.items():
        trained[name] = progress.data_digest, *(_held_out(x, progress) for x in progress.sources if x["share"])
        for source in progress.sources:
            if not source["share"]:
                scored[source["name"]][name] = source["digest"], source["held_out_tokens"]
    if sides := _sides(trained):
        yield f"the runs differ in data, held-out part or tokenizer, so their losses may not compare: {sides}"
    for label, digests in scored.items():
        if sides := _sides(digests):
            yield f"the runs differ in the tokens of {label}, so their losses on it may not compare: {sides}"


def _held_out(source: Mapping[str, Any], progress: Progress) -> Hashable:
    return source["held_out_digest"] if progress.data_rules > 2 else (progress.data_rules, source["held_out_tokens"])


def _sides(marks: Mapping[str, Hashable]) -> str | None:
    """The runs, grouped by their marks. None if all have the same."""
    groups = defaultdict(list)
    for name, mark in marks.items():
        groups[mark].append(name)
    return " against ".join(map(", ".join, groups.values())) if len(groups) > 1 else None


def _progress_of(folder: Path) -> Progress | None:
    """None for a run that has saved nothing yet, or whose log alone was copied."""
    saved = (folder / "final", *sorted(folder.glob("checkpoints/step-*"), reverse=True))
    return next(filter(None, map(progress_or_none, saved)), None)


def count(text: str) -> int:
    """As the trainer takes one, such as 1e9."""
    if type(value := read_value("--max-tokens", text)) is not int:
        raise ValueError(text)
    return value


@exit_on_error()
def main(argv: list[str] | None = None) -> None:
    parser = Parser("python -m fla.train.compare", __doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help=f"a run's folder, or a copy of its {LOG}")
    parser.add_argument("--max-tokens", type=count, metavar="N", help="leave out the steps past N tokens")
    parser.add_output("compare.png", f"the plot, as {', '.join(FORMATS)}")
    args = parser.parse_intermixed_args(argv)

    output = args.output.expanduser()
    if output.is_dir() or output.suffix.lower() not in FORMATS:
        raise ValueError(f"--output names the plot's file, ending in one of {', '.join(FORMATS)}, not {output}")
    logs = find_logs(args.runs)
    runs = {name: read_history(log) for name, log in logs.items()}
    if args.max_tokens is not None:
        for name, steps in runs.items():
            if steps[0].tokens > args.max_tokens:
                raise ValueError(f"--max-tokens leaves nothing of {name}, whose log starts at {steps[0].tokens:,}")
            runs[name] = [step for step in steps if step.tokens <= args.max_tokens]
    print(format_table(summarize(runs)), end="\n\n")
    for caveat in caveats(runs, logs):
        print(f"note: {caveat}")
    output.parent.mkdir(parents=True, exist_ok=True)
    save_panels(output, lay_out(runs))
    print(f"saved: {output}")


if __name__ == "__main__":
    main()
