"""The sequences of one call of `generate`: their prompts' pass, their slots, and the cache that they hand back."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, StaticLayer

from fla.layers.slots import Keys, States
from fla.models.decoder import CACHE_KEY
from fla.models.decoding.graphs import Graphs
from fla.models.decoding.stepper import BY_TOKEN, KEY_LAYERS, SETTINGS, Stepper, has_gaps

WORTH_SHRINKING = 32  # With fewer steps to go, a smaller graph would not pay for its capture.


def rounded_rows(count: int) -> int:
    """Few sizes, since each has its graph. A row that only fills the batch costs no state and no keys."""
    return next((size for size in (1, 4, 16, 32) if size >= count), -(-count // 64) * 64)


def is_given(x: Any) -> bool:
    return any(map(is_given, x.values())) if isinstance(x, dict) else x is not None


def read_prompts(model: Any, ids: Tensor, config: GenerationConfig, call: dict[str, Any]) -> Tensor:
    """Fill the cache, and return the last logits. Equal prompts that are side by side run once."""
    cache, given = call[CACHE_KEY], {name: x for name, x in call.items() if is_given(x) and name not in SETTINGS}
    if len(ids) > 1 and given.keys() <= BY_TOKEN and not cache.is_compileable and not cache.get_seq_length():
        axes = {name: int(name == "position_ids" and x.ndim == 3) for name, x in given.items()}
        axes = {name: axis for name, axis in axes.items() if given[name].shape[axis] == len(ids)}
        is_new = torch.ones(len(ids), dtype=torch.bool, device=ids.device)
        parts = [ids, *(given[name].transpose(0, axis) for name, axis in axes.items())]
        is_new[1:] = torch.stack([(x[1:] != x[:-1]).flatten(1).any(1) for x in parts]).any(0)
        if len(firsts := is_new.nonzero()[:, 0]) < len(ids):
            once = {name: given[name].index_select(axis, firsts) for name, axis in axes.items()}
            logits, rows = model._prefill(ids[firsts], config, call | once).logits, is_new.cumsum(0) - 1
            cache.reorder_cache(rows)
            return logits[rows, -1]
    return model._prefill(ids, config, dict(call)).logits[:, -1]


class Batch:
    """A step's inputs have a column for each sequence, and a last one for the rows that fill a graph."""

    def __init__(self, stepper: Stepper, graphs: Graphs, size: int, call: dict[str, Any], is_wanted: bool) -> None:
        """Unless the cache `is_wanted` afterwards, each of its layers is freed as the slots take it over."""
        self.stepper, self.graphs, self.cache, self.size, self.steps = stepper, graphs, call[CACHE_KEY], size, 0
        mask: Any = call.get("attention_mask")
        device, real = stepper.model.device, mask.bool() if has_gaps(mask) else None
        self.seen = seen = int(self.cache.get_seq_length())
        is_bounded = any(type(layer) is StaticLayer for layer in self.cache.layers)
        self.room = self.cache.get_max_length() - seen if is_bounded else sys.maxsize  # In steps
        self.layers: list[Any] = []
        for index, layer in enumerate(self.cache.layers[: stepper.depth()]):
            if type(layer) in KEY_LAYERS:
                self.layers.append(Keys(layer.keys[:, :, :seen], layer.values[:, :, :seen], real))
            else:
                self.layers.append(States(stepper.state_in(layer, index)))
            if not is_wanted:
                self.cache.layers[index] = None

        positions: Any = call.get("position_ids")
        ends: Any = positions[..., -1].reshape(-1, positions.shape[-2]) + 1 if stepper.takes_positions else ()
        self.inputs = torch.zeros(4 + len(ends), size + 1, dtype=torch.long, device=device)
        self.inputs[1] = -1
        self.inputs[3, :size] = seen if mask is None else mask.count_nonzero(1)
        if len(ends):
            self.inputs[4:, :size] = ends
        self.tokens, self.slots, self.counters = self.inputs[0, :size], self.inputs[1, :size], self.inputs[2:]
        self.numbers, self.nowhere = torch.arange(size, device=device), self.inputs[1, size]
        self.counts = torch.zeros_like(self.numbers) if is_wanted else None  # The steps that each has taken
        self.keys = [layer for layer in self.layers if type(layer) is Keys]
        self.keep(list(range(size)))
        graphs.point_at(stepper, self.layers, self.inputs)

    def keep(self, sequences: list[int]) -> None:
        """Only these have a row from now on. The others get the logits of the first."""
        rows, places = sequences + [self.size] * (rounded_rows(len(sequences)) - len(sequences)), [0] * self.size
        for place, sequence in enumerate(sequences):
            places[sequence] = place
        self.rows = torch.tensor(rows).to(self.inputs.device, non_blocking=True)
        is_all = len(sequences) == self.size
        self.places = slice(self.size) if is_all else torch.tensor(places).to(self.inputs.device, non_blocking=True)

    def shrink(self, unfinished: Tensor, steps_left: int) -> None:
        if steps_left >= WORTH_SHRINKING and rounded_rows(int(unfinished.count_nonzero())) < len(self.rows):
            self.keep(unfinished.nonzero()[:, 0].tolist())

    def step(self, tokens: Tensor, live: Tensor) -> Tensor:
        """Each sequence's next logits. One that is not `live` keeps its state, and its logits mean nothing."""
        if sum(layer.make_room(self.steps) for layer in self.keys):
            self.graphs.point_at(self.stepper, self.layers, self.inputs)
        self.tokens.copy_(tokens)
        torch.where(live, self.numbers, self.nowhere, out=self.slots)
        logits = self.graphs.step(self.stepper, self.layers, self.inputs, self.rows)
        self.counters += 1
        self.steps += 1
        if self.counts is not None:
            self.counts += live
        return logits[self.places]

    def hand_back(self) -> None:
        """Bring the cache up to date, if it is wanted."""
        if self.counts is None or not (steps := int(self.counts.max())):
            return
        for index, memory in enumerate(self.cache.layers[: len(self.layers)]):
            layer, self.layers[index] = self.layers[index], None
            if type(layer) is Keys:
                self.cache.update(*layer.added(steps), index)
            else:
                self.stepper.store(memory, layer.settle(self.counts), steps)
