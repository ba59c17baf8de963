"""What a checkpoint holds, whether it is whole, and how it is loaded. `saver.py` writes it.

It is a model folder with the optimizer's state, config.yaml and training.json. Any number of processes can load it.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fla.data.order import Place
from fla.models.contract import saving
from fla.models.contract.loading import load_model
from fla.train import moments
from fla.train.optim import Optimizers
from fla.train.sharding import fill

FORMAT = 4
# Version 0.9 began recipe 2, which balances experts and trains a start token that is also the padding token.
RECIPE = 2


class Damaged(ValueError):
    def __str__(self) -> str:
        folder, cause = self.args
        return f"{folder} is damaged ({cause})"


class Start(NamedTuple):
    """Where a run began. Only a fork's own counts start above 0."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    earlier_tokens: int = 0  # These two were spent on the model before step 1, by other phases.
    earlier_seconds: float = 0.0
    place: Place = Place()

    def metrics(self) -> dict[str, float]:
        """What each line of the log says of the parent."""
        keys = {"fork_step": self.step, "earlier_tokens": self.earlier_tokens, "earlier_seconds": self.earlier_seconds}
        return {key: value for key, value in keys.items() if value}


class Progress(NamedTuple):
    """What training.json holds. The batches and the learning rate follow from it and the config."""

    step: int
    warmup_steps: int  # Recorded, since its default would grow with more steps.
    data_digest: str
    data_rules: int
    sources: list[dict[str, Any]]  # `Mix.records`
    recipe: int = 1  # A run keeps the one that it began with.
    start: Start = Start()
    tokens: int = 0
    seconds: float = 0.0
    place: Place = Place()
    files: Sequence[str] = ()  # The names of those saved beside it
    sha256: Mapping[str, str] = {}  # The tensor files' checksums


def read_progress(folder: Path) -> Progress:
    try:
        fields = json.loads((folder / "training.json").read_text(encoding="utf-8"))
        if (version := fields.pop("format_version")) in range(1, FORMAT + 1):
            if "start" in fields:
                start = Start(**fields["start"] | {"place": Place(**fields["start"]["place"])})
                fields |= {"start": start, "place": Place(**fields["place"])}
            return Progress(**(fields if version > 2 else _with_sources(fields)))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(folder, error) from None
    raise ValueError(f"{folder} has format version {version}, and this release reads up to {FORMAT}; upgrade fla-delta")


def _as_json(record: Any) -> Any:
    return {key: _as_json(x) for key, x in record._asdict().items()} if hasattr(record, "_asdict") else record


def has_optimizer(folder: Path) -> bool:
    return (folder / moments.FOLDER).is_dir() or (folder / "exp_avg.safetensors").exists()


def progress_or_none(folder: Path) -> Progress | None:
    """None if its record is damaged, missing or from a later release."""
    try:
        return read_progress(folder)
    except ValueError:
        return None


def _with_sources(fields: dict[str, Any]) -> dict[str, Any]:
    """Format 2 describes its one source among the other fields, and format 1 has only its digest."""
    path = fields.pop("data", None)
    source = {"name": path, "path": path, "digest": fields["data_digest"], "share": 1.0}
    source |= {key: fields.pop(key, None) for key in ("revision", "commit")}
    source["held_out_tokens"] = fields.pop("held_out_tokens", 0)
    return {"data_rules": 1, "sources": [source]} | fields


def write_progress(folder: Path, progress: Progress, checksums: Mapping[str, str]) -> None:
    """It lists the files that the folder has by now."""
    names = sorted({*checksums, *(path.name for path in folder.iterdir() if path.is_file())})
    fields = {"format_version": FORMAT} | _as_json(
        progress._replace(files=names, sha256=dict(sorted(checksums.items())))
    )
    (folder / "training.json").write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def damage_of(folder: Path, only_weights: bool = False) -> Damaged | None:
    """None if the files are whole. Format 1 has no checksums, so only a cut shows."""
    try:
        progress = read_progress(folder)
    except Damaged as damage:
        return damage
    tensors = [*progress.sha256] or [f"{x}.safetensors" for x in ("model", "exp_avg", "exp_avg_sq")]
    tensors = tensors if progress.sha256 or folder.name != "final" else tensors[:1]
    names = sorted({*tensors, "config.json", "tokenizer_config.json", *(path.name for path in folder.glob("*.json"))})
    if only_weights:  # Their owner may have saved them anew under other names.
        names = tensors = [name for name in tensors if name.startswith("model") and (folder / name).exists()]
    elif missing := [name for name in progress.files if not (folder / name).exists()]:
        return Damaged(folder, f"{missing[0]} is missing")
    for name in names:
        try:
            if name.endswith(".json"):
                json.loads((folder / name).read_bytes())
            else:
                safe_open(folder / name, "pt")
        except (OSError, ValueError, SafetensorError) as error:
            return Damaged(folder, f"{name}: {error}")
    summed = [name for name in tensors if name in progress.sha256]
    with ThreadPoolExecutor() as pool:
        found = zip(summed, pool.map(checksum, (folder / name for name in summed)), strict=True)
        changed = [name for name, own in found if own != progress.sha256[name]]
    return Damaged(folder, f"{changed[0]} does not match its checksum") if changed else None


def checksum(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def load(folder: Path, model: Any, optimizers: Optimizers | None = None) -> None:
    """Fill the model and new optimizers. Each process keeps its own shards."""
    weights = stored_weights(model)
    try:
        with _reading(folder) as stored:
            if optimizers is None and weights.keys() - stored.keys():  # final/ has the layout of `save_pretrained`.
                saved = load_model(folder, kind=saving.class_of(model), config=model.config, dtype=torch.float32)
                fill(weights, saved.state_dict().__getitem__)
            else:
                fill(weights, lambda name: stored[name].get_tensor(name))
        if optimizers is None:
            return
        if (folder / moments.FOLDER).is_dir():
            moments.load(folder, optimizers)
        else:  # Formats 1 to 3 have whole tensors, in a file for each kind.
            for kind, tensors in optimizers.moments().items():
                with safe_open(folder / f"{kind}.safetensors", "pt") as file:
                    fill(tensors, file.get_tensor)
    except KeyError as error:
        raise ValueError(f"{folder} does not fit this run: it has no weight {error}") from None
    except (OSError, SafetensorError, RuntimeError) as error:
        raise ValueError(f"{folder} does not fit this run: {error}") from None
    optimizers.set_steps_done(read_progress(folder).step)


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[dict[str, Any]]:
    """The open file of each weight."""
    names = [name for name in read_progress(folder).sha256 if name.startswith("model")] or ["model.safetensors"]
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(safe_open(folder / name, "pt")) for name in names]
        yield {name: file for file in files for name in file.keys()}  # noqa: SIM118


def stored_weights(model: Any) -> dict[str, Tensor]:
    """The parameters, a tied one once, and the buffers that do not follow from the config."""
    kept = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name in kept}
    return dict(model.named_parameters()) | buffers
