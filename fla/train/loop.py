"""The training loop, for one process or several."""

import contextlib
import math
import os
import time
from collections.abc import Iterator

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from transformers import AutoModelForCausalLM

from fla.ops.backend import resolve_impl
from fla.train import output
from fla.train.config import TrainConfig
from fla.train.data import batch_indices, micro_batches, split_sequences
from fla.train.model_config import build_model_config
from fla.train.optim import build_optimizer, learning_rate_at
from fla.train.text import read_documents
from fla.train.tokenizer import byte_tokenizer, encode_documents


class Trainer:
    """One run. Building it checks the config, the device and the data, and only then makes its folder."""

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        self.tokenizer = byte_tokenizer()
        model_config = build_model_config(config.model, self.tokenizer)
        self.accelerator = _build_accelerator(config)
        self.device = self.accelerator.device
        self.impl = resolve_impl(model_config.impl, self.device)
        self.micro_batch_size = config.micro_batch_size or config.batch_size // self.accelerator.num_processes

        tokens = encode_documents(read_documents(config.data))
        self.train_data, self.eval_data = split_sequences(tokens, config.seq_len, config.eval_tokens)

        set_seed(config.seed)
        with self.device:
            self.model = AutoModelForCausalLM.from_config(model_config)
        self.model.generation_config.pad_token_id = self.tokenizer.pad_token_id
        self.optimizer = build_optimizer(self.model, config)
        self._replica = self.accelerator.prepare(self.model)
        self.folder = output.claim_folder(config) if self.accelerator.is_main_process else None

    def run(self) -> Iterator[dict[str, float]]:
        """Train, yielding each step's line of metrics.jsonl, and then save final/."""
        config = self.config
        for step in range(1, config.steps + 1):
            metrics = self._train_step(step)
            if step == config.steps or (config.eval_every and step % config.eval_every == 0):
                metrics["eval_loss"] = self._evaluate()
            for name, value in metrics.items():
                if not math.isfinite(value):
                    raise FloatingPointError(f"{name} is {value} at step {step}; a lower learning_rate may help")
            if self.folder:
                output.append_metrics(self.folder, metrics)
            yield metrics
        if self.folder:
            output.save_final(self.folder, self.model, self.tokenizer)

    def _train_step(self, step: int) -> dict[str, float]:
        config, accelerator = self.config, self.accelerator
        start = time.perf_counter()
        indices = batch_indices(step, config.batch_size, len(self.train_data), config.seed)
        own = self.train_data[indices[accelerator.process_index :: accelerator.num_processes]]
        batches = micro_batches(own, self.micro_batch_size, self.device)

        self._replica.train()
        loss = torch.zeros((), device=self.device)
        for ids in batches:
            with contextlib.nullcontext() if ids is batches[-1] else accelerator.no_sync(self._replica):
                share = self._replica(input_ids=ids, labels=ids, use_cache=False).loss * (len(ids) / len(own))
                accelerator.backward(share)
            loss += share.detach()
        grad_norm = accelerator.clip_grad_norm_(self.model.parameters(), config.max_grad_norm or math.inf)

        learning_rate = learning_rate_at(step, config)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()

        tokens = config.batch_size * config.seq_len
        return {
            "step": step,
            "loss": accelerator.reduce(loss, "mean").item(),
            "learning_rate": learning_rate,
            "grad_norm": grad_norm.item(),
            "tokens": step * tokens,
            # Last, because reading the loss is what waits for the device.
            "tokens_per_second": tokens / (time.perf_counter() - start),
        }

    @torch.no_grad()
    def _evaluate(self) -> float:
        accelerator = self.accelerator
        own = self.eval_data[accelerator.process_index :: accelerator.num_processes]
        total = torch.zeros((), device=self.device)
        # The bare model: processes may have different numbers of batches, and the replica's calls are collective.
        self.model.eval()
        for ids in micro_batches(own, self.micro_batch_size, self.device):
            total += self.model(input_ids=ids, labels=ids, use_cache=False).loss * len(ids)
        return accelerator.reduce(total, "sum").item() / len(self.eval_data)


def _build_accelerator(config: TrainConfig) -> Accelerator:
    cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true") or not torch.cuda.is_available()
    precision = config.precision or ("float32" if cpu else "bf16")
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if launched not in ("no", precision):
        raise ValueError(f"accelerate is set to {launched} but this run uses {precision}; set the key precision")
    # Read from the environment, because on a CPU accelerate drops these without a word.
    for plugin in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
        if os.environ.get(f"ACCELERATE_USE_{plugin}", "").lower() == "true":
            raise ValueError(f"accelerate is set to use {plugin}, and the trainer runs on one device or with DDP only")
    # Without cpu=True, processes launched on a CPU would each train alone.
    accelerator = Accelerator(cpu=cpu, mixed_precision="bf16" if precision == "bf16" else "no")
    if accelerator.gradient_accumulation_steps != 1:
        raise ValueError("accelerate is set to accumulate gradients; set batch_size and micro_batch_size instead")
    if config.batch_size % accelerator.num_processes:
        raise ValueError(f"batch_size {config.batch_size} does not divide among {accelerator.num_processes} processes")
    return accelerator
