"""A run's folder: config.yaml, metrics.jsonl and final/."""

import copy
import dataclasses
import itertools
import json
from collections.abc import Mapping
from pathlib import Path

import yaml
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fla.train.config import TrainConfig


def claim_folder(config: TrainConfig) -> Path:
    """Make a folder that no other run has, and record in it the config that repeats this run."""
    if config.output is None:
        folder = _fresh_folder(config.model["model_type"])
    else:
        folder = Path(config.output).expanduser()
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise FileExistsError(f"{folder} exists and is not an empty folder; give another --output")
        folder.mkdir(parents=True, exist_ok=True)
    # Mode "x" lets only one of two runs that start together have the folder.
    with open(folder / "config.yaml", "x", encoding="utf-8") as file:
        yaml.safe_dump(dataclasses.asdict(config) | {"output": None}, file, sort_keys=False)
    return folder


def _fresh_folder(name: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    numbers = itertools.count(1)
    while True:
        folder = Path("runs", f"{name}-{next(numbers)}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder


def append_metrics(folder: Path, metrics: Mapping[str, float]) -> None:
    with open(folder / "metrics.jsonl", "a", encoding="utf-8") as file:
        file.write(json.dumps(metrics) + "\n")


def save_final(folder: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Write final/ under another name first, so that it is whole if it is there."""
    partial = folder / "final.partial"
    model.save_pretrained(partial)
    # The impl belongs to the run: a model trained on the kernels must also load on a CPU.
    config = copy.deepcopy(model.config)
    config.impl = None
    config.save_pretrained(partial)
    tokenizer.save_pretrained(partial)
    partial.rename(folder / "final")
