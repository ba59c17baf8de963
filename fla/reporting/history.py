"""A run's losses by tokens and by time, read from its metrics.jsonl."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_COUNTS = ("step", "tokens", "tokens_per_second")
_OPTIONAL = ("seconds", "fork_step", "earlier_tokens", "earlier_seconds")


class Step(NamedTuple):
    number: int
    tokens: int  # so far, with those of a parent
    seconds: float  # so far, without those of saving and evaluating
    tokens_per_second: float
    loss: float
    held_out: dict[str, float]  # By key, eval_loss or eval_loss/NAME. Most steps have none.
    fork_step: int = 0  # The last step that is in the parent's log
    earlier_tokens: int = 0  # Those before step 1


def read_history(path: Path) -> list[Step]:
    """Version 0.7 logged no `seconds`. Then the tokens since the line before are timed at a line's own speed."""
    steps = [Step(0, 0, 0.0, 0.0, 0.0, {})]
    for where, line in read_lines(path):
        held_out = {key: loss for key, loss in line.items() if key.split("/")[0] == "eval_loss" and loss is not None}
        counts = (*_COUNTS, *line.keys() & _OPTIONAL)
        for key in (*counts, "loss", *held_out):
            if key not in line:
                raise ValueError(f"{where} has no {key}, which the trainer logs at every step")
            if type(value := line[key]) not in (int, float) or not math.isfinite(value):
                raise ValueError(f"{where}: {key} is {json.dumps(value)}, not a finite number")
            if key in counts and value <= 0:
                raise ValueError(f"{where}: {key} is {value}, and must be positive")
        last, speed, earlier = steps[-1], line["tokens_per_second"], int(line.get("earlier_tokens", 0))
        number, tokens = int(line["step"]), earlier + int(line["tokens"])
        if number <= last.number or tokens <= last.tokens:
            raise ValueError(
                f"{where}: step {number} at {tokens:,} tokens follows step {last.number} at {last.tokens:,}; "
                "a log holds one run, with each step once and in order"
            )
        seconds = line.get("seconds", last.seconds + (tokens - last.tokens) / speed) + line.get("earlier_seconds", 0)
        steps.append(Step(number, tokens, seconds, speed, line["loss"], held_out, line.get("fork_step", 0), earlier))
    if len(steps) == 1:
        raise ValueError(f"{path} has no finished step")
    return steps[1:]


def read_lines(path: Path, skips_damage: bool = False) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each step's metrics, with where they stand. A run under way, or killed, can leave the last line unfinished."""
    with open(path, "rb") as file:
        for number, data in enumerate(file, 1):
            where, fault = f"{path}, line {number}", "one step's metrics: it is no JSON object"
            try:
                line = json.loads(data.decode("utf-8-sig"))
            except UnicodeDecodeError:
                line, fault = None, "UTF-8 text, as the trainer writes it"
            except json.JSONDecodeError as error:
                if data.isspace() or not data.endswith(b"\n"):
                    continue
                line, fault = None, f"one step's metrics as JSON: {error.msg}"
            if isinstance(line, dict):
                yield where, line
            elif not skips_damage:
                raise ValueError(f"{where} is not {fault}")
