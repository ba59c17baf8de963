"""The training loop, for one process or several."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from fla.cli import atomic
from fla.cli.imports import import_all
from fla.data.batches import Batch
from fla.data.mix import Mix
from fla.models.config import DeltaConfig
from fla.ops.backend import resolve_impl
from fla.reporting.plot import save_plot
from fla.train import checkpoints, graphs, memory, usage
from fla.train.build import build_model, compile_blocks
from fla.train.config import TrainConfig
from fla.train.folder import RunFolder, check_output, take_folder
from fla.train.losses import ForeignLoss, OwnLoss
from fla.train.model import build_model_config, check_positions, fit_built_model, section_of
from fla.train.optim import Optimizers, learning_rate_at
from fla.train.origin import Origin
from fla.train.parallel import Processes
from fla.train.sharding import reshard, whole
from fla.train.trackers import check_trackers, log, start_trackers

logger = logging.getLogger(__name__)


class Trainer:
    """One run. Building it checks the config, the device and the data, and only then takes its folder.

    If the folder holds this run, it resumes: `step` is the number of steps done. A built `model` takes the place of
    the config's, and is trained in place.
    """

    def __init__(self, config: TrainConfig, model: PreTrainedModel | None = None) -> None:
        self.config = config = config if model is None else _with_built_model(config, model)
        check_trackers(config)
        self.processes = processes = Processes(config)
        self.device = processes.device
        import_all(config.imports)
        origin = processes.on_main(lambda: Origin(config))
        if origin.saved:
            processes.check_shared(origin.saved)
        self.tokenizer = origin.load_tokenizer()
        if model is None:
            model_config = build_model_config(config.model, self.tokenizer, origin.init_from)
        else:
            model_config = fit_built_model(model, self.tokenizer)
        check_positions(model_config, config.seq_len)
        is_own = isinstance(model_config, DeltaConfig)
        self.impl = resolve_impl(model_config.impl if is_own else config.model.get("impl"), self.device)
        self._loss: Any = (OwnLoss if is_own else ForeignLoss)(config, model_config, processes)
        processes.on_main(lambda: check_output(config))

        data = origin.load_data(self.tokenizer)
        digest = processes.on_main(lambda: data.full_digest)
        processes.check_all(data.full_digest == digest, "the data does not hold the same text on every node")
        if config.output is None and origin.saved is None:
            origin = processes.on_main(lambda: Origin(config, data.digest))
        self.mix = Mix(data, config.seq_len, config.eval_tokens)
        self.sequences = self.mix.parts[0]  # The first source's, under its own numbers.
        self._first = origin.first_progress(self.mix)
        processes.on_main(lambda: origin.check_parent(self._first))

        with memory.advising("before the first step", memory.FOR_WEIGHTS):
            start = dataclasses.replace(config, init_from=origin.init_from)
            self.model = build_model(model_config, start, processes, model)
            self._loss.prepare(self.model)
            self._replica = processes.wrap(self.model, self._loss.has_unused)
            self._optimizers = Optimizers(self.model, config)
        self.optimizer, self.attention = self._optimizers.adamw, self._loss.attention
        self._count_flops = usage.FlopCounter(self.model)
        self._peak = config.peak_tflops or usage.peak_tflops(self.device)
        if config.compile:
            compile_blocks(self.model)
        self.is_graphed = graphs.are_wanted(self.model, config, processes)
        self._graphed: graphs.GraphedPasses | None = None

        self.step = self._first.step
        self._started = self._stop_asked = self._stopping = False
        self._resume(model_config.model_type, origin.saved)

    def _resume(self, model_type: str, saved: Path | None) -> None:
        def take() -> tuple[Path, float]:
            self._folder = take_folder(self.config, model_type, self._first.data_digest, saved)
            return self._folder.path, self._folder.seconds

        self.folder, self._seconds = self.processes.on_main(take)
        if not self.processes.is_main:
            self._folder = RunFolder(self.folder)
        self._finished = saved == self._folder.final
        try:
            self.processes.check_shared(self._folder.metrics)
            if saved is not None:
                self.processes.check_shared(saved)
                checkpoints.load(saved, self.model, None if self._finished else self._optimizers)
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
            stack.callback(setattr, self, "_graphed", None)  # The graphs hold a pass's memory.
            self.is_graphed = graphs.are_wanted(self.model, config, self.processes)  # The caller may have added hooks.
            advice = memory.advice_for_a_step(config, self.processes, self.is_graphed)
            while self.step < config.steps and not self._stopping:
                step = self.step + 1
                with memory.advising(f"in step {step}", advice), self._loss.during(step):
                    metrics = self._train_step(step)
                    if self._is_due(config.eval_every, step):
                        metrics |= self.mix.evaluate(self._evaluate)
                for name, value in metrics.items():
                    if value is not None and not math.isfinite(value):
                        self._plot()
                        raise FloatingPointError(f"{name} is {value} at step {step}")
                self.step = step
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
        config, processes = self.config, self.processes
        start = time.perf_counter()
        dealt = processes.deal(self.mix.of_step(step, config.batch_size, config.seed))
        if not (self._graphed and self.model.training):  # The GPU would wait while the host visits every module.
            self._replica.train()
        loss, flops = torch.zeros((), device=self.device), 0.0
        for index, (numbers, share) in enumerate(dealt):
            batch = self.mix.pack(numbers)
            loss += self._add_gradients(batch, share, is_first=index == 0, is_last=index == len(dealt) - 1) * share
            flops += self._count_flops(batch.offsets) / processes.team_size if share else 0
        grad_norm = whole(nn.utils.clip_grad_norm_(self.model.parameters(), config.max_grad_norm or math.inf))

        learning_rate = learning_rate_at(step, self._first.warmup_steps, config)
        self._optimizers.step(learning_rate)

        own = [usage.peak_memory(self.device), flops, loss.item(), self._stop_asked]  # This waits for the device.
        peaks, all_flops, losses, stops = processes.gather(
            torch.tensor(own, dtype=torch.float64, device=self.device)
        ).T.cpu()
        self._stopping = bool(stops.any())
        seconds, tokens = time.perf_counter() - start, config.batch_size * config.seq_len
        self._seconds += seconds
        tflops = all_flops.mean().item() / seconds / 1e12
        return {
            "step": step,
            "loss": losses.sum().item(),
            "learning_rate": learning_rate,
            "grad_norm": grad_norm.item(),
            "tokens": step * tokens,
            "seconds": self._seconds,
            "tokens_per_second": tokens / seconds,
            "tflops": tflops,
            "mfu": None if self._peak is None else tflops / self._peak,
            "peak_memory_gb": peaks.max().item() / 1e9,
        }

    def _add_gradients(self, batch: Batch, share: float, is_first: bool, is_last: bool) -> Tensor:
        """Run one of a step's micro-batches, and return its loss."""
        replica = self._replica
        if self.is_graphed:
            in_bf16 = self.processes.precision == "bf16"
            self._graphed = self._graphed or graphs.GraphedPasses(self.model, self._loss, in_bf16)
            return self._graphed(batch, share, adds=not is_first)
        # FSDP does reduce after each: holding back would keep whole gradients on every process.
        holds_back = isinstance(replica, DistributedDataParallel) and not is_last
        with replica.no_sync() if holds_back else contextlib.nullcontext():  # type: ignore[operator]
            loss, objective = self._loss(replica, batch)
            (objective * share * self.processes.count).backward()  # The processes' gradients are averaged.
        return loss.detach()

    @torch.no_grad()
    def _evaluate(self, held_out: list[int], all_tokens: int) -> float:
        self.model.eval()
        total = torch.zeros((), device=self.device)
        with torch.compiler.set_stance("force_eager"):  # A few batches do not repay a second graph.
            for numbers, share in self.processes.deal(held_out):
                batch = self.mix.pack(numbers)
                tokens = batch.targets.size if share else 0  # The last sequence may be short.
                total += self._loss(self.model, batch)[0] * (tokens / all_tokens)
        reshard(self.model)
        return self.processes.gather(total[None]).sum().item()

    def _progress(self) -> checkpoints.Progress:
        return dataclasses.replace(self._first, step=self.step)

    def _save_checkpoint(self) -> None:
        folder, processes = self._folder, self.processes
        if processes.is_main:
            atomic.flush(folder.metrics)  # No checkpoint is to be ahead of the metrics.
        path = folder.checkpoint(self.step)
        checkpoints.save(path, self._progress(), self.model, self.tokenizer, processes, self._optimizers)
        processes.on_main(lambda: folder.prune(self.config.keep_checkpoints))
        self._plot()

    def _plot(self) -> None:
        if self.processes.is_main:
            lines = list(self._folder.read_metrics())
            keys = {"training": "loss", "held out": "eval_loss"}
            keys |= {key.replace("eval_loss/", "held out: "): key for line in lines for key in line if "/" in key}
            curves = {label: {line["step"]: line[key] for line in lines if key in line} for label, key in keys.items()}
            save_plot(self.folder / "loss.png", curves, "step", "loss (nats a token)")


def _with_built_model(config: TrainConfig, model: PreTrainedModel) -> TrainConfig:
    if config.init_from is not None:
        raise ValueError("init_from and a built model both say where to start; leave one out")
    section = section_of(model)
    if config.model != TrainConfig().model and "built" not in config.model:
        logger.warning("the config's model section is not used, since a built %s is given", section["built"])
    return dataclasses.replace(config, model=section)
