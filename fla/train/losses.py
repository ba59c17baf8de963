"""A batch's loss, with its documents apart: in fla's own models, and in any other causal LM."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fla.data.batches import Batch
from fla.modules.loss import IGNORED, cross_entropy
from fla.runtime.tracing import mark_dynamic
from fla.train import varlen
from fla.train.config import TrainConfig
from fla.train.inputs import ModelInputs
from fla.train.memory import is_out_of_memory
from fla.train.model import position_limit
from fla.train.parallel import Processes
from fla.train.sharding import reshard

_PROBED_TOKENS = 384


class OwnLoss:
    """Our models take offsets, and find their own loss."""

    attention: str | None = None
    has_unused = False

    def __init__(self, config: TrainConfig, model_config: Any, processes: Processes) -> None:
        self.inputs, self._processes = ModelInputs(config, model_config, processes), processes

    def prepare(self, model: Any) -> None:
        """They need nothing."""

    def during(self, step: int) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()

    def __call__(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """The batch's mean loss or, in a team, this process's part of it; and what to minimise."""
        loss = self.of(model, self.inputs(batch))
        return loss, loss

    def of(self, model: nn.Module, inputs: dict[str, Any], weights: dict[str, Tensor] | None = None) -> Tensor:
        """`weights` stand in for the model's own of those names."""
        # Outside training the model would return every logit.
        inputs = inputs | {"use_cache": False, "logits_to_keep": int(not model.training)}
        with self._processes.autocast():
            return (torch.func.functional_call(model, weights, (), inputs) if weights else model(**inputs)).loss


class ForeignLoss:
    """Any other model learns of the documents from positions that restart, and gives logits.

    Flash attention gets one row, with its offsets. Any other makes a square mask, and gets a row a sequence.
    """

    def __init__(self, config: TrainConfig, model_config: Any, processes: Processes) -> None:
        if processes.team_size > 1:
            raise ValueError(f"context_parallel is for our models and their subclasses, not {model_config.model_type}")
        self._config, self._processes = config, processes

    def prepare(self, model: Any) -> None:
        """Choose the attention, and refuse a model in which a token would see what it must not."""
        processes, self._model_config = self._processes, model.config.get_text_config()
        self._balance = getattr(model, "router_aux_loss_coef", getattr(model, "aux_loss_coef", None))
        attention = self._model_config._attn_implementation
        is_open = processes.precision == "bf16" and "attn_implementation" not in self._config.model
        if is_open and varlen.runs_on(processes.device) and varlen.suits(model):
            self.attention, verdicts = varlen.TRIAL, varlen.start_trial()
            self._probe(model)
            attention = varlen.NAME if verdicts and all(verdicts) else attention
        self.attention = attention
        self._probe(model)

    @contextlib.contextmanager
    def during(self, step: int) -> Iterator[None]:
        """Around forwards and their backwards. Outside, the model keeps its own attention, which can generate."""
        # So that dropout repeats in a run that resumes.
        torch.manual_seed(np.random.SeedSequence([self._config.seed, step, self._processes.index]).generate_state(1)[0])
        config = self._model_config
        own, config._attn_implementation = config._attn_implementation, self.attention
        try:
            yield
        finally:
            config._attn_implementation = own

    def __call__(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """The batch's mean loss, and what to minimise: that, with any loss that balances experts."""
        inputs, targets = self._inputs(batch, self._config.seq_len)
        with self._processes.autocast():
            output = model(**inputs, use_cache=False, return_dict=True)
        loss = cross_entropy(output.logits, targets, None, self._config.model.get("impl")) / batch.targets.size
        imbalance = getattr(output, "aux_loss", None)
        return loss, loss if imbalance is None else loss + self._balance * imbalance

    def _inputs(self, batch: Batch, length: int) -> tuple[dict[str, Any], Tensor]:
        ids, targets, offsets = batch
        is_row = self.attention in (varlen.NAME, varlen.TRIAL) or "flash" in str(self.attention)
        if not is_row and (lacking := -ids.size % length):  # The last held-out sequence may be short.
            widths = (0, 0), (0, lacking)
            ids, targets = np.pad(ids, widths), np.pad(targets, widths, constant_values=IGNORED)
            offsets = np.append(offsets, ids.size)
        documents = np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))
        arrays = {"input_ids": ids, "position_ids": np.arange(ids.size) - offsets[documents], "seq_idx": documents}
        inputs: dict[str, Any] = {
            name: self._on_device(array.reshape(-1, ids.size if is_row else length)) for name, array in arrays.items()
        }
        if is_row:
            bounds = self._on_device(offsets)
            if self._config.compile:
                mark_dynamic(bounds, 0)
            inputs |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": length, "max_length_k": length}
        return inputs, self._on_device(targets)

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._processes.device, non_blocking=True)

    def _probe(self, model: Any) -> None:
        """The logits of some tokens must have a gradient of exactly zero at each token that they may not see."""
        length = max(4, min(self._config.seq_len, _PROBED_TOKENS))
        end = length * min(2, self._processes.micro_batch_size)
        start, stop = end - length + (length // 3 | 1), end - 1
        ids = np.random.default_rng(0).integers(self._model_config.vocab_size, size=(1, end))
        batch = Batch(ids, ids, np.array([*range(0, end, length), start, end], np.int32))
        refusal = f"{model.config.model_type} cannot be trained on packed text"
        try:
            reached = self._reach(model, batch, length, slice(start, stop))
            is_shifted = position_limit(model.config) is not None and self._counts_otherwise(model, ids[:, :length])
        except Exception as error:  # Code that we do not know can fail in any way.
            if is_out_of_memory(error):
                raise
            raise ValueError(f"{refusal}: its step fails with {type(error).__name__}: {error}") from error
        if not reached.isfinite().all():
            raise ValueError(f"{refusal}: its gradients are not finite")
        if is_shifted:
            raise ValueError(f"{refusal}: by itself it does not count positions from 0, as packed documents do")
        if reached[stop:].any():
            raise ValueError(f"{refusal}: a token sees later ones")
        if reached[:start].any():
            raise ValueError(f"{refusal}: a document sees the one before it, although position_ids restart")

    @torch.no_grad()
    def _counts_otherwise(self, model: Any, ids: np.ndarray) -> bool:
        given, places = self._on_device(ids), self._on_device(np.arange(ids.size)[None])
        with self._processes.autocast():
            own, ours = (model.eval()(given, use_cache=False, **more).logits for more in ({}, {"position_ids": places}))
        reshard(model)
        return bool((own - ours).norm() > 0.01 * own.norm())

    def _reach(self, model: Any, batch: Batch, length: int, tokens: slice) -> Tensor:
        """For each token, the size of the gradient that the logits of `tokens` give its embedding."""
        grads: list[Tensor] = []

        def watch(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            output.requires_grad_().register_hook(grads.append)
            return output.clone()  # Some models scale it in place.

        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        try:
            with model.get_input_embeddings().register_forward_hook(watch), self.during(0):
                with self._processes.autocast():
                    logits = model.train()(**self._inputs(batch, length)[0], use_cache=False, return_dict=True).logits
                logits.flatten(0, 1)[tokens].float().logsumexp(1).sum().backward()
            self.has_unused = any(p.requires_grad and p.grad is None for p in model.parameters())
        finally:
            model.zero_grad()
            for name, buffer in buffers.items():
                setattr(model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2], buffer)
        return torch.stack([grad.reshape(math.prod(logits.shape[:2]), -1).abs().amax(1) for grad in grads]).amax(0)
