"""Replay a function as a CUDA graph: a step of decoding, or a forward and a backward pass."""

import contextlib
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

# cuBLAS keeps a workspace for each stream, in the pool of the graph that first used it. So no two living runners share
# a stream, and a new one takes a finished one's, because torch hands out the same few streams in turn.
FREE_STREAMS: dict[torch.device, list[Any]] = defaultdict(list)
# Hold it to draw random numbers or to replay. Torch refuses both while another thread captures.
CAPTURING = threading.RLock()


class GraphRunner:
    """Captures a graph for each set of input shapes. They share memory, so a result is good only until the next call.

    A runner that `trains` begins with a small backward pass, because cuBLAS sets itself up for that thread, which a
    graph cannot hold. `advice` is added to a capture's error.

    Only captures run on a runner's stream. So cuBLAS's workspace for that stream, which torch may free at any time, is
    in the graphs' own pool.
    """

    def __init__(self, device: torch.device, advice: str, trains: bool = False) -> None:
        self._device, self._advice, self._trains = device, advice, trains
        self._graphs: dict[Hashable, tuple[Any, dict[str, Tensor], Any]] = {}
        self._stream: Any = None
        self._is_cold = trains
        self._last: Any = None  # A graph that keeps the pool alive
        self.turn: object = None  # Whose values the pool holds, for a caller that must know

    def prepare(self, function: Callable, inputs: dict[str, Any], key: Hashable = None) -> Callable[[], Any]:
        """A replay of `function(**inputs)`. All but the inputs' tensors must be the same in each call with this key."""
        tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
        key = key, *((name, x.shape) for name, x in tensors.items())
        if key not in self._graphs:
            with torch.cuda.device(self._device):
                buffers = {name: torch.empty_like(x) for name, x in tensors.items()}
                graph, result = self.capture(functools.partial(function, **inputs | buffers))
            self._graphs[key] = graph, buffers, result
        return functools.partial(self._replay, key, tensors)

    def _replay(self, key: Hashable, tensors: dict[str, Tensor]) -> Any:
        graph, buffers, result = self._graphs[key]
        with torch.cuda.device(self._device):
            for name, buffer in buffers.items():
                buffer.copy_(tensors[name])
            graph.replay()
        return result

    def reset(self) -> None:
        """Free the graphs now, whatever still refers to this runner."""
        for graph, _, _ in self._graphs.values():
            graph.reset()
        self._graphs, self._last = {}, None

    def capture(self, function: Callable[[], Any]) -> tuple[Any, Any]:
        """The graph and its result. `torch.cuda.graph` would always wait for the device, and not survive a failure."""
        if self._is_cold:
            x, self._is_cold = torch.ones(8, 8, device=self._device, requires_grad=True), False
            torch.autograd.grad(torch.addmm(x[0], x, x).sum(), x)
        if self._stream is None:
            with CAPTURING:
                free = FREE_STREAMS[self._device]
                self._stream = free.pop() if free else torch.cuda.Stream(self._device)
            weakref.finalize(self, free.append, self._stream)
        if self._trains:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # The pool cannot use what earlier passes left there.
        graph, pool = torch.cuda.CUDAGraph(), self._last.pool() if self._last else torch.cuda.graph_pool_handle()
        try:
            with CAPTURING, torch.cuda.stream(self._stream):
                torch.clear_autocast_cache()  # A cast from outside would be freed under the graph.
                graph.capture_begin(pool=pool, capture_error_mode="relaxed")  # A kernel's first launch loads it.
                try:
                    result = function()
                finally:
                    torch.clear_autocast_cache()
                    end_capture(graph, pool)
        except RuntimeError as error:
            error.add_note(f"This step was being captured as a CUDA graph; {self._advice} runs it as it is.")
            raise
        self._last = graph
        return graph, result


def has_room(device: torch.device, times: float) -> bool:
    """Whether the process could have so many times the most that it has needed. Only graphs can use their memory."""
    if device.type != "cuda":
        return True
    available = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return available >= times * torch.cuda.max_memory_allocated(device)


def end_capture(graph: Any, pool: Any) -> None:
    """If the capture failed, torch leaves its allocator and generator capturing: no later call could free or sample."""
    try:
        graph.capture_end()
    except RuntimeError:
        with contextlib.suppress(RuntimeError):  # Raised if the allocator has stopped already.
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        trivial = torch.cuda.CUDAGraph()  # Only a capture that succeeds releases the generator.
        trivial.capture_begin(capture_error_mode="relaxed")
        torch.zeros(1, device="cuda")
        trivial.capture_end()
        raise


@torch.no_grad()
def write_all(targets: Sequence[Tensor], sources: Sequence[Tensor], adds: bool) -> None:
    """Copy or add each source to its target. Torch takes a few launches for all, if they have one dtype."""
    write = torch._foreach_add_ if adds else torch._foreach_copy_
    for dtype in dict.fromkeys(source.dtype for source in sources):
        chosen = [index for index, source in enumerate(sources) if source.dtype == dtype]
        write([targets[index] for index in chosen], [sources[index] for index in chosen])


def zero_all(tensors: list[Tensor]) -> None:
    if tensors:
        torch._foreach_zero_(tensors)
