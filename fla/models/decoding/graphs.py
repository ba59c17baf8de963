"""A model's steps as CUDA graphs, one for each of a few numbers of rows. They are kept from call to call."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fla.layers.slots import ENTRIES, Keys, Slots, Step
from fla.models.decoder import CACHE_KEY
from fla.models.decoding.stepper import Stepper
from fla.runtime.graphs import CAPTURING, GraphRunner
from fla.runtime.modules import KEPT, Fingerprint

# Attributes that no step reads. TRL sets those of checkpointing around each rollout, and Qwen the last in each call.
UNREAD = {
    "gradient_checkpointing",
    "_gradient_checkpointing_func",
    "_require_grads_hook",
    "_require_grads_hooks",
    "rope_deltas",
}
say_once = functools.cache(logging.getLogger(__name__).warning)


class Captured(NamedTuple):
    key: Hashable
    inputs: Tensor  # The fields of a `Step`, and then any position ids
    graph: Any
    logits: Tensor


class Graphs:
    """For one call at a time. A graph reads the weights where they lie, and so sees an optimizer's updates."""

    def __init__(self, model: Any) -> None:
        self.holds_keys = False  # Attention that is not ours does, and so its graphs serve only one call.
        self.runner: GraphRunner | None = None
        self.side_stream = torch.cuda.Stream(model.device, priority=-1) if model.device.type == "cuda" else None
        self.key: Hashable = None
        self.captured: dict[int, Captured] = {}
        if model.device.type == "cuda":
            self.runner = GraphRunner(model.device, "FLA_REPLAY=0")
        with torch.inference_mode(False):  # A later call may be outside that mode.
            shape = len(model.get_decoder().layers), ENTRIES
            self.table = torch.zeros(shape, dtype=torch.long, device=model.device)

    def point_at(self, stepper: Stepper, layers: list[Any], inputs: Tensor) -> None:
        """Take these slots from now on, and note what else a graph must have been captured with."""
        entries = [(*layer.entries(), *[0] * ENTRIES)[:ENTRIES] for layer in layers]
        self.table[: len(layers)].copy_(torch.tensor(entries), non_blocking=True)
        held = [entries[i] for i, x in enumerate(layers) if type(x) is Keys and not stepper.has_fused_attention(i)]
        device, wrapper = inputs.device.type, id(vars(stepper.model).get("forward"))
        casts = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        dtypes = casts, torch.backends.cuda.matmul.fp32_precision, *(layer.dtype for layer in layers)
        self.key, self.holds_keys = (len(inputs), wrapper, *dtypes, *held), bool(held)

    def step(self, stepper: Stepper, layers: list[Any], inputs: Tensor, rows: Tensor) -> Tensor:
        """The logits of these columns of `inputs`, good until the next step."""
        if (found := self.captured.get(len(rows))) is None or found.key != self.key:
            with torch.inference_mode(False), torch.no_grad():
                given = inputs.new_empty(len(inputs), len(rows))
                run = functools.partial(run_step, stepper, Slots(layers, self.table, Step(*given[:4])), given[4:])
                captured = self.capture(stepper.model, run)
            if captured is None:
                torch.index_select(inputs, 1, rows, out=given)
                with torch.cuda.device(given.get_device()):
                    return run()
            found = self.captured[len(rows)] = Captured(self.key, given, *captured)
        torch.index_select(inputs, 1, rows, out=found.inputs)
        with CAPTURING:
            found.graph.replay()
        return found.logits

    def capture(self, model: Any, run: Callable[[], Tensor]) -> tuple[Any, Tensor] | None:
        if self.runner is None:
            return None
        before = Fingerprint(parts := list(model.children()), unread=UNREAD)
        try:
            captured = self.runner.capture(run)
            if before.matches(parts):
                return captured
            cause = "a module changes its own attributes in each step"
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            cause = f"a capture failed: {error}"
        warnings.warn(f"this model generates without CUDA graphs, since {cause}", stacklevel=2)
        self.runner, self.captured = None, {}
        return None


def run_step(stepper: Stepper, cache: Slots, positions: Tensor) -> Tensor:
    cache.rotary_tables.clear()
    call = stepper.arguments(cache, positions) | {CACHE_KEY: cache, "use_cache": True, "return_dict": True}
    return stepper.model(input_ids=cache.step.tokens[:, None], **call).logits[:, 0]


class Kept(NamedTuple):
    """What is known of a model, until any of its modules, weights or settings is exchanged."""

    fingerprint: Fingerprint
    idle: list[Graphs]


def kept_for(stepper: Stepper) -> Kept | None:
    model, parts = stepper.model, list(stepper.model.children())
    if (kept := KEPT.get(model)) is not None and kept.fingerprint.matches(parts):
        return kept
    KEPT.pop(model, None)
    if cause := stepper.obstacle():  # Nothing is kept then: a hook could hold the model, and would keep it alive.
        say_once(f"{type(model).__name__} generates on transformers' loop, without CUDA graphs, because {cause}")
        return None
    kept = KEPT[model] = Kept(Fingerprint(parts, vars(stepper.decoder.config), UNREAD), [])
    return kept


@contextlib.contextmanager
def checked_out(stepper: Stepper) -> Iterator[Graphs | None]:
    """Graphs that no other thread has, or None if the model has no steps."""
    if (kept := kept_for(stepper)) is None:
        yield None
        return
    try:
        graphs = kept.idle.pop()
    except IndexError:
        graphs = Graphs(stepper.model)
    try:
        yield graphs
    finally:
        if graphs.side_stream is not None:  # The last step must have ended before another stream takes the graphs.
            torch.cuda.current_stream(graphs.table.device).synchronize()
        if not graphs.holds_keys:
            kept.idle.append(graphs)


def free_graphs(model: nn.Module | None = None) -> None:
    """Free the CUDA graphs that a model, or every model, keeps for `generate` and for short training steps.

    They are captured again when they are next needed. `torch.cuda.empty_cache()` then returns their memory to the GPU.
    """
    for module in list(KEPT) if model is None else model.modules():
        KEPT.pop(module, None)
