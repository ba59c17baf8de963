"""Saves and loads a run's state. A checkpoint is a model folder with the optimizer's moments and training.json.

Tensors are stored whole, so any number of processes can load them.
"""

import copy
import dataclasses
import hashlib
import json
import shutil
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedTokenizerBase

from fla.train.atomic import atomic_folder
from fla.train.parallel import Processes, whole

FORMAT = 2
_MOMENTS = ("exp_avg", "exp_avg_sq")
_ADVICE = "move it away, and the run resumes from the checkpoint before"


@dataclasses.dataclass(frozen=True)
class Progress:
    """What training.json holds. The batches and the learning rate follow from it and the config."""

    step: int
    warmup_steps: int  # Recorded, since its default would grow with more steps.
    data_digest: str
    # Format 1 lacks the rest.
    data_rules: int = 1
    data: str | None = None
    held_out_tokens: int = 0
    revision: str | None = None  # of a hub dataset, as the config named it,
    commit: str | None = None  # and what that was when the run began


def read_progress(folder: Path) -> Progress:
    return _read_record(folder)[0]


def _read_record(folder: Path) -> tuple[Progress, dict[str, str]]:
    try:
        fields = json.loads((folder / "training.json").read_text(encoding="utf-8"))
        if (version := fields.pop("format_version")) in range(1, FORMAT + 1):
            checksums = fields.pop("sha256") if version > 1 else {}
            return Progress(**fields), checksums
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged(folder, error) from None
    raise ValueError(f"{folder} has format version {version}, and this release reads up to {FORMAT}; upgrade fla-delta")


def verify(folder: Path, kinds: Collection[str] = ("model", *_MOMENTS), advice: str = _ADVICE) -> None:
    """Compare the tensors' files with their checksums, which format 1 lacks. Damaged JSON shows by itself."""
    expected = {name: checksum for name, checksum in _read_record(folder)[1].items() if Path(name).stem in kinds}
    try:
        found = _checksums(folder, expected)
    except OSError as error:
        raise _damaged(folder, error, advice) from None
    if changed := [name for name in expected if found[name] != expected[name]]:
        raise _damaged(folder, f"{changed[0]} does not match its checksum", advice)


def _checksums(folder: Path, names: Collection[str]) -> dict[str, str]:
    def checksum(name: str) -> str:
        with open(folder / name, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(checksum, names), strict=True))


def save(
    folder: Path,
    progress: Progress,
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    processes: Processes,
    optimizer: torch.optim.Optimizer | None = None,
) -> None:
    """Every process must call this; the first one writes. With no optimizer the result is just a model folder."""
    # Gathered first: an error halfway through the writing must not leave the others in a collective call.
    files = {kind: _on_host(tensors, processes) for kind, tensors in _files(model, optimizer).items()}

    def write() -> None:
        for name, tensor in files["model"].items():
            if not tensor.isfinite().all():
                raise FloatingPointError(f"{name} is not finite after step {progress.step}")
        with atomic_folder(folder) as partial:
            try:
                for kind, tensors in files.items():
                    save_file(tensors, partial / f"{kind}.safetensors", metadata={"format": "pt"})
                _save_configs(partial, model, tokenizer)
            except Exception as error:  # safetensors has a class of its own for a full disk, and tokenizers none.
                raise OSError(f"{folder} could not be written: {error}") from error
            fields: dict[str, Any] = {"format_version": FORMAT} | dataclasses.asdict(progress)
            fields["sha256"] = _checksums(partial, [f"{kind}.safetensors" for kind in files])
            (partial / "training.json").write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
            for path in partial.glob("*.safetensors"):  # Some releases of safetensors let only the owner read.
                shutil.copymode(partial / "training.json", path)

    processes.on_main(write)


def load(folder: Path, model: Any, optimizer: torch.optim.Optimizer | None = None) -> None:
    """Fill the model and a new optimizer. Each process keeps its own shards."""
    progress = read_progress(folder)
    if optimizer is not None:
        for parameter in model.parameters():
            step = torch.tensor(progress.step, dtype=torch.float32, device=parameter.device)
            optimizer.state[parameter] = {"step": step} | {kind: torch.zeros_like(parameter) for kind in _MOMENTS}
    try:
        for kind, tensors in _files(model, optimizer).items():
            _fill(tensors, folder / f"{kind}.safetensors")
    except (OSError, SafetensorError) as error:
        raise _damaged(folder, error) from None


def _files(model: Any, optimizer: torch.optim.Optimizer | None) -> dict[str, dict[str, Tensor]]:
    files = {"model": dict(model.named_parameters())}
    if optimizer is not None:
        files |= {kind: {name: optimizer.state[p][kind] for name, p in files["model"].items()} for kind in _MOMENTS}
    return files


def _on_host(tensors: Mapping[str, Tensor], processes: Processes) -> dict[str, Tensor]:
    gathered = ((name, whole(tensor.detach())) for name, tensor in tensors.items())
    return {name: tensor.cpu().contiguous() for name, tensor in gathered if processes.is_main}


def _save_configs(folder: Path, model: Any, tokenizer: PreTrainedTokenizerBase) -> None:
    config, generation = copy.deepcopy(model.config), copy.deepcopy(model.generation_config)
    config.impl = None  # The impl belongs to the run: a model trained on the kernels must also load on a CPU.
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    generation.pad_token_id = config.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    for part in (config, generation, tokenizer):
        part.save_pretrained(folder)


@torch.no_grad()
def _fill(tensors: Mapping[str, Tensor], path: Path) -> None:
    with safe_open(path, "pt") as file:
        for name, tensor in tensors.items():
            saved = file.get_tensor(name)
            if isinstance(tensor, DTensor):
                saved = distribute_tensor(saved, tensor.device_mesh, tensor.placements, src_data_rank=None)
            tensor.copy_(saved)


def _damaged(folder: Path, cause: object, advice: str = _ADVICE) -> ValueError:
    return ValueError(f"{folder} is damaged ({cause}); {advice}")
