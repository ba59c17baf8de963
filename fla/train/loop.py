"""The training loop, for one process or several."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fla.ops.backend import resolve_impl
from fla.train import atomic, checkpoints, usage
from fla.train.config import TrainConfig
from fla.train.data.batches import Batch, Sequences
from fla.train.folder import RunFolder, check_output, take_folder
from fla.train.inputs import ModelInputs
from fla.train.model import build_model, build_model_config, compile_blocks
from fla.train.optim import build_optimizer, learning_rate_at
from fla.train.origin import Origin
from fla.train.parallel import Processes, reshard, whole
from fla.train.plot import save_plot
from fla.train.trackers import check_trackers, log, start_trackers


class Trainer:
    """One run. Building it checks the config, the device and the data, and only then takes its folder.

    If the folder holds this run, it resumes: `step` is the number of steps done.
    """

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        check_trackers(config)
        self.processes = processes = Processes(config)
        self.device = processes.device
        origin = processes.on_main(lambda: Origin(config))
        if origin.saved:
            processes.check_all(origin.saved.exists(), f"every node must see {origin.saved}; share it")
        self.tokenizer = origin.load_tokenizer()
        model_config = build_model_config(config.model, self.tokenizer, origin.init_from)
        self.impl = resolve_impl(model_config.impl, self.device)
        self._inputs = ModelInputs(config, model_config, processes)
        processes.on_main(lambda: check_output(config))

        corpus = origin.load_corpus(self.tokenizer)
        digest = processes.on_main(lambda: corpus.digest)
        processes.check_all(corpus.digest == digest, f"{config.source} does not hold the same text on every node")
        self.sequences = Sequences(corpus, config.seq_len, config.eval_tokens, origin.rules)
        self._first = origin.first_progress(self.sequences)
        processes.on_main(lambda: origin.check_stored(self._first))

        self.model = build_model(model_config, dataclasses.replace(config, init_from=origin.init_from), self.device)
        self._count_flops = usage.FlopCounter(self.model)
        self._peak = config.peak_tflops or usage.peak_tflops(self.device)
        self._replica = processes.wrap(self.model)
        if config.compile:
            compile_blocks(self.model)
        self.optimizer = build_optimizer(self.model, config)
        self._micro_batch_size = config.micro_batch_size or math.ceil(config.batch_size / processes.teams)

        self.step = self._first.step
        self._started = self._stop_asked = self._stopping = False
        self._resume(model_config.model_type, origin.saved)

    def _resume(self, model_type: str, saved: Path | None) -> None:
        def take() -> Path:
            self._folder = take_folder(self.config, model_type, self._first.data_digest, saved)
            return self._folder.path

        self.folder = self.processes.on_main(take)
        if not self.processes.is_main:
            self._folder = RunFolder(self.folder)
        self._finished = saved == self._folder.final
        try:
            self.processes.check_all(self._folder.metrics.exists(), f"every node must see {self.folder}; share it")
            if saved is not None:
                checkpoints.load(saved, self.model, None if self._finished else self.optimizer)
        except ValueError:
            self._folder.release()
            raise

    def stop(self) -> None:
        """Have `run` save a checkpoint after the step under way, and end. One process's call stops them all."""
        self._stop_asked = True

    def run(self) -> Iterator[dict[str, Any]]:
        """Train, yielding each step's line of metrics.jsonl, and then save final/."""
        config, folder, is_main = self.config, self._folder, self.processes.is_main
        if self._started:
            raise RuntimeError("this Trainer has run, and given up its folder; build a new one to resume")
        self._started = True
        with contextlib.ExitStack() as stack:
            stack.callback(folder.release)
            # If DDP outlived its process group, it would end gloo's threads while holding the GIL, and could deadlock.
            stack.callback(delattr, self, "_replica")
            if self._finished:
                return
            trackers = start_trackers(config, self.folder, self.step) if is_main else []
            for tracker in trackers:
                stack.callback(tracker.finish)
            while self.step < config.steps and not self._stopping:
                metrics = self._train_step(self.step + 1)
                if self._is_due(config.eval_every, self.step + 1):
                    metrics["eval_loss"] = self._evaluate()
                for name, value in metrics.items():
                    if value is not None and not math.isfinite(value):
                        self._plot()
                        raise FloatingPointError(f"{name} is {value} at step {self.step + 1}")
                self.step += 1
                if is_main:
                    folder.append_metrics(metrics)
                    with atomic.writing(self.folder):
                        log(trackers, metrics)
                if self._stopping or self._is_due(config.save_every, self.step):
                    self._save_checkpoint()
                yield metrics
            if self.step == config.steps:
                checkpoints.save(folder.final, self._progress(), self.model, self.tokenizer, self.processes)
                self._finished = True

    def _is_due(self, every: int | None, step: int) -> bool:
        return step == self.config.steps or (every is not None and step % every == 0)

    def _train_step(self, step: int) -> dict[str, Any]:
        config, processes, replica = self.config, self.processes, self._replica
        start = time.perf_counter()
        dealt = processes.deal(self.sequences.of_step(step, config.batch_size, config.seed), self._micro_batch_size)
        replica.train()
        loss, flops = torch.zeros((), device=self.device), 0.0
        for index, (numbers, share) in enumerate(dealt, 1):
            batch = self.sequences.pack(numbers)
            # FSDP does reduce after each: holding back would keep whole gradients on every process.
            holds_back = isinstance(replica, DistributedDataParallel) and index < len(dealt)
            with replica.no_sync() if holds_back else contextlib.nullcontext():  # type: ignore[operator]
                part = self._loss(replica, batch) * share
                (part * processes.count).backward()  # The processes' gradients are averaged.
            loss += part.detach()
            flops += self._count_flops(batch.offsets) / processes.team_size if share else 0
        grad_norm = whole(nn.utils.clip_grad_norm_(self.model.parameters(), config.max_grad_norm or math.inf))

        learning_rate = learning_rate_at(step, self._first.warmup_steps, config)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()

        own = [loss.item(), flops, usage.peak_memory(self.device), self._stop_asked]  # This waits for the device.
        losses, all_flops, memory, stops = processes.gather(
            torch.tensor(own, dtype=torch.float64, device=self.device)
        ).T.cpu()
        self._stopping = bool(stops.any())
        seconds, tokens = time.perf_counter() - start, config.batch_size * config.seq_len
        tflops = all_flops.mean().item() / seconds / 1e12
        return {
            "step": step,
            "loss": losses.sum().item(),
            "learning_rate": learning_rate,
            "grad_norm": grad_norm.item(),
            "tokens": step * tokens,
            "tokens_per_second": tokens / seconds,
            "tflops": tflops,
            "mfu": None if self._peak is None else tflops / self._peak,
            "peak_memory_gb": memory.max().item() / 1e9,
        }

    def _loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """The batch's mean loss or, in a team, this process's part of it."""
        with self.processes.autocast():
            # Outside training the model would return every logit.
            options = {"use_cache": False, "logits_to_keep": int(not model.training)}
            return model(**self._inputs(batch), **options).loss

    @torch.no_grad()
    def _evaluate(self) -> float:
        self.model.eval()
        total = torch.zeros((), device=self.device)
        with torch.compiler.set_stance("force_eager"):  # A few batches do not repay a second graph.
            for numbers, share in self.processes.deal(self.sequences.held_out, self._micro_batch_size):
                batch = self.sequences.pack(numbers)
                tokens = batch.targets.size if share else 0  # The last sequence may be short.
                total += self._loss(self.model, batch) * (tokens / self.sequences.held_out_tokens)
        reshard(self.model)
        return self.processes.gather(total[None]).sum().item()

    def _progress(self) -> checkpoints.Progress:
        return dataclasses.replace(self._first, step=self.step)

    def _save_checkpoint(self) -> None:
        folder, processes = self._folder, self.processes
        if processes.is_main:
            atomic.flush(folder.metrics)  # No checkpoint is to be ahead of the metrics.
        path = folder.checkpoint(self.step)
        checkpoints.save(path, self._progress(), self.model, self.tokenizer, processes, self.optimizer)
        processes.on_main(lambda: folder.prune(self.config.keep_checkpoints))
        self._plot()

    def _plot(self) -> None:
        if self.processes.is_main:
            lines = list(self._folder.read_metrics())
            keys = {"training": "loss", "held out": "eval_loss"}
            curves = {label: {line["step"]: line[key] for line in lines if key in line} for label, key in keys.items()}
            save_plot(self.folder / "loss.png", curves, "step", "loss (nats a token)")
