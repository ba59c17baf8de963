"""Counts the tokens that each expert gets in a step, and moves the routers' biases toward an even load."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fla.models.contract.experts import routed_layers
from fla.train.parallel import Processes
from fla.train.sharding import fill, whole

# A bias moves by this many times the learning rate, which is about DeepSeek-V3's 0.001 at its peak of 2.2e-4.
BIAS_RATE = 4


class ExpertLoad:
    def __init__(self, model: Any, processes: Processes) -> None:
        self._layers, self._processes = routed_layers(model), processes
        self._counts = [torch.zeros(x.size, dtype=torch.long, device=processes.device) for x in self._layers]
        self._totals = [count.clone() for count in self._counts]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer, count in zip(self._layers, self._counts, strict=True):
                stack.enter_context(layer.experts.register_forward_pre_hook(functools.partial(_note, count)))
            yield

    def add_pass(self) -> None:
        """Count the latest forward pass toward the step."""
        for total, count in zip(self._totals, self._counts, strict=True):
            total += count

    def end_step(self, learning_rate: float) -> dict[str, float]:
        """The step's metrics. Each bias moves against its expert's excess of tokens, as in DeepSeek-V3 and Kimi."""
        busiest, unused = [], []
        for layer, total in zip(self._layers, self._totals, strict=True):
            load = self._processes.gather(total).sum(0).float()
            total.zero_()
            if layer.bias is not None and learning_rate:
                bias, moves = whole(layer.bias), (load.mean() - load).sign()
                moved = bias + BIAS_RATE * learning_rate * (moves - moves.mean()).view_as(bias)
                fill({"bias": layer.bias}, {"bias": moved}.__getitem__)
            busiest.append(load.max() / load.mean().clamp(min=1e-9))
            unused.append(load == 0)
        if not busiest or not (most := torch.stack(busiest).max().item()):
            return {}
        return {"max_expert_load": most, "unused_experts": torch.cat(unused).float().mean().item()}


def _note(count: Tensor, module: nn.Module, args: tuple) -> None:
    """It overwrites, so a pass that gradient checkpointing repeats counts once."""
    if len(args) > 1 and args[1].ndim == 2 and not args[1].is_floating_point():
        chosen = args[1].flatten().long()
        count.copy_(torch.zeros_like(count).scatter_add(0, chosen, torch.ones_like(chosen)))
