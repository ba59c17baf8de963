"""Replay a patched decoder's training passes as CUDA graphs, where launching their kernels takes longer than they do.

Rows are padded to one of a few lengths, and their offsets with empty documents, so that a few graphs serve all
batches. Only a decoder whose every part is ours is captured: it is a function of its inputs and weights alone.
"""

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.integrations import is_fsdp_managed_module
from transformers.modeling_layers import GradientCheckpointingLayer

from fla.layers.documents import Documents
from fla.models.patching.classes import call_unpatched, foreign_methods
from fla.models.patching.families import is_stock
from fla.modules.backend import runs_kernels
from fla.modules.projection import snapshot_linear
from fla.modules.scaled import Fp8Linear
from fla.runtime.autograd import are_saved_tensors_hooked
from fla.runtime.graphed_pass import GraphedPass
from fla.runtime.graphs import GraphRunner, has_room
from fla.runtime.modules import KEPT, ORDINARY, Fingerprint, has_global_hooks, has_working_hooks
from fla.runtime.tracing import can_wait
from fla.utils import autocast_dtype, setting_of

# In a block's forward and backward pass. With more, an H100 works for most of a step without a graph and its memory.
MOST_FLOPS = 4e12
MOST_SHARED = 1e9  # Trained weights on several GPUs. Their gradients come all at once, so no reduction overlaps.
MOST_GRAPHS = 32
GIVEN = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "documents"}
UNREAD = {"num_items_in_batch", "shift_labels", "return_dict", "cache_position", "logits_to_keep"}


class Steps:
    """What is known of one decoder, until any of its modules or weights is exchanged."""

    def __init__(self, decoder: Any, parts: dict[str, nn.Module]) -> None:
        weights = [x for module in parts.values() for x in module.parameters()]
        self.trained: list[Tensor] = [x for x in dict.fromkeys(weights) if x.requires_grad]
        self.per_token = 6 * sum(x.numel() for x in weights) / len(decoder.layers)
        is_shared = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        self.is_off = is_shared and sum(x.numel() for x in self.trained) > MOST_SHARED
        self.fingerprint, self.runner = (
            Fingerprint(list(parts.values())),
            GraphRunner(decoder.device, "FLA_REPLAY=0", True),
        )
        self.seen: Counter[tuple] = Counter()
        self.graphs: dict[tuple, tuple[int, int, GraphedPass]] = {}  # With the most offsets and the longest document
        self.output: Any = None  # The class of the decoder's


def rounded(size: int, steps: int, least: int) -> int:
    """Up to one of so many `steps` between two powers of two."""
    step = max(least, (1 << max(size - 1, 1).bit_length()) // (2 * steps))
    return -(-size // step) * step


def is_known(module: Any) -> bool:
    """Whether it and all below it is ours, or is a part of transformers' that holds ours or finds their positions."""
    if isinstance(snapshot_linear(module), tuple):
        return type(module) is not Fp8Linear  # These graphs would not see whether FP8 is on.
    kind = type(module)
    is_plain = kind in (nn.ModuleList, nn.Conv1d, nn.SiLU) or kind.__module__ == "transformers.activations"
    is_holder = is_stock(kind) and kind.__name__.endswith(("DecoderLayer", "RotaryEmbedding"))
    waits = "dynamic" in str(rope := getattr(module, "rope_type", "")) or "longrope" in str(rope)
    if has_working_hooks(module) or is_fsdp_managed_module(module) or waits or vars(module).get("attention_dropout"):
        return False
    if not ("fla_patch" in vars(module) or is_plain or (is_holder and not foreign_methods(module, kind, ["forward"]))):
        return False
    if isinstance(module, GradientCheckpointingLayer) and module.gradient_checkpointing:
        way: Any = module._gradient_checkpointing_func
        if getattr(way, "func", None) is not checkpoint or way.keywords.keys() - {"use_reentrant"}:
            return False
    return all(type(x) in ORDINARY for x in module.parameters(False)) and all(map(is_known, module.children()))


def steps_of(decoder: Any) -> Steps | None:
    embedding = decoder.get_input_embeddings()
    parts = {name: module for name, module in decoder.named_children() if module is not embedding}
    if (steps := KEPT.get(decoder)) is None or not steps.fingerprint.matches(list(parts.values())):
        KEPT.pop(decoder, None)
        if not all(map(is_known, parts.values())):
            return None
        KEPT[decoder] = steps = Steps(decoder, parts)
    return steps


def suits(decoder: Any, call: dict[str, Any], documents: Documents) -> bool:
    """Whether the call is a training pass on our kernels that asks for nothing but the last hidden states."""
    config, weight = decoder.config, next(decoder.layers.parameters(), None)  # DataParallel's copies have none.
    if weight is None or not (decoder.training and torch.is_grad_enabled() and weight.is_cuda and can_wait(weight)):
        return False
    asks = {name: call.get(name, getattr(config, name)) for name in ("output_hidden_states", "output_attentions")}
    asks["use_cache"] = not decoder.gradient_checkpointing and (
        config.use_cache if call.get("use_cache") is None else call["use_cache"]
    )
    others = (x for name, x in (call | asks).items() if name not in GIVEN and name not in UNREAD)
    is_plain = (
        all(x is None or x is False for x in others) and call.get("return_dict") is not False and config.return_dict
    )
    is_watched = has_global_hooks() or are_saved_tensors_hooked() or torch.is_anomaly_enabled()
    is_whole = documents.context is None and documents.shape[0] > 0 and documents.device == weight.device
    is_quick = autocast_dtype(weight).itemsize == 2 and runs_kernels(decoder.fla_patch.impl, weight)
    is_allowed = vars(decoder).get("allows_graphs", True) and setting_of("FLA_REPLAY") == "1"
    return is_plain and is_whole and is_quick and is_allowed and not is_watched


def graphed_forward(decoder: Any, call: dict[str, Any], documents: Documents) -> Any:
    """The decoder's output, or None if this call is to run as it is. `call` has no mask: the `documents` say it all."""
    if not suits(decoder, call, documents) or (steps := steps_of(decoder)) is None or steps.is_off:
        return None
    (batch, length), real, offsets = documents.shape, documents.real, documents.offsets
    positions, x = call.get("position_ids"), call.get("inputs_embeds")
    if (spare := rounded(length, 8, 64) - length) and real is None and offsets is not None and batch > 1:
        real = offsets.new_ones(documents.shape, dtype=torch.bool)
    shapes = batch, length + spare, None if positions is None else positions.shape[:-1], real is None, offsets is None
    if steps.per_token * batch * (length + spare) > MOST_FLOPS:
        return None
    if x is None:  # The caller's own forward takes it from here, so that the embedding runs once.
        call["inputs_embeds"] = x = decoder.get_input_embeddings()(call.pop("input_ids"))
    if not (steps.trained or x.requires_grad):
        return None
    key = *shapes, x.dtype, x.requires_grad, autocast_dtype(x), decoder.config.num_hidden_layers
    steps.seen[key] += 1
    count, (room, longest, graphs) = 0 if offsets is None else len(offsets), steps.graphs.get(key, (0, 0, None))
    if count > room or documents.longest > longest:
        # The first pass of a shape compiles its kernels, and shows how much memory the job needs.
        if steps.seen[key] < 2 or len(steps.graphs.keys() | {key}) > MOST_GRAPHS or not has_room(x.device, 2):
            return None
        room, graphs = max(room, rounded(2 * count, 1, 8) + 1), None
        longest = max(longest, min(2 * documents.longest, length + spare))
    inputs = [
        F.pad(x, (0, 0, 0, spare)) if spare else x,
        *(F.pad(y, (0, spare)) if spare and y is not None else y for y in (positions, real)),
        None if offsets is None else torch.cat([offsets, offsets[-1:].expand(room - count)]).int(),
    ]
    if graphs is None:
        try:
            with plain_checkpoints(decoder):
                function = functools.partial(run, decoder, steps, call["attention_mask"], longest)
                graphs = GraphedPass(steps.runner, function, inputs, decoder, steps.trained)
            steps.graphs[key] = room, longest, graphs
        except RuntimeError as error:
            warnings.warn(f"this model trains without CUDA graphs, since a capture failed: {error}", stacklevel=2)
            steps.graphs, steps.is_off, steps.runner = {}, True, None  # type: ignore[assignment]
            return None
    hidden = graphs(inputs, steps.trained)
    return steps.output(last_hidden_state=hidden[:, :length].contiguous() if spare else hidden)


def run(
    decoder: Any, steps: Steps, masks: dict, longest: int, x: Tensor, positions: Any, real: Any, offsets: Any
) -> Tensor:
    (documents := Documents(x, real, offsets)).longest = longest
    call = {"inputs_embeds": x, "position_ids": positions, "documents": documents}
    output = call_unpatched(decoder, call | {"attention_mask": masks, "use_cache": False})
    steps.output = type(output)
    return output.last_hidden_state


@contextlib.contextmanager
def plain_checkpoints(decoder: Any) -> Iterator[None]:
    """A capture cannot be reentrant, and no part needs the random generator's state."""
    ways = {block: block._gradient_checkpointing_func for block in decoder.layers if block.gradient_checkpointing}
    for block in ways:
        block._gradient_checkpointing_func = functools.partial(
            checkpoint, use_reentrant=False, preserve_rng_state=False
        )
    try:
        yield
    finally:
        for block, way in ways.items():
            block._gradient_checkpointing_func = way
