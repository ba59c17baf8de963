"""A run's folder: whose it is, where to resume, and metrics.jsonl."""

import contextlib
import dataclasses
import itertools
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
from transformers.utils import flatten_dict

from fla.cli import atomic
from fla.data.entries import OPTIONS
from fla.reporting.history import read_lines
from fla.train.checkpoints import Progress, damage_of, progress_or_none, read_progress
from fla.train.config import TrainConfig, load_config

logger = logging.getLogger(__name__)

_LOCK = ".lock"
_PATH_KEYS = ("data", "tokenizer", "init_from", "fork_from")
# These leave the result alone.
_FREE_KEYS = {
    *("output", "micro_batch_size", "context_parallel", "gradient_checkpointing", "compile", "timeout_minutes"),
    *("save_every", "keep_checkpoints", "eval_every", "eval_data", "trackers", "peak_tflops", "imports", "cuda_graphs"),
    "shard_size",
}
# These say where the text is, and how it is mixed. A checkpoint's digest proves that it is the same.
_SOURCE_KEYS = {"data", *OPTIONS}
_HEADING = "# The config of this folder's run of fla.train."


class RunFolder:
    """Held by one run at a time, and only ever by runs of one config."""

    def __init__(self, path: Path) -> None:
        self.path, self.final, self.metrics = path, path / "final", path / "metrics.jsonl"
        self.seconds = 0.0  # Those that the steps so far took, once the folder is taken
        self._lock = filelock.FileLock(path / _LOCK, thread_local=False)

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:08}"

    def saved_steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.path.glob("checkpoints/*"))
        return sorted(int(match[1]) for match in matches if match)

    def stored(self, steps: int) -> list[Path]:
        """What a run of so many steps may resume from, the newest first."""
        is_finished = self.final.exists() and (not (record := progress_or_none(self.final)) or record.step == steps)
        return [self.final] * is_finished + [self.checkpoint(step) for step in reversed(self.saved_steps())]

    def latest(self, steps: int) -> Path | None:
        """The newest of those that is whole."""
        stored = self.stored(steps)
        newest = next((path for path in stored if not damage_of(path)), None)
        if stored and not newest:
            advice = "copy it again, or move it away to restart"
            raise ValueError(f"{damage_of(stored[0])}, and no whole checkpoint is left; {advice}")
        return newest

    def check(self, config: TrainConfig, compares_tokens: bool = True) -> None:
        """Raise an error unless the folder is free, or holds a run that `config` may go on with."""
        leftovers = {_LOCK, "config.yaml" + atomic.PARTIAL, "lost+found"}
        if not self.path.is_file() and {path.name for path in self.path.glob("*")} <= leftovers:
            return
        if (before := recorded_config(self.path)) is None:
            raise FileExistsError(f"{self.path} exists and is not a run's folder; give another --output")
        if not (self.saved_steps() or self.final.exists() or any(self.read_metrics())):
            return  # That run never finished a step.
        old, new = _comparable(before), _comparable(config)
        free = _FREE_KEYS | ({"steps"} if config.steps >= before.steps else set())
        free |= {key for key in ("encoding", "revision") if config.output or old[key] is None}
        if compares_tokens and self.stored(config.steps):
            free |= _SOURCE_KEYS
        if "model.built" in old.keys() & new.keys():  # Releases of transformers differ in the keys that a config has.
            free |= old.keys() ^ new.keys()
        if changed := [key for key in old | new if key not in free and old.get(key, ...) != new.get(key, ...)]:
            changes = "; ".join(f"{key} was {_shown(old, key)} and is now {_shown(new, key)}" for key in changed)
            raise FileExistsError(
                f"{self.path} holds another run: {changes}. To resume it, put that back; "
                "for a new run, give another --output"
            )
        if self.final.exists() and not self.stored(config.steps):
            raise FileExistsError(
                f"{self.path} has no checkpoint left; use --init-from {self.final} and a new --output"
            )

    def take(self, config: TrainConfig, data_digest: str, saved: Path | None) -> None:
        """Lock the folder, and put it back to how it was at `saved`, its last checkpoint."""
        self.check(config)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise FileExistsError(f"another run is using {self.path} now; give another --output") from None
        try:
            self.check(config)  # Another run may have had it in between.
            stored = self.stored(config.steps)
            newer = {path: damage_of(path) for path in itertools.takewhile(lambda path: path != saved, stored)}
            if not all(newer.values()) or (saved and saved not in stored):
                raise FileExistsError(f"another run has just written to {self.path}; start this one again")
            progress = read_progress(saved) if saved else None
            if progress and progress.data_digest != data_digest:
                first, *others = config.entries[0]
                cause = "the mix has other tokens, shares or order" if others else f"{first.name} gives other tokens"
                raise ValueError(
                    f"data or tokenizer: {cause} than {self.path} had; "
                    f"put it back, name its --encoding or its --revision, or use --init-from {saved} and a new --output"
                )
            for path, damage in newer.items():
                names = (path.with_name(f"{path.name}.damaged-{number}") for number in itertools.count(1))
                aside = path.rename(next(name for name in names if not name.exists()))
                logger.warning("%s; it is set aside as %s, and the run resumes from %s", damage, aside.name, saved)
            self._rewind(config, progress)
        except BaseException:
            self.release()
            raise

    def is_in_use(self) -> bool:
        with contextlib.suppress(filelock.Timeout), self._lock.acquire(blocking=False):
            return False
        return True

    def release(self) -> None:
        self._lock.release()

    def _rewind(self, config: TrainConfig, progress: Progress | None) -> None:
        first, step = (progress.start.step, progress.step) if progress else (0, 0)
        for pattern in ("checkpoints/step-*", "final*"):
            for path in self.path.glob(pattern + atomic.PARTIAL):
                shutil.rmtree(path)
        self.prune(config.keep_checkpoints)  # Before any write, since the disk may be full.
        atomic.write_file(self.path / "config.yaml", f"{_HEADING}\n{config.to_yaml()}")
        kept = [line for line in self.read_metrics() if line["step"] <= step]
        for line in kept:  # Version 0.7 logged only the speed.
            took = config.batch_size * config.seq_len / line["tokens_per_second"]
            self.seconds = line.get("seconds", self.seconds + took)
        if (lost := step - first - len(kept)) > 0:
            logger.warning("%s has lost %d of its %d steps, which the plot will lack", self.metrics, lost, step - first)
        atomic.write_file(self.metrics, "".join(json.dumps(line) + "\n" for line in kept))

    def read_metrics(self) -> Iterator[dict[str, Any]]:
        """The whole lines. A power cut can leave anything between them."""
        return (line for _, line in read_lines(self.metrics, skips_damage=True)) if self.metrics.exists() else iter(())

    def append_metrics(self, metrics: Mapping[str, Any]) -> None:
        with atomic.writing(self.metrics), open(self.metrics, "a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")

    def prune(self, keep: int) -> None:
        for step in self.saved_steps()[:-keep]:
            atomic.remove_folder(self.checkpoint(step))


def check_output(config: TrainConfig) -> None:
    """What can be known of the output before any work is done."""
    output = Path(config.output or "runs").expanduser()
    for data in (Path(entry.path).expanduser() for entry in itertools.chain(*config.entries) if entry.path):
        if data.is_dir() and output.resolve().is_relative_to(data.resolve()):
            raise ValueError(f"the output {output} is inside the data folder {data}, and would be read as text")
    if config.output is not None:
        RunFolder(output).check(config)


def take_folder(config: TrainConfig, model_type: str, data_digest: str, saved: Path | None) -> RunFolder:
    """The config's output. With none: an unfinished run under runs/ that it may go on with, or else a new folder."""
    if config.output is not None or saved is not None:
        folder = RunFolder(saved.parents[1] if saved and not config.output else Path(str(config.output)).expanduser())
        folder.take(config, data_digest, saved)
        return folder
    numbered = (Path("runs", f"{model_type}-{number}") for number in itertools.count(1))
    unused = (RunFolder(path) for path in numbered if not (path / "config.yaml").exists())
    for folder in itertools.chain(_resumable(config), unused):
        try:
            folder.take(config, data_digest, None)
        except FileExistsError:
            if not Path("runs").is_dir():
                raise
        else:
            break
    return folder


def resume_point(config: TrainConfig, data_digest: str | None = None) -> Path | None:
    """What a run of this config would resume from, for a look before it takes its folder."""
    folders = (folder for folder in _resumable(config, data_digest) if config.output or not folder.is_in_use())
    return next(filter(None, (folder.latest(config.steps) for folder in folders)), None)


def _resumable(config: TrainConfig, data_digest: str | None = None) -> Iterator[RunFolder]:
    """Only folders with a checkpoint or with this very config, so that no other run's is taken unasked."""
    if config.output is None:
        paths = sorted(path for path in Path("runs").glob("*") if re.fullmatch(r".+-\d+", path.name))
        folders = [RunFolder(path) for path in paths if not (path / "final").exists()]
    else:
        folders = [RunFolder(Path(config.output).expanduser())]
    for folder in folders:
        if (stored := folder.stored(config.steps)) or recorded_config(folder.path) == config:
            with contextlib.suppress(FileExistsError):
                # With no output, to name other text is to ask for another run.
                has_tokens = any(x and x.data_digest == data_digest for x in map(progress_or_none, stored))
                folder.check(config, compares_tokens=config.output is not None or has_tokens)
                yield folder


def recorded_config(path: Path) -> TrainConfig | None:
    """None if there is no config.yaml that a run wrote."""
    try:
        with open(path / "config.yaml", "rb") as file:
            return load_config(path / "config.yaml") if file.readline().strip() == _HEADING.encode() else None
    except (FileNotFoundError, NotADirectoryError):
        return None


def _comparable(config: TrainConfig) -> dict[str, Any]:
    settings = dataclasses.asdict(config)
    settings = {key: x for key, x in flatten_dict(settings.pop("model"), "model").items() if x != {}} | settings
    return settings | {key: os.path.normpath(settings[key]) for key in _PATH_KEYS if isinstance(settings[key], str)}


def _shown(settings: Mapping[str, Any], key: str) -> str:
    return json.dumps(settings[key]) if key in settings else "not set"
