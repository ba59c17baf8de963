"""A micro-batch's forward and backward pass as one CUDA graph, which spares the host some thousands of launches.

The graph holds the processes' collectives too. NCCL needs all of them to capture at the same time, so a graph's key is
made only of what they have in common.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor, nn

from fla.data.batches import Batch
from fla.models.contract import Driver
from fla.runtime.autograd import with_memory_to_spare
from fla.runtime.graphed_pass import call_with
from fla.runtime.graphs import GraphRunner, write_all
from fla.runtime.rehearsal import HostState, leaving_no_trace, work_on_host
from fla.runtime.tracing import as_if_captured
from fla.train.gradients import Buckets, Shards
from fla.train.matrices import ends_of, matrices_of
from fla.train.parallel import Processes

Dealt = Sequence[tuple[Batch, float]]  # A step's micro-batches, each with its share of the step's loss


def obstacle(driver: Driver, processes: Processes) -> str | None:
    """Why a graph cannot stand for this run's passes, as far as that is known without trying one."""
    if processes.team_size > 1:
        return "context_parallel divides each batch's documents on the host"
    if reason := driver.graph_obstacle():
        return reason
    if processes.device.type != "cuda":
        return "the run is not on a GPU"
    return "gloo's collectives run on the host" if processes.count > 1 and dist.get_backend() == "gloo" else None


def room_for(documents: int) -> int:
    """One of 2, 3, 4, 6, 8, 12, ..., so that a few graphs serve all batches."""
    return max(2, documents + -documents % (1 << max(documents.bit_length() - 2, 0)))


class GraphedPasses:
    """Each pass replays the graph of its shapes, captured when they first occur. `rehearse` comes first.

    Whole matrices are cast to bf16 once a step. Autocast would cast each twice a pass.
    """

    state: HostState  # What the graphs were made for
    keeps_more = False  # Whether forward passes keep what the backward would otherwise find again

    def __init__(self, driver: Driver, processes: Processes) -> None:
        self._driver, self._processes, model = driver, processes, driver.model
        self._runner = GraphRunner(processes.device, "cuda_graphs=false", trains=True)
        weights = [] if processes.sharded else list(model.parameters())
        halved = set(matrices_of(model)) - ends_of(model) if weights and processes.in_bf16 else set()
        # All get a stand-in: a parameter's own node in autograd may belong to another stream.
        self._stand_ins = stand_ins = {
            p: nn.Parameter(p.detach().bfloat16() if p in halved else p.detach(), p.requires_grad) for p in weights
        }
        self._copies = {p: stand_in for p, stand_in in stand_ins.items() if p in halved}
        trained = [p for p in model.parameters() if p.requires_grad]
        self._gradients = (
            Shards(trained, processes.count)
            if processes.sharded
            else Buckets({p: stand_ins[p] for p in trained}, processes.count)
        )

    def rehearse(self, dealt: Dealt, documents: int) -> str | None:
        """Try the passes without a graph, and drop their results. Returns why no graph can stand for them, if so."""
        model, device, processes = self._driver.model, self._processes.device, self._processes
        # Only the last micro-batch can differ from the others in size.
        sized = [self._inputs(batch, documents) for batch, _ in (dealt[-1], dealt[0])[: len(dealt)]]
        share = max(share for _, share in dealt) or 1.0  # FP8 takes its first scales from these passes.
        passes = [functools.partial(self._pass, share, False, False, **inputs) for inputs in sized]
        try:
            with as_if_captured(), leaving_no_trace(model, device) as have_buffers_changed:
                for run in passes:
                    run()
                reason = work_on_host(passes[-1], model, device)
                if have_buffers_changed() and processes.count > 1 and not processes.sharded:
                    reason = reason or "each pass changes a buffer, which DDP must then share"
            if not self._gradients.are_all_found():
                reason = reason or "a pass does not give each trained parameter one gradient"
        finally:
            model.zero_grad()
        return reason

    def get_ready(self) -> None:
        """Once every process has rehearsed with success."""
        self._gradients.get_ready()
        self.state = HostState(self._driver.model)

    def __call__(self, dealt: Dealt, documents: int) -> Iterator[Tensor]:
        """Yields each micro-batch's loss, and leaves the step's gradients in the parameters.

        All captures come first, so nothing has run if one fails.
        """
        replays = []
        for index, (batch, share) in enumerate(dealt):
            place = index > 0, index == len(dealt) - 1
            run = functools.partial(self._pass, share, *place)
            replays.append(self._runner.prepare(run, self._inputs(batch, documents), place))
        yield from (replay() for replay in replays)
        for parameter, grad in self._gradients.grads.items():
            parameter.grad = grad

    def release(self) -> None:
        """A later call captures them again."""
        self._runner.reset()

    def _inputs(self, batch: Batch, documents: int) -> dict[str, Any]:
        """With empty documents at the end."""
        offsets = np.pad(batch.offsets, (0, room_for(documents) + 1 - len(batch.offsets)), mode="edge")
        return self._driver.inputs(batch._replace(offsets=offsets))

    def _pass(self, share: float, adds: bool, is_last: bool, **inputs: Any) -> Tensor:
        driver, weight = self._driver, share * self._gradients.factor
        if not adds:
            write_all(list(self._copies.values()), list(self._copies), adds=False)
        keeping = with_memory_to_spare() if self.keeps_more else contextlib.nullcontext()
        with keeping, self._gradients.collecting(adds, reduces=is_last):
            # Gradient checkpointing needs the stand-ins in the backward pass too.
            run = functools.partial(driver.add_gradients, driver.model, inputs, weight, not adds)
            return call_with(self._stand_ins, driver.model, run)
