"""Writes a run's checkpoints while training goes on, and its final/."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from fla.cli import atomic
from fla.data.tokenizer import document_marks, to_publish
from fla.models.contract import saving
from fla.models.contract.limits import limits_of, record_length
from fla.train import moments
from fla.train.card import write_card
from fla.train.checkpoints import Progress, checksum, stored_weights, write_progress
from fla.train.config import TrainConfig
from fla.train.optim import Optimizers
from fla.train.parallel import Processes
from fla.train.sharding import whole

Files = dict[str, dict[str, Tensor]]  # Tensors on the host, by their file's name and their own


class Saver:
    """Every process must make the same calls.

    A checkpoint is copied to the host, and then a thread of each process writes that process's part into a partial
    folder. The first process renames it once all parts are on the disk. The threads make no CUDA call.
    """

    def __init__(
        self, model: Any, tokenizer: PreTrainedTokenizerBase, run: TrainConfig, parent: str | None, processes: Processes
    ) -> None:
        self._model, self._tokenizer, self._run, self._processes = model, tokenizer, run, processes
        self._untrained = saving.read_untrained(parent if processes.is_main else None, model)
        self._pending: Future | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self._pending and self._pending.done() and self._pending.exception())

    def wait(self) -> None:
        """Until the checkpoint under way is complete. If it could not be written, every process gets the error."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def begin(self, folder: Path, progress: Progress, optimizers: Optimizers, then: Callable[[], None]) -> None:
        """Start on a checkpoint. The first process calls `then`, from its thread, when that is complete."""
        self.wait()
        processes, untrained, weights = self._processes, self._untrained, stored_weights(self._model)
        owners = moments.dealt(weights, processes.count)
        count = max(owners.values()) + 1
        names = (
            [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] if count > 1 else [SAFE_WEIGHTS_NAME]
        )
        own = self._gather(owners, progress.step)
        files = {names[processes.index]: own} if own else {}
        files |= {f"{saving.UNTRAINED}.safetensors": untrained.tensors} if untrained.tensors else {}
        staged, publishing = moments.Staged(optimizers, processes), contextlib.ExitStack()

        def prepare() -> Path:
            others = untrained.files | {"config.yaml": self._run.to_yaml().encode()}
            if count > 1:
                size, places = sum(x.nbytes for x in weights.values()), {x: names[n] for x, n in owners.items()}
                index = {"metadata": {"total_size": size}, "weight_map": places}
                others[SAFE_WEIGHTS_INDEX_NAME] = json.dumps(index, indent=2).encode()
            partial = publishing.enter_context(atomic.atomic_folder(folder))
            self._write_settings(partial, self._config(), self._tokenizer, others)
            return partial

        def write(publishing: contextlib.ExitStack) -> None:
            def own_part() -> dict[str, str]:
                with _advising(folder):
                    return _write_tensors(partial, files) | {x: checksum(partial / x) for x in staged.write(partial)}

            def publish() -> None:
                write_progress(partial, progress, {name: x for part in parts for name, x in part.items()})
                publishing.close()
                then()

            with publishing:
                parts = processes.in_background(own_part)
                processes.in_background(publish if processes.is_main else lambda: None)

        with publishing:
            partial = processes.on_main(_advising(folder)(prepare))
            processes.check_shared(partial)
            thread = ThreadPoolExecutor(1, "checkpoint")
            self._pending = thread.submit(write, publishing.pop_all())
            thread.shutdown(wait=False)

    def save_final(self, folder: Path, progress: Progress) -> None:
        """The first process writes it alone, since a family's published layout may split or join tensors."""
        model, tokenizer = self._model, to_publish(self._tokenizer, limits_of(self._model.config).max_length)
        weights = self._gather(dict.fromkeys(stored_weights(model), 0), progress.step)

        def write() -> None:
            config = self._config()
            # Not in a checkpoint, whose config may go on with the run: that token's embedding would no longer train.
            pad = tokenizer.pad_token_id
            if pad is not None and getattr(text := config.get_text_config(), "pad_token_id", None) is None:
                text.pad_token_id = pad
            config, tensors = saving.published(model, config, weights, self._untrained)
            others = {name: content for name, content in self._untrained.files.items() if name != saving.WHOLE_CONFIG}
            with _advising(folder), atomic.atomic_folder(folder) as partial:
                self._write_settings(partial, config, tokenizer, others)
                write_progress(partial, progress, _write_tensors(partial, {SAFE_WEIGHTS_NAME: tensors}))
                # The record does not list it, so its owner may edit or delete it.
                write_card(partial, model, self._run, progress.sources, folder.parent / "metrics.jsonl")

        self._processes.on_main(write)

    @torch.no_grad()
    def _gather(self, owners: Mapping[str, int], step: int) -> dict[str, Tensor]:
        """The whole weights that this process is to write. `from_pretrained` cannot join shards."""
        own, finite, trained = {}, {}, dict(self._model.named_parameters())  # A buffer may be a mask of -inf.
        for name, tensor in stored_weights(self._model).items():
            tensor = whole(tensor)
            if name in trained:
                finite[name] = tensor.isfinite().all()
            if owners[name] == self._processes.index:
                own[name] = moments.on_host(tensor)
        if name := next((name for name, holds in finite.items() if not holds), ""):
            raise FloatingPointError(f"{name} is not finite after step {step}")
        return own

    def _config(self) -> Any:
        config, run = saving.config_to_save(self._model), self._run
        states_length = run.model.keys() & {"built", "max_position_embeddings", "model_max_length"}
        record_length(config, run.seq_len, is_only=not (run.init_from or run.fork_from or states_length))
        return config

    def _write_settings(
        self, folder: Path, config: Any, tokenizer: PreTrainedTokenizerBase, others: Mapping[str, bytes]
    ) -> None:
        for name, content in others.items():
            (folder / name).write_bytes(content)
        pad = tokenizer.pad_token_id
        saving.save_config(folder, self._model, config, document_marks(tokenizer)[1] if pad is None else pad)
        tokenizer.save_pretrained(folder)


def _write_tensors(folder: Path, files: Files) -> dict[str, str]:
    """Returns their checksums, once they are on the disk."""
    for name, tensors in files.items():
        save_file(tensors, folder / name, metadata={"format": "pt"})
        (folder / name).chmod(folder.stat().st_mode & 0o666)  # Some releases of safetensors let only the owner read.
        atomic.flush(folder / name)
    return {name: checksum(folder / name) for name in files}


@contextlib.contextmanager
def _advising(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors has a class of its own for a full disk, and tokenizers none.
        advice = "if the disk is full, make room or lower keep_checkpoints, and the run resumes"
        raise OSError(f"{folder} could not be written: {error}; {advice}") from error
