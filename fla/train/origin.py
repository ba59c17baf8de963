"""What a run starts from: its tokenizer, data and model. One that resumes takes them as it recorded them."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from fla.cli.tokenizers import choose_tokenizer
from fla.data.held_out import Lineage
from fla.data.mix import Data, Mix
from fla.data.sources import RULES
from fla.data.tokenizer import BYTES
from fla.models.contract import drive
from fla.models.contract.loading import load_model, new_model, with_fused_mixers
from fla.train import checkpoints
from fla.train.config import TrainConfig
from fla.train.folder import resume_point
from fla.train.parallel import Processes
from fla.train.parent import DISOWN, check_fork, lineage_of, start_after
from fla.train.sharding import Parked, shard


class Origin:
    """`saved` is the folder to resume from, and `progress` its record. A new run has neither.
    `forked` is the record of `fork_from`, until the fork has a checkpoint of its own.

    With no output, only `data_digest` can show that a run under runs/ had the same text by another path.
    `loaded_from` is the `name_or_path` of a model that the caller has built.
    """

    def __init__(self, config: TrainConfig, data_digest: str | None = None, loaded_from: str | None = None) -> None:
        self.config, self.saved = config, resume_point(config, data_digest)
        self.progress = checkpoints.read_progress(self.saved) if self.saved else None
        self.init_from, self.forked = self._kept(config.init_from), None
        self._followed = self.progress  # The run whose rules and held-out text this one keeps
        if config.fork_from:
            self.init_from = str(self.saved or config.fork_from)
        if config.fork_from and not self.saved:
            self.forked, before = check_fork(config)
            if (before.eval_tokens, before.seq_len) == (config.eval_tokens, config.seq_len):
                self._followed = self.forked
        parent = None if self.progress else self.init_from or loaded_from
        self._lineage = lineage_of(parent)
        self.start = self.progress.start if self.progress else start_after(parent, bool(self.forked))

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
        if followed := self._followed:
            has_lineage = followed.data_rules > 2
            before = Lineage.from_record(followed.sources[0]["lineage_before"]) if has_lineage else Lineage()
            data = Data(*self.config.entries, tokenizer, followed.data_rules, followed.sources, before)
            if self.progress or data.digest == followed.data_digest:  # A fork on other data is a new phase of it.
                return data
        return Data(*self.config.entries, tokenizer, RULES, [], self._lineage)

    def first_progress(self, mix: Mix) -> checkpoints.Progress:
        config, digest, records, forked = self.config, mix.data.digest, mix.records(), self.forked
        if self.progress is None:
            warmup, recipe = (
                (forked.warmup_steps, forked.recipe) if forked else (config.steps // 10, checkpoints.RECIPE)
            )
            warmup = warmup if config.warmup_steps is None else config.warmup_steps
            return checkpoints.Progress(self.start.step, warmup, digest, mix.data.rules, records, recipe, self.start)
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
            if checkpoints.has_optimizer(Path(self.init_from).expanduser()):
                # transformers saves in the layout that it loaded, and final/ is to have the family's published one.
                model._weight_conversions = None
        else:
            with processes.device, parked.building() if processes.sharded else contextlib.nullcontext():
                model = new_model(model_config)
        with_fused_mixers(model, self.config.model.get("impl"))
        if self.config.gradient_checkpointing:
            drive(model).checkpoint_blocks()
        if not processes.sharded:
            processes.share_weights(model.to(processes.device))
            return model
        # Not through accelerate, which skips FSDP on a CPU: this way a CPU tests what a GPU runs.
        options = processes.reshards, parked, processes.shard_size, processes.in_bf16
        shard(model, drive(model).blocks("FSDP2"), processes.device, *options)
        return model

    def _check_parent(self) -> None:
        """Check the weights in `init_from`, if an earlier run wrote them and this one reads them."""
        parent = Path(str(self.init_from)).expanduser()
        is_ours = not (self.saved or self.forked) and (parent / "training.json").is_file()
        if is_ours and (damage := checkpoints.damage_of(parent, only_weights=True)):
            raise ValueError(f"{damage}; copy it again; if you changed it on purpose, {DISOWN}")
