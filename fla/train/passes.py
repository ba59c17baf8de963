"""A step's forward and backward passes: as CUDA graphs for as long as those can stand for them, and else plainly."""

import contextlib
import logging
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fla.models.contract import Driver
from fla.runtime.graphs import has_room
from fla.train import graphs
from fla.train.graphs import Dealt, GraphedPasses
from fla.train.parallel import Processes

logger = logging.getLogger(__name__)

STEPS_TO_REPAY = 100  # A model that is changed more often than this is not worth capturing again.
# The GPU's memory, over a plain pass's peak. Keeping more at most doubles the activations.
ROOM_FOR_GRAPHS, ROOM_TO_KEEP = 1.15, 2


class Passes:
    """`cuda_graphs` is the config's key. All processes use graphs, or none."""

    def __init__(self, driver: Driver, processes: Processes, cuda_graphs: bool | None) -> None:
        self._driver, self._processes, self._insists = driver, processes, bool(cuda_graphs)
        self._graphs: GraphedPasses | None = None
        self._replica: nn.Module | None = None
        self._steps = self._builds = 0
        self.is_graphed = cuda_graphs is not False
        if self.is_graphed:
            self._stop_graphs_for(graphs.obstacle(driver, processes), is_announced=False)

    def __call__(self, dealt: Dealt, after_each: Callable[[], None]) -> Tensor:
        """This process's part of the step's loss. The parameters get the whole step's gradients."""

        def total(losses: Iterator[Tensor]) -> Tensor:
            found = torch.zeros((), device=self._processes.device)
            for loss, (_, share) in zip(losses, dealt, strict=True):
                found += loss * share
                if share:
                    after_each()
            return found

        model, self._steps = self._driver.model, self._steps + 1
        if not (self._graphs and model.training):  # The GPU would wait while the host visits every module.
            model.train()
        if self.is_graphed and (documents := self._prepare_graphs(dealt)) and self._graphs:
            try:
                return total(self._graphs(dealt, documents))
            except RuntimeError as error:
                is_alone = self._processes.count == 1 and not self._processes.sharded
                if self._insists or not is_alone:  # Neither NCCL nor FSDP2 can go on from half a pass.
                    raise
                reason = f"a capture failed: {error}"
            self._stop_graphs_for(reason)
        return total(self._run_plainly(dealt))

    def make_room(self) -> None:
        """For passes outside the graphs, which cannot use their memory."""
        if self._graphs and not self._has_room(ROOM_TO_KEEP):
            self._graphs.release()

    def release(self) -> None:
        """If DDP or a graph outlived the process group, ending that could deadlock."""
        if self._graphs:
            self._graphs.release()
        self._graphs = self._replica = None

    def _prepare_graphs(self, dealt: Dealt) -> int:
        """Make new ones if the model has changed. Returns the most documents in any process's micro-batches."""
        is_own_stale = not (self._graphs and self._graphs.state.is_unchanged())
        is_stale, documents = self._processes.most(is_own_stale, max(len(batch.offsets) - 1 for batch, _ in dealt))
        if not is_stale:
            return documents
        self.release()
        self._driver.model.train()
        self._builds += 1
        is_restless = self._builds > 2 + self._steps // STEPS_TO_REPAY
        reason = graphs.obstacle(self._driver, self._processes)
        self._stop_graphs_for(reason or ("the model keeps being changed between steps" if is_restless else None))
        if self.is_graphed:
            self._stop_graphs_for(self._rehearse(dealt, documents))
        if self._graphs and self._has_room(ROOM_TO_KEEP):
            self._keep_more(self._graphs, dealt, documents)
        if self._graphs:
            self._graphs.get_ready()
        return documents

    def _rehearse(self, dealt: Dealt, documents: int) -> str | None:
        try:
            self._graphs = GraphedPasses(self._driver, self._processes)
            reason = self._graphs.rehearse(dealt, documents)
            if reason or self._insists or has_room(self._processes.device, ROOM_FOR_GRAPHS):
                return reason
        except torch.OutOfMemoryError:
            if self._insists or self._processes.sharded:
                raise
        return "the GPU has too little memory to spare"

    def _keep_more(self, passes: GraphedPasses, dealt: Dealt, documents: int) -> None:
        """If that fits. Rehearsing again also leaves nothing to compile in a capture."""
        passes.keeps_more, reason, fits = True, None, True
        try:
            reason = passes.rehearse(dealt, documents)
        except torch.OutOfMemoryError:
            if self._processes.sharded:
                raise
            fits = False
        passes.keeps_more = self._has_room(ROOM_FOR_GRAPHS, fits)
        self._stop_graphs_for(reason)

    def _has_room(self, times: float, fits: bool = True) -> bool:
        """On every process."""
        return not self._processes.most(not (fits and has_room(self._processes.device, times)))[0]

    def _stop_graphs_for(self, reason: str | None, is_announced: bool = True) -> None:
        """Unless no process has a reason."""
        if not self._processes.most(reason is not None)[0]:
            return
        self.release()
        self.is_graphed, reason = False, reason or "another process cannot use them"
        if self._insists:
            raise ValueError(f"cuda_graphs cannot be true: {reason}")
        if is_announced:
            logger.warning("training goes on without the trainer's CUDA graphs: %s", reason)

    def _run_plainly(self, dealt: Dealt) -> Iterator[Tensor]:
        driver, processes = self._driver, self._processes
        if (replica := self._replica) is None:
            self._replica = replica = processes.wrap(driver.model, driver.has_unused)
        for index, (batch, share) in enumerate(dealt):
            # FSDP does reduce after each: holding back would keep whole gradients on every process.
            holds_back = isinstance(replica, DistributedDataParallel) and index < len(dealt) - 1
            with replica.no_sync() if holds_back else contextlib.nullcontext():  # type: ignore[operator]
                weight = share * processes.count  # The processes' gradients are averaged.
                loss = driver.add_gradients(replica, driver.inputs(batch), weight, is_first=index == 0)
            yield loss
