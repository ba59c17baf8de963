"""Saves and loads a run's state. A checkpoint is a model folder with the optimizer's moments and training.json.

Tensors are stored whole, so any number of processes can load them.
"""

import hashlib
import json
import shutil
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from fla.cli.atomic import atomic_folder
from fla.data.order import Place
from fla.data.tokenizer import document_marks, to_publish
from fla.models.contract import saving
from fla.models.contract.limits import limits_of, record_length
from fla.models.contract.loading import load_model
from fla.train.card import write_card
from fla.train.config import TrainConfig
from fla.train.optim import Optimizers
from fla.train.parallel import Processes
from fla.train.sharding import fill, whole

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
    return (folder / "exp_avg.safetensors").exists()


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


def damage_of(folder: Path, only: str | None = None) -> Damaged | None:
    """None if the files, or `only` one, are whole. Format 1 has no checksums, so only a cut shows."""
    try:
        progress = read_progress(folder)
    except Damaged as damage:
        return damage
    if missing := [name for name in progress.files if only in (None, name) and not (folder / name).exists()]:
        return Damaged(folder, f"{missing[0]} is missing")
    expected = {name: checksum for name, checksum in progress.sha256.items() if only in (None, name)}
    needed = ["config.json", "tokenizer_config.json", "model.safetensors"]
    needed += [] if folder.name == "final" else ["exp_avg.safetensors", "exp_avg_sq.safetensors"]
    for name in [only] if only else sorted({*needed, *expected, *(path.name for path in folder.glob("*.json"))}):
        try:
            if name.endswith(".json"):
                json.loads((folder / name).read_bytes())
            else:
                safe_open(folder / name, "pt")
        except (OSError, ValueError, SafetensorError) as error:
            return Damaged(folder, f"{name}: {error}")
    found = _checksums(folder, expected)
    changed = [name for name in expected if found[name] != expected[name]]
    return Damaged(folder, f"{changed[0]} does not match its checksum") if changed else None


def _checksums(folder: Path, names: Collection[str]) -> dict[str, str]:
    def checksum(name: str) -> str:
        with open(folder / name, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(checksum, names), strict=True))


class Contents(NamedTuple):
    """What every save of a run holds."""

    model: Any
    tokenizer: PreTrainedTokenizerBase
    config: TrainConfig
    untrained: saving.Untrained


def save(
    folder: Path, progress: Progress, contents: Contents, processes: Processes, optimizers: Optimizers | None = None
) -> None:
    """Every process must call this; the first one writes. With no optimizers the result is just a model folder."""
    model, tokenizer, run, untrained = contents
    tokenizer = tokenizer if optimizers else to_publish(tokenizer, limits_of(model.config).max_length)
    # Gathered first: an error halfway through the writing must not leave the others in a collective call.
    files = {kind: _on_host(tensors, processes) for kind, tensors in _files(model, optimizers).items()}

    def write() -> None:
        for name, _ in model.named_parameters():  # A buffer may be a mask of -inf.
            if not files["model"][name].isfinite().all():
                raise FloatingPointError(f"{name} is not finite after step {progress.step}")
        config, others, pad = saving.config_to_save(model), dict(untrained.files), tokenizer.pad_token_id
        is_given = (
            run.init_from
            or run.fork_from
            or run.model.keys() & {"built", "max_position_embeddings", "model_max_length"}
        )
        record_length(config, run.seq_len, is_only=not is_given)
        if optimizers is None:
            # Not in a checkpoint, whose config may go on with the run: that token's embedding would no longer train.
            if pad is not None and getattr(text := config.get_text_config(), "pad_token_id", None) is None:
                text.pad_token_id = pad
            config, files["model"] = saving.published(model, config, files["model"], untrained)
            others.pop(saving.WHOLE_CONFIG, None)
        else:
            others["config.yaml"] = run.to_yaml().encode()
            files.update({saving.UNTRAINED: untrained.tensors} if untrained.tensors else {})
        with atomic_folder(folder) as partial:
            try:
                for kind, tensors in files.items():
                    save_file(tensors, partial / f"{kind}.safetensors", metadata={"format": "pt"})
                for name, content in others.items():
                    (partial / name).write_bytes(content)
                saving.save_config(partial, model, config, document_marks(tokenizer)[1] if pad is None else pad)
                tokenizer.save_pretrained(partial)
            except Exception as error:  # safetensors has a class of its own for a full disk, and tokenizers none.
                advice = "if the disk is full, make room or lower keep_checkpoints, and the run resumes"
                raise OSError(f"{folder} could not be written: {error}; {advice}") from error
            names = sorted(path.name for path in partial.iterdir())
            if optimizers is None:  # The record does not list it, so its owner may edit or delete it.
                write_card(partial, model, run, progress.sources, folder.parent / "metrics.jsonl")
            record = progress._replace(files=names, sha256=_checksums(partial, [f"{x}.safetensors" for x in files]))
            fields = {"format_version": FORMAT} | _as_json(record)
            (partial / "training.json").write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
            for path in partial.glob("*.safetensors"):  # Some releases of safetensors let only the owner read.
                shutil.copymode(partial / "training.json", path)

    processes.on_main(write)


def load(folder: Path, model: Any, optimizers: Optimizers | None = None) -> None:
    """Fill the model and new optimizers. Each process keeps its own shards."""
    for name, tensors in _files(model, optimizers).items():
        try:
            with safe_open(folder / f"{name}.safetensors", "pt") as file:
                if optimizers is None and tensors.keys() - file.keys():  # final/ has the layout of `save_pretrained`.
                    saved = load_model(folder, kind=saving.class_of(model), config=model.config, dtype=torch.float32)
                    fill(tensors, saved.state_dict().__getitem__)
                else:
                    fill(tensors, file.get_tensor)
        except (OSError, SafetensorError) as error:
            raise ValueError(f"{folder} does not fit this run: {name}.safetensors: {error}") from None
    if optimizers:
        optimizers.set_steps_done(read_progress(folder).step)


def _files(model: Any, optimizers: Optimizers | None) -> dict[str, dict[str, Tensor]]:
    """The model's has the parameters, a tied one once, and the buffers that do not follow from the config."""
    kept = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name in kept}
    return {"model": dict(model.named_parameters()) | buffers} | (optimizers.moments() if optimizers else {})


def _on_host(tensors: Mapping[str, Tensor], processes: Processes) -> dict[str, Tensor]:
    gathered = ((name, whole(tensor.detach())) for name, tensor in tensors.items())
    # Copied even on a CPU, since safetensors refuses tensors that share memory.
    return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in gathered if processes.is_main}
