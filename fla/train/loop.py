"""The training loop, for one process or several."""

import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from fla.cli import atomic
from fla.cli.imports import import_all
from fla.cli.tokenizers import vocabulary_of
from fla.data.mix import Mix
from fla.models.contract import Packing, configs, drive
from fla.models.contract.flops import FlopCounter
from fla.models.contract.limits import limits_of
from fla.modules.fp8 import Fp8
from fla.ops.backend import resolve_impl
from fla.reporting.plot import save_plot
from fla.train import checkpoints, usage
from fla.train.config import TrainConfig
from fla.train.experts import ExpertLoad
from fla.train.folder import RunFolder, check_output, take_folder
from fla.train.graphs import Dealt
from fla.train.optim import Optimizers, learning_rate_at
from fla.train.origin import Origin
from fla.train.parallel import Processes
from fla.train.passes import Passes
from fla.train.saver import Saver
from fla.train.sharding import reshard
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
        loaded_from = getattr(model, "name_or_path", None)
        origin = processes.on_main(lambda: Origin(config, None, loaded_from))
        if origin.saved:
            processes.check_shared(origin.saved)
        self.tokenizer = origin.load_tokenizer()
        vocabulary = vocabulary_of(self.tokenizer)
        if model is None:
            is_stored = bool(origin.saved or origin.forked)
            model_config = configs.build_config(config.model, vocabulary, origin.init_from, is_stored)
        else:
            model_config = configs.fit_built_model(model, vocabulary)
        _check_limits(config, model_config)
        self.impl = resolve_impl(impl := configs.impl_of(model_config, config.model), self.device)
        processes.on_main(lambda: check_output(config))

        data = origin.load_data(self.tokenizer)
        digest = processes.on_main(lambda: data.full_digest)
        processes.check_all(data.full_digest == digest, "the data does not hold the same text on every node")
        if config.output is None and origin.saved is None:
            origin = processes.on_main(lambda: Origin(config, data.digest, loaded_from))
            if origin.saved:  # It was only found by the data's digest, and has its own rules and held-out text.
                data = origin.load_data(self.tokenizer)
        self.mix = Mix(data, config.seq_len, config.eval_tokens, origin.start.place)
        self._progress = origin.first_progress(self.mix)
        self._balances = config.balance_experts and self._progress.recipe > 1

        with usage.advising("before the first step", usage.FOR_WEIGHTS):
            self.model = origin.build_model(model_config, processes, model)
            if self._progress.recipe > 1 and origin.init_from:
                _train_start_token(self.model, vocabulary.start)
            self._driver = driver = drive(self.model)
            packing = Packing(
                length=config.seq_len,
                sequences=processes.micro_batch_size,
                in_bf16=processes.in_bf16,
                impl=impl,
                team=processes.team,
                keeps_attention="attn_implementation" in config.model,
                balances_experts=self._balances,
                allows_graphs=config.cuda_graphs is not False,
            )
            driver.prepare(packing)
            reshard(self.model)
            self.model.zero_grad()  # The probe's may be left on the shards, if it ended with the weights gathered.
            self._optimizers = Optimizers(self.model, config)
        self._saver = Saver(self.model, self.tokenizer, config, origin.init_from, processes)
        self.attention, self._experts = driver.attention, ExpertLoad(self.model, processes)
        self._count_flops = FlopCounter(self.model)
        self._peak = config.peak_tflops or usage.peak_tflops(self.device)
        if processes.precision == "fp8":
            self._start_fp8().remove()  # It checks the layers, which stay plain outside `run`.
        if config.compile:
            driver.compile_blocks()
        self._passes = Passes(driver, processes, config.cuda_graphs)
        self._dealt: Dealt | None = None  # The next step's

        self._started = self._stop_asked = self._stopping = False
        self._resume(model_config.model_type, origin.saved)

    @property
    def step(self) -> int:
        return self._progress.step

    @property
    def is_graphed(self) -> bool:
        return self._passes.is_graphed

    def _start_fp8(self) -> Fp8:
        return Fp8(self._driver.blocks("precision=fp8"), self.device, weights_are_whole=not self.processes.sharded)

    def _resume(self, model_type: str, saved: Path | None) -> None:
        def take() -> tuple[Path, float]:
            self._folder = take_folder(self.config, model_type, self._progress.data_digest, saved)
            return self._folder.path, self._folder.seconds

        self.folder, self._seconds = self.processes.on_main(take)
        if not self.processes.is_main:
            self._folder = RunFolder(self.folder)
        self._seconds = max(self._seconds, self._progress.start.seconds)
        self._finished = saved == self._folder.final
        if saved is None and self.config.fork_from:
            saved = Path(self.config.fork_from).expanduser()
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

    def wait_for_checkpoint(self) -> None:
        """Wait until the checkpoint that is being written, if any, is complete. `run` does so before it ends."""
        self._saver.wait()

    def run(self) -> Iterator[dict[str, Any]]:
        """Train, yielding each step's line of metrics.jsonl, and then save final/."""
        config, folder, is_main = self.config, self._folder, self.processes.is_main
        if self._started:
            raise RuntimeError("this Trainer has run, and given up its folder; build a new one to resume")
        self._started = True
        with contextlib.ExitStack() as stack:
            stack.callback(folder.release)
            stack.callback(self._saver.wait)
            if self.processes.precision == "fp8":
                self._driver.fp8 = self._start_fp8()
                stack.callback(self._driver.fp8.remove)
            stack.callback(self._passes.release)
            if self._finished:
                return
            trackers = start_trackers(config, self.folder, self.step) if is_main else []
            for tracker in trackers:
                stack.callback(tracker.finish)
            stack.enter_context(self._experts.watching())
            while self.step < config.steps and not self._stopping:
                step = self.step + 1
                seeds = np.random.SeedSequence([config.seed, step, self.processes.index])
                torch.manual_seed(seeds.generate_state(1)[0])  # So that dropout repeats in a run that resumes.
                advice = usage.advice_for_a_step(config, self.processes.micro_batch_size, self.is_graphed)
                with usage.advising(f"in step {step}", advice), self._driver.packed():
                    metrics = self._train_step(step)
                    if self._is_due(config.eval_every, step):
                        self._passes.make_room()
                        metrics |= self.mix.evaluate(self._evaluate)
                for name, value in metrics.items():
                    if value is not None and not math.isfinite(value):
                        self._plot()
                        raise FloatingPointError(f"{name} is {value} at step {step}")
                self._progress = self._progress._replace(step=step, tokens=metrics["tokens"], seconds=self._seconds)
                if is_main:
                    folder.append_metrics(metrics)
                    with atomic.writing(self.folder):
                        log(trackers, metrics)
                if self._stopping or self._is_due(config.save_every, self.step):
                    self._save_checkpoint()
                yield metrics
            if self.step == config.steps:
                self._saver.save_final(folder.final, self._record())

    def _record(self) -> checkpoints.Progress:
        sequences = (self.step - self._progress.start.step) * self.config.batch_size
        return self._progress._replace(place=self.mix.place_after(sequences, self.config.seed))

    def _is_due(self, every: int | None, step: int) -> bool:
        return step == self.config.steps or (every is not None and step % every == 0)

    def _train_step(self, step: int) -> dict[str, Any]:
        config, processes, began = self.config, self.processes, self._progress.start
        start = time.perf_counter()
        dealt = self._dealt or self._deal(step)
        loss = self._passes(dealt, after_each=self._experts.add_pass)
        learning_rate = learning_rate_at(step, self._progress.warmup_steps, config)
        grad_norm = self._optimizers.step(learning_rate)
        expert_load = self._experts.end_step(learning_rate if self._balances else 0)
        # The GPU is still busy with this step.
        flops = sum(self._count_flops(batch.offsets) for batch, share in dealt if share) / processes.team_size
        self._dealt = self._deal(step + 1) if step < config.steps else None

        stops_here = self._stop_asked or self._saver.has_failed  # Then all learn why, when they next save.
        own = torch.tensor([usage.peak_memory(self.device), flops, stops_here], dtype=torch.float64, device="cpu")
        # The host first waits behind this collective, which can time out. Those in a graph cannot.
        gathered = processes.gather(torch.cat([own.to(self.device, non_blocking=True), loss[None]]))
        peaks, all_flops, stops, losses = gathered.T.cpu()
        self._stopping = bool(stops.any())
        seconds, tokens = time.perf_counter() - start, config.batch_size * config.seq_len
        self._seconds += seconds
        tflops = all_flops.mean().item() / seconds / 1e12
        return {
            "step": step,
            "loss": losses.sum().item(),
            "learning_rate": learning_rate,
            "grad_norm": grad_norm.item(),
            "tokens": began.tokens + (step - began.step) * tokens,
            "seconds": self._seconds,
            "tokens_per_second": tokens / seconds,
            "tflops": tflops,
            "mfu": None if self._peak is None else tflops / self._peak,
            "peak_memory_gb": peaks.max().item() / 1e9,
            **expert_load,
            **began.metrics(),
        }

    def _deal(self, step: int) -> Dealt:
        numbers = self.mix.of_step(step - self._progress.start.step, self.config.batch_size, self.config.seed)
        return [(self.mix.pack(own), share) for own, share in self.processes.deal(numbers)]

    @torch.no_grad()
    def _evaluate(self, held_out: list[int], all_tokens: int) -> float:
        self.model.eval()
        total = torch.zeros((), device=self.device)
        with torch.compiler.set_stance("force_eager"):  # A few batches do not repay a second graph.
            for numbers, share in self.processes.deal(held_out):
                batch = self.mix.pack(numbers)
                tokens = batch.targets.size if share else 0  # The last sequence may be short.
                total += self._driver.loss(self.model, self._driver.inputs(batch))[0] * (tokens / all_tokens)
        reshard(self.model)
        return self.processes.gather(total[None]).sum().item()

    def _save_checkpoint(self) -> None:
        folder, processes = self._folder, self.processes
        if processes.is_main:
            atomic.flush(folder.metrics)  # No checkpoint is to be ahead of the metrics.
        prune = functools.partial(folder.prune, self.config.keep_checkpoints)
        self._saver.begin(folder.checkpoint(self.step), self._record(), self._optimizers, then=prune)
        if self._stopping or self.step == self.config.steps:
            self._saver.wait()
        self._plot()

    def _plot(self) -> None:
        if self.processes.is_main:
            lines = list(self._folder.read_metrics())
            keys = {"training": "loss", "held out": "eval_loss"}
            keys |= {key.replace("eval_loss/", "held out: "): key for line in lines for key in line if "/" in key}
            curves = {label: {line["step"]: line[key] for line in lines if key in line} for label, key in keys.items()}
            save_plot(self.folder / "loss.png", curves, "step", "loss (nats a token)")


def _check_limits(config: TrainConfig, model_config: Any) -> None:
    limits, ranks = limits_of(model_config), config.context_parallel
    if limits.has_table and config.seq_len > (limits.context or 0):
        raise ValueError(
            f"seq_len is {config.seq_len}, and the model has {limits.context} positions (model.max_position_embeddings)"
        )
    if ranks > 1 and limits.min_share is None:
        raise ValueError(f"context_parallel is for our models and patched ones, not {model_config.model_type}")
    if ranks > 1 and (share := config.seq_len // ranks) < (least := limits.min_share or 0):
        raise ValueError(
            f"context_parallel ({ranks}) leaves a process {share} of seq_len's tokens, and "
            f"the convolution's width ({least + 1}) needs {least}"
        )


def _train_start_token(model: Any, start_id: int) -> None:
    """An embedding gives its padding token no gradient, and many tokenizers also start documents with that token."""
    if getattr(embedding := model.get_input_embeddings(), "padding_idx", None) == start_id:
        embedding.padding_idx = None


def _with_built_model(config: TrainConfig, model: PreTrainedModel) -> TrainConfig:
    if config.init_from is not None:
        raise ValueError("init_from and a built model both say where to start; leave one out")
    section = configs.section_of(model)
    if config.model != TrainConfig().model and "built" not in config.model:
        logger.warning("the config's model section is not used, since a built %s is given", section["built"])
    return dataclasses.replace(config, model=section)
