"""What a run starts from: its config and, if it resumes, what it recorded of things that may since have changed."""

import logging
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from fla.data.mix import Data, Mix, seen_before
from fla.data.sources import RULES
from fla.data.tokenizer import BYTES
from fla.train import checkpoints
from fla.train.config import TrainConfig
from fla.train.folder import resume_point
from fla.train.model import choose_tokenizer

logger = logging.getLogger(__name__)


class Origin:
    """`saved` is the folder to resume from, and `progress` its record. A new run has neither.

    With no output, only `data_digest` can show that a run under runs/ had the same text by another path.
    """

    def __init__(self, config: TrainConfig, data_digest: str | None = None) -> None:
        self.config, self.saved = config, resume_point(config, data_digest)
        self.progress = checkpoints.read_progress(self.saved) if self.saved else None
        self.rules = self.progress.data_rules if self.progress else RULES
        self.init_from = self._kept(config.init_from)

    def _kept(self, name: str | None) -> str | None:
        """A run that resumes needs nothing that may since have changed on the hub, or been pruned by another run."""
        return str(self.saved) if self.saved and name and not Path(name).expanduser().exists() else name

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        name = self.config.tokenizer
        # A copy of one that is written in Python has another fingerprint, and would tokenize the corpus again.
        if name != BYTES and self.saved and (self.saved / "tokenizer.json").exists():
            name = self._kept(name)
        return choose_tokenizer(name, self.init_from)

    def load_data(self, tokenizer: PreTrainedTokenizerBase) -> Data:
        return Data(*self.config.entries, tokenizer, self.rules, self.progress.sources if self.progress else ())

    def first_progress(self, mix: Mix) -> checkpoints.Progress:
        config = self.config
        warmup = config.steps // 10 if config.warmup_steps is None else config.warmup_steps
        return checkpoints.Progress(
            step=self.progress.step if self.progress else 0,
            warmup_steps=self.progress.warmup_steps if self.progress else warmup,
            data_digest=mix.data.digest,
            data_rules=self.rules,
            sources=mix.records(),
        )

    def check_parent(self, progress: checkpoints.Progress) -> None:
        """Check the model in `init_from`, if an earlier run wrote it and this one reads it."""
        parent = Path(self.init_from or "").expanduser()
        if self.init_from and not self.saved and (parent / "training.json").is_file():
            _check_parent(parent, progress)


def _check_parent(folder: Path, progress: checkpoints.Progress) -> None:
    try:
        before = checkpoints.read_progress(folder)
    except ValueError:
        logger.warning("%s has a training.json that this release cannot read, so its weights are not checked", folder)
        return
    if (folder / "model.safetensors").exists():
        try:
            checkpoints.verify(folder, only="model.safetensors")
        except checkpoints.Damaged as damage:
            raise ValueError(
                f"{damage}; copy it again; if you changed it on purpose, delete its training.json"
            ) from None
    if cause := seen_before(before.sources, progress.sources, before.data_rules == progress.data_rules):
        logger.warning("the held-out loss may be too low, since %s may have trained on that text: %s", folder, cause)
