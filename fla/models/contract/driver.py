"""Runs any causal LM: its loss on packed documents, its blocks, and its cache."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_layers import GradientCheckpointingLayer

from fla.layers import softmax
from fla.layers.attention import Attention
from fla.layers.documents import Documents
from fla.models.config import DeltaConfig
from fla.models.contract.experts import needs_aux_loss
from fla.models.contract.limits import angles_depend_on_length, limits_of
from fla.models.contract.probe import TRIAL, can_take_ours, has_ours, reach
from fla.models.decoder import CACHE_KEY
from fla.models.patching.families import stock_mixer
from fla.modules.fp8 import Fp8
from fla.modules.loss import IGNORED, cross_entropy, divided
from fla.ops.availability import has_kernels
from fla.ops.cp import build_cp_context
from fla.runtime.autograd import are_saved_tensors_hooked
from fla.runtime.modules import is_watched
from fla.runtime.rehearsal import leaving_no_trace
from fla.runtime.tracing import mark_dynamic

_PROBED_TOKENS = 384

# Sequences in one row: the ids and their targets, each [1, T], and the offsets at which documents start, with the end
Batch = tuple[np.ndarray, np.ndarray, np.ndarray]


class Packing(NamedTuple):
    """How a run gives its batches to the model."""

    length: int  # of a sequence
    sequences: int  # in a batch, at most
    in_bf16: bool = False
    impl: str | None = None
    team: Any = None  # The process group that shares each batch's tokens
    keeps_attention: bool = False  # Whether the user has named one
    balances_experts: bool = False
    allows_graphs: bool = True  # Whether a patched model may replay its short passes


def drive(model: Any) -> "Driver":
    return (_OwnDriver if isinstance(model.config, DeltaConfig) else Driver)(model)


class Driver:
    """Goes by transformers' conventions: positions that restart mark the documents, and the model gives logits."""

    attention: str | None = None  # The implementation that `prepare` has chosen
    has_unused = False  # Whether a pass can leave a parameter without a gradient
    fp8: Fp8 | None = None  # For the training passes
    _named: str | None = None  # What the config then names, if not its own
    _is_compiled = False
    _may_recompute_otherwise = False  # Until the compiler has seen every block

    def __init__(self, model: Any) -> None:
        self.model, self.limits = model, limits_of(model.config)
        self.name: str = model.config.name_or_path or type(model).__name__

    # Blocks

    def blocks(self, needed_by: str) -> list[nn.Module]:
        names = self.model._no_split_modules or ()

        def within(module: nn.Module) -> list[nn.Module]:
            if isinstance(module, GradientCheckpointingLayer) or type(module).__name__.removeprefix("FSDP") in names:
                return [module]
            return [block for child in module.children() for block in within(child)]

        if not (blocks := list(dict.fromkeys(within(self.model)))):
            name = type(self.model).__name__
            raise ValueError(f"{needed_by} goes block by block: name {name}'s in its _no_split_modules")
        return blocks

    def checkpoint_blocks(self) -> None:
        # Newer releases of transformers warn of the older name.
        getattr(self.model, "activation_checkpointing_enable", self.model.gradient_checkpointing_enable)()

    def compile_blocks(self) -> None:
        """One graph serves all of a kind, names stay as they are, and FSDP's hooks stay outside it.

        So does the checkpointing: at a graph break inside a checkpoint, the compiler gives up on the whole block.
        """
        if torch.cuda.is_available():
            torch.cuda.init()  # Even for a run on the CPU the compiler would, and torch refuses that in a checkpoint.
        self._is_compiled = True
        for block in self.blocks("compile"):
            self._compile(block)
            if getattr(block, "gradient_checkpointing", False):
                block.gradient_checkpointing = False  # type: ignore[assignment]
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)

    def _compile(self, block: Any) -> None:
        # It may have parts that no graph can hold, such as a loop over its experts.
        block.forward = torch.compile(block.forward, fullgraph=False)
        self._may_recompute_otherwise |= getattr(block, "gradient_checkpointing", False)

    def graph_obstacle(self) -> str | None:
        """Why a CUDA graph cannot stand for a forward and backward pass, if the model shows that without a trial."""
        model, device = self.model, self.model.device
        has_mixers = isinstance(model.config, DeltaConfig) or hasattr(model, "fla_patch")
        lacks_kernels = self._packing.impl == "reference" or (device.type == "cuda" and not has_kernels(device, True))
        if has_mixers and lacks_kernels:
            return "impl='reference' reads values on the host"
        return self.hooks_obstacle()

    def hooks_obstacle(self) -> str | None:
        has_forwards = not self._is_compiled and any("forward" in vars(x) for x in self.model.modules())
        if has_forwards or is_watched(self.model) or are_saved_tensors_hooked():
            return "a graph would skip the model's hooks, which include those of a device_map over several devices"
        return None

    # The loss

    def prepare(self, packing: Packing) -> None:
        """Choose the attention, and refuse a model in which a token would see what it must not."""
        self._packing, model = packing, self.model
        if packing.team is not None and not hasattr(model, "fla_patch"):
            raise ValueError(f"context_parallel is for our models and patched ones, not {model.config.model_type}")
        if hasattr(model, "fla_patch"):
            model.get_decoder().allows_graphs = packing.allows_graphs
        self._aux_weight = getattr(model, "router_aux_loss_coef", getattr(model, "aux_loss_coef", None))
        self._asks_aux = bool(packing.balances_experts and self._aux_weight and needs_aux_loss(model))
        own = model.config.get_text_config()._attn_implementation
        self.attention = softmax.NAME if own == "sdpa" and has_ours(model) else own
        if self.attention == "sdpa" and not packing.keeps_attention:
            self.attention, self._named = softmax.NAME, TRIAL
            if can_take_ours(model, self._run_trial):
                self._named = softmax.NAME
                with contextlib.suppress(ValueError):  # Some other part of it may depend on the mask.
                    return self._check_packing()
            self.attention, self._named = own, None
        self._check_packing()

    @contextlib.contextmanager
    def packed(self) -> Iterator[None]:
        """Around forward passes and their backward passes. Outside, the model has its own attention, to generate."""
        config = self.model.config.get_text_config()
        own = config._attn_implementation
        config._attn_implementation = self._named or own
        try:
            yield
        finally:
            config._attn_implementation = own

    def inputs(self, batch: Batch) -> dict[str, Any]:
        """What `loss` takes: a row for each sequence or, for transformers' flash attention, one row with offsets."""
        if (team := self._packing.team) is None:
            return self._inputs(batch, self._packing.length)
        count, ranks, least = batch[0].size, team.size(), self.limits.min_share or 0
        *rows, bounds = _padded(batch, ranks * max(math.ceil(count / ranks), least))
        context = build_cp_context(self._on_device(bounds), team, least + 1, torch.from_numpy(bounds))
        self._varying(context.cu_seqlens)
        ids, targets = (self._on_device(np.split(row, ranks, axis=1)[context.rank]) for row in rows)
        return {"input_ids": ids, "shift_labels": targets, "cp_context": context, "num_items_in_batch": count}

    def loss(self, call: Callable, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """The mean loss or, in a team, this rank's part of it; and what to minimise, with any auxiliary loss.

        `call` is the model, or a wrapper of it.
        """
        inputs = inputs | ({"output_router_logits": True} if self._asks_aux and self.model.training else {})
        config = self.model.config.get_text_config()
        adds_aux = inputs.get("output_router_logits", getattr(config, "output_router_logits", False))
        if hasattr(self.model, "fla_patch") and not adds_aux:  # Its own loss never holds all the logits.
            loss = self._forward(call, **inputs, labels=inputs["shift_labels"]).loss
            return loss, loss
        targets, count = inputs.pop("shift_labels"), inputs.pop("num_items_in_batch", None)
        output = self._forward(call, **inputs)
        loss = divided(cross_entropy(output.logits, targets, None, self._packing.impl), targets, count)
        imbalance, ranks = getattr(output, "aux_loss", None), self._packing.team.size() if self._packing.team else 1
        return loss, loss if imbalance is None else loss + self._aux_weight * imbalance / ranks

    def add_gradients(self, call: Callable, inputs: dict[str, Any], weight: float, is_first: bool) -> Tensor:
        """A forward and backward pass, with the objective times `weight`. A step's first has new weights."""
        with self.fp8.training_pass(weights_changed=is_first) if self.fp8 else contextlib.nullcontext():
            if self._may_recompute_otherwise:
                # Blocks share their code. Where the compiler gives up on one, it drops the graphs of the earlier ones,
                # whose recomputation would then save other tensors than their forward pass did.
                with leaving_no_trace(self.model, self.model.device):
                    self.loss(call, inputs)
                self._may_recompute_otherwise = False
            loss, objective = self.loss(call, inputs)
            (objective * weight).backward()
        return loss.detach()

    def _inputs(self, batch: Batch, length: int) -> dict[str, Any]:
        ids, targets, offsets = _padded(batch, math.ceil(batch[0].size / length) * length)
        numbers = np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))
        arrays = {"input_ids": ids, "position_ids": np.arange(ids.size) - offsets[numbers], "seq_idx": numbers}
        width = ids.size if "flash" in str(self.attention) else length
        inputs = {name: self._on_device(array.reshape(-1, width)) for name, array in arrays.items()}
        return inputs | {"shift_labels": self._on_device(targets), "offsets": self._on_device(offsets)}

    def _marks(self, ids: Tensor, offsets: Tensor) -> dict[str, Any]:
        """The keywords that take the offsets. `inputs` has only tensors, which a graph can exchange for others."""
        if self.attention == softmax.NAME:
            return {"documents": Documents(ids, offsets=offsets)}
        length = self._packing.length
        marks = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": length, "max_length_k": length}
        return marks if "flash" in str(self.attention) else {}

    def _logits(self, **inputs: Any) -> Tensor:
        inputs.pop("shift_labels", None)
        return self._forward(self.model, **inputs).logits

    @torch.no_grad()
    def _run_trial(self) -> None:
        ids = np.zeros((1, 2), np.int64)
        self.model.eval()
        with self.packed():
            self._logits(**self._inputs((ids, ids, np.array([0, 1, 2])), 2))

    def _forward(self, call: Callable, offsets: Tensor | None = None, **inputs: Any) -> Any:
        if offsets is not None:
            inputs |= self._marks(inputs["input_ids"], self._varying(offsets))
        with torch.autocast(self.model.device.type, torch.bfloat16, enabled=self._packing.in_bf16):
            return call(**inputs, use_cache=False, return_dict=True)

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.model.device, non_blocking=True)

    def _varying(self, offsets: Tensor) -> Tensor:
        if self._is_compiled:
            mark_dynamic(offsets, 0)
        return offsets

    def _check_packing(self) -> None:
        model, length = self.model, max(4, min(self._packing.length, _PROBED_TOKENS))
        end = length * min(2, self._packing.sequences)
        start, stop = end - length + (length // 3 | 1), end - 1
        ids = np.random.default_rng(0).integers(model.config.get_text_config().vocab_size, size=(1, end))
        inputs = self._inputs((ids, ids, np.array([*range(0, end, length), start, end], np.int32)), length)
        row, logits = inputs["shift_labels"][:, :length], self._logits
        refusal = f"{model.config.model_type} cannot be trained on packed text"
        try:
            with self.packed():
                reached = reach(model.train(), lambda: logits(**inputs), slice(start, stop), fills_grads=True)
            self.has_unused = any(p.requires_grad and p.grad is None for p in model.parameters())
            if is_shifted := self.limits.has_table:
                model.eval()
                with torch.no_grad():
                    places = torch.arange(length, device=row.device)[None]
                    own, ours = logits(input_ids=row), logits(input_ids=row, position_ids=places)
                is_shifted = bool((own - ours).norm() > 0.01 * own.norm())
        except Exception as error:  # Code that we do not know can fail in any way.
            raise ValueError(f"{refusal}: its step fails with {type(error).__name__}: {error}") from error
        finally:
            model.zero_grad()
        faults = {
            "its gradients are not finite": not reached.isfinite().all(),
            "by itself it does not count positions from 0, as packed documents do": is_shifted,
            "a token sees later ones": reached[stop:].any(),
            "a document sees the one before it, although position_ids restart": reached[:start].any(),
        }
        if fault := next(filter(faults.get, faults), None):
            raise ValueError(f"{refusal}: {fault}")

    # Scoring

    def check_causal(self) -> None:
        """`AutoModelForCausalLM` also loads encoders such as BERT, which see the token that they are to predict."""
        if self._has_mixers():  # The probe would compile their backward kernels.
            return
        with torch.inference_mode(False), contextlib.suppress(RuntimeError):  # A quantized model may have no backward.
            ids = torch.tensor([[1, 2]], device=self.model.device)
            if reach(self.model, lambda: self.score(ids)[0], slice(1), fills_grads=False)[1] > 0:
                raise ValueError(f"{self.name} is not causal: its prediction depends on later tokens")

    def score(self, ids: Tensor, cache: Any = None, use_cache: bool = False) -> tuple[Tensor, Any]:
        """The logits, and the cache to go on from."""
        output = self.model(input_ids=ids, use_cache=use_cache, **{} if cache is None else {CACHE_KEY: cache})
        return output.logits, output.get(CACHE_KEY)

    def takes_pieces(self) -> bool:
        """Whether its cache can be trusted to go on with many tokens at once.

        That of Mamba or Jamba is for one token at a time. Given more, it drops the state without an error.
        """
        if angles_depend_on_length(self.model.config):  # The cached keys would not fit the later ones.
            return False
        ids = torch.tensor([[1, 2]], device=self.model.device)
        try:
            cache = self.score(ids, use_cache=True)[1]
            kinds = {type(layer) for layer in getattr(cache, "layers", [])}
            if not (self._has_mixers() or (kinds and kinds <= {DynamicLayer, DynamicSlidingWindowLayer})):
                return False
            self.score(ids, cache, use_cache=True)
        except (ValueError, RuntimeError):  # As does a Qwen3.5 with no softmax layer.
            return False
        return True

    def _has_mixers(self) -> bool:
        return any(stock_mixer(type(module)) for module in self.model.modules())


class _OwnDriver(Driver):
    """Our models and their subclasses take offsets, find their own loss, and need no probe."""

    def _compile(self, block: Any) -> None:
        # Without flash attention, a softmax layer runs each document alone. A graph would do every pair in the row.
        part = block.mlp if isinstance(getattr(block, "attn", None), Attention) else block
        part.forward = torch.compile(part.forward, fullgraph=True)

    def graph_obstacle(self) -> str | None:
        model, device = self.model, self.model.device
        sizes = {x.head_dim for x in model.modules() if isinstance(x, Attention)}
        may_flash = self._packing.in_bf16 and device.type == "cuda" and model.config._attn_implementation == "sdpa"
        if not all(may_flash and softmax.has_flash(device, torch.bfloat16, size, size) for size in sizes):
            return "softmax layers without flash attention run each document alone"
        return super().graph_obstacle()

    def prepare(self, packing: Packing) -> None:
        self._packing = packing

    def _inputs(self, batch: Batch, length: int) -> dict[str, Any]:
        ids, targets, offsets = map(self._on_device, batch)
        return {"input_ids": ids, "shift_labels": targets, "offsets": offsets}

    def _marks(self, ids: Tensor, offsets: Tensor) -> dict[str, Any]:
        return {"cu_seqlens": offsets}

    def loss(self, call: Callable, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        kept = int(not self.model.training)  # Outside training the model would return every logit.
        loss = self._forward(call, **inputs, max_length_q=self._packing.length, logits_to_keep=kept).loss
        return loss, loss

    def check_causal(self) -> None:
        pass

    def takes_pieces(self) -> bool:
        return True


def _padded(batch: Batch, length: int) -> Batch:
    """With one more document, which has no targets. It is empty unless the last held-out sequence is short."""
    ids, targets, offsets = batch
    widths = (0, 0), (0, length - ids.size)
    ids, targets = np.pad(ids, widths), np.pad(targets, widths, constant_values=IGNORED)
    return ids, targets, np.append(offsets, length).astype(np.int32)
