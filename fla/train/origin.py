"""What a run starts from: its tokenizer, data and model. One that resumes takes them as it recorded them."""

import contextlib
import re
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from fla.cli.tokenizers import choose_tokenizer
from fla.data.held_out import ByPosition, Lineage
from fla.data.mix import Data, Mix
from fla.data.sources import RULES
from fla.data.tokenizer import BYTES
from fla.models.contract import drive
from fla.models.contract.loading import load_model, new_model, with_fused_mixers
from fla.train import checkpoints
from fla.train.config import TrainConfig
from fla.train.folder import recorded_config, resume_point
from fla.train.parallel import Processes
from fla.train.sharding import Parked, shard

_DISOWN = "delete its training.json"


class Origin:
    """`saved` is the folder to resume from, and `progress` its record. A new run has neither.

    With no output, only `data_digest` can show that a run under runs/ had the same text by another path.
    `loaded_from` is the `name_or_path` of a model that the caller has built.
    """

    def __init__(self, config: TrainConfig, data_digest: str | None = None, loaded_from: str | None = None) -> None:
        self.config, self.saved = config, resume_point(config, data_digest)
        self.progress = checkpoints.read_progress(self.saved) if self.saved else None
        self.init_from = self._kept(config.init_from)
        self._lineage = Lineage() if self.progress else _lineage_of(config.init_from or loaded_from)
        if self.progress and self.progress.data_rules > 2:
            self._lineage = Lineage.from_record(self.progress.sources[0]["lineage_before"])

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
        rules, records = (self.progress.data_rules, self.progress.sources) if self.progress else (RULES, [])
        return Data(*self.config.entries, tokenizer, rules, records, self._lineage)

    def first_progress(self, mix: Mix) -> checkpoints.Progress:
        config, digest, records = self.config, mix.data.digest, mix.records()
        if self.progress is None:
            warmup = config.steps // 10 if config.warmup_steps is None else config.warmup_steps
            return checkpoints.Progress(0, warmup, digest, RULES, records, checkpoints.RECIPE)
        if self.progress.data_digest == digest:
            for old, new in zip(self.progress.sources, records, strict=False):
                if old["share"] and old.get("held_out_digest") not in (None, new["held_out_digest"]):
                    raise ValueError(f"{new['name']} has the tokens that {self.saved} had, but from other text")
        return self.progress._replace(data_digest=digest, sources=records)

    def build_model(self, model_config: PreTrainedConfig, processes: Processes, model: Any = None) -> Any:
        """New, loaded or the caller's: in float32, on the device, and under FSDP2 in shards.

        New weights depend on the seed and the kind of device, not on the processes.
        """
        torch.manual_seed(self.config.seed)
        parked = Parked()
        if model is not None:
            model.float()
        elif self.init_from is not None:
            processes.on_main(self._check_parent)
            model = load_model(self.init_from, config=model_config, dtype=torch.float32)
        else:
            with processes.device, parked.building() if processes.sharded else contextlib.nullcontext():
                model = new_model(model_config)
        with_fused_mixers(model, self.config.model.get("impl"))
        if self.config.gradient_checkpointing:
            drive(model).checkpoint_blocks()
        if not processes.sharded:
            return model.to(processes.device)
        # Not through accelerate, which skips FSDP on a CPU: this way a CPU tests what a GPU runs.
        shard(model, drive(model).blocks("FSDP2"), processes.device, processes.reshards, parked)
        return model

    def _check_parent(self) -> None:
        """Check the weights in `init_from`, if an earlier run wrote them and this one reads them."""
        parent, weights = Path(str(self.init_from)).expanduser(), "model.safetensors"
        is_ours = not self.saved and (parent / "training.json").is_file() and (parent / weights).is_file()
        if is_ours and (damage := checkpoints.damage_of(parent, only=weights)):
            raise ValueError(f"{damage}; copy it again; if you changed it on purpose, {_DISOWN}")


def _lineage_of(name: str | None, later: tuple[Path, ...] = ()) -> Lineage:
    """Nothing is known of a model that no run of ours wrote, so it counts as trained on nothing."""
    if not name or not ((folder := Path(name).expanduser().resolve()) / "training.json").is_file():
        is_lost = later and re.search(r"(final|step-\d+)/?$", name or "")
        return Lineage.by_position({}) if is_lost else Lineage()
    try:
        progress = checkpoints.read_progress(folder)
    except ValueError as error:
        raise ValueError(f"{error}. To start from it with no check of the held-out text, {_DISOWN}") from None
    if progress.data_rules > 2:
        return Lineage.from_record(progress.sources[0]["lineage"])

    config = recorded_config(folder.parent) or recorded_config(folder.parent.parent)
    trained = [source for source in progress.sources if source["share"]]
    if progress.data_rules == 2:
        own = {source["digest"]: ByPosition(2, source["held_out_tokens"], 0) for source in trained}
    else:
        own = {x["digest"]: ByPosition(1, config.eval_tokens, config.seq_len) for x in trained} if config else {}
    # That run may itself have been a second phase. Then only what both held out is unseen.
    earlier = _lineage_of(config.init_from, (*later, folder)) if config and folder not in later else Lineage()
    if not earlier.has_keys:
        pairs = ((digest, own[digest], earlier.positions[digest]) for digest in own.keys() & earlier.positions.keys())
        own = {digest: min(a, b) for digest, a, b in pairs if a == b or a.rules == b.rules == 2}
    return Lineage.by_position(own)
