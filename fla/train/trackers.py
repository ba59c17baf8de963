"""Starts accelerate's trackers so that a resumed run goes on with its own curves."""

import dataclasses
import importlib.util
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate.tracking import GeneralTracker, TensorBoardTracker, WandBTracker

from fla.cli.atomic import write_file
from fla.train.config import TrainConfig


def check_trackers(config: TrainConfig) -> None:
    # accelerate would leave a missing one out without a word.
    for name in config.trackers:
        if importlib.util.find_spec(name) is None:
            raise ValueError(f"trackers names {name}, which is not installed; run: pip install {name}")


def log(trackers: list[GeneralTracker], metrics: Mapping[str, Any]) -> None:
    values = {name: value for name, value in metrics.items() if name != "step" and value is not None}
    for tracker in trackers:
        # W&B would hold a numbered step back until the next one comes.
        tracker.log(values, step=metrics["step"], **({"commit": True} if tracker.name == "wandb" else {}))


def start_trackers(config: TrainConfig, folder: Path, done: int) -> list[GeneralTracker]:
    """`done` is the number of steps that the run already has."""
    trackers: list[GeneralTracker] = []
    if "tensorboard" in config.trackers:
        trackers.append(TensorBoardTracker("tensorboard", folder, purge_step=done + 1))
    if "wandb" in config.trackers:
        id_file = folder / "wandb-id.txt"
        if not done or not id_file.exists():
            write_file(id_file, uuid.uuid4().hex)
        options = {"id": id_file.read_text(), "resume": "allow", "name": folder.name, "dir": str(folder)}
        project = os.environ.get("WANDB_PROJECT", "fla")
        trackers.append(WandBTracker(project, config=dataclasses.asdict(config), allow_val_change=True, **options))
    for tracker in trackers:
        tracker.start()
    return trackers
