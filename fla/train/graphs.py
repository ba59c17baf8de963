"""A micro-batch's forward and backward as one CUDA graph, which spares the host some thousands of launches."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fla.data.batches import Batch
from fla.models.contract import Driver
from fla.runtime.graphs import GraphRunner, write_all
from fla.train.config import TrainConfig
from fla.train.parallel import Processes


def obstacle(driver: Driver, config: TrainConfig, processes: Processes) -> str | None:
    """Why a graph cannot stand for this run's passes."""
    if processes.count > 1 or processes.sharded:
        return "the run uses DDP or FSDP2"
    if "built" in config.model:
        return "the trainer did not build the model"
    if config.compile or config.gradient_checkpointing:
        return "compile or gradient_checkpointing is on"
    return driver.graph_obstacle() or (None if processes.device.type == "cuda" else "the run is not on a GPU")


def are_wanted(driver: Driver, config: TrainConfig, processes: Processes) -> bool:
    reason = obstacle(driver, config, processes)
    if reason and config.cuda_graphs:
        raise ValueError(f"cuda_graphs cannot be true: {reason}")
    return not reason and config.cuda_graphs is not False


def with_empty_documents(batch: Batch) -> Batch:
    """They bring the documents' number to one of 1, 2, 3, 4, 6, 8, 12, ..., so that a few graphs serve all batches."""
    count = len(batch.offsets) - 1
    step = 1 << max(count.bit_length() - 2, 0)
    return batch._replace(offsets=np.pad(batch.offsets, (0, -count % step), mode="edge"))


def cast_matrices(model: Any) -> dict[str, Tensor]:
    """The weights that a pass under autocast reads only in 16 bits, and whose gradients it finds in 16 bits."""
    head = model.get_output_embeddings()
    linears = {name: module for name, module in model.named_modules() if type(module) is nn.Linear}
    return {f"{name}.weight": linear.weight for name, linear in linears.items() if linear is not head}


class GraphedPasses:
    """The first pass runs as it is. Each later one replays the graph of its shapes, captured when they first occur.

    With `in_bf16`, passes read copies of the matrices, cast once a step. Autocast would cast each twice a pass.
    """

    def __init__(self, driver: Driver, in_bf16: bool) -> None:
        self._driver, model = driver, driver.model
        self._runner = GraphRunner(model.device, "cuda_graphs=false", trains=True)
        self._trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._grads = [torch.empty_like(p) for p in self._trained.values()]  # Every graph writes to these.
        self._matrices = cast_matrices(model) if in_bf16 else {}
        self._copies = {
            name: torch.empty_like(p, dtype=torch.bfloat16, requires_grad=p.requires_grad)
            for name, p in self._matrices.items()
        }
        self._leaves = [self._copies.get(name, p) for name, p in self._trained.items()]

    def __call__(self, batch: Batch, share: float, adds: bool) -> Tensor:
        """The batch's loss. The gradients of `share` times that take the place of the parameters', or add to them."""
        inputs = self._driver.inputs(with_empty_documents(batch))
        loss = self._runner(functools.partial(self._pass, share, adds), inputs, key=(share, adds))
        for parameter, grad in zip(self._trained.values(), self._grads, strict=True):
            parameter.grad = grad
        return loss

    def _pass(self, share: float, adds: bool, **inputs: Tensor) -> Tensor:
        if not adds:
            write_all(list(self._copies.values()), list(self._matrices.values()), adds=False)
        loss, objective = self._driver.loss(self._call, inputs)
        write_all(self._grads, torch.autograd.grad(objective * share, self._leaves), adds)
        return loss.detach()

    def _call(self, **inputs: Any) -> Any:
        return torch.func.functional_call(self._driver.model, self._copies, (), inputs)
