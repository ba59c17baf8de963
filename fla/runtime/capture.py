"""Capture a function with a backward as a CUDA graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Capturer:
    """Its graphs share their memory, so each one's result is good only until another runs."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def warm_up(self, function: Callable[[], Tensor]) -> Tensor:
        """cuBLAS sets itself up for each thread and stream, which a graph cannot hold."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = function()
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def capture(self, function: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """What does the function's work, and the tensor that then has its result."""
        graph = torch.cuda.CUDAGraph()
        # Relaxed, because a kernel's first launch loads it.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="relaxed"):
            result = function()
        return graph.replay, result


@torch.no_grad()
def write_all(targets: Sequence[Tensor], sources: Sequence[Tensor], adds: bool) -> None:
    """Copy or add each source to its target. Torch takes a few launches for all, if they have one dtype."""
    write = torch._foreach_add_ if adds else torch._foreach_copy_
    for dtype in dict.fromkeys(source.dtype for source in sources):
        chosen = [index for index, source in enumerate(sources) if source.dtype == dtype]
        write([targets[index] for index in chosen], [sources[index] for index in chosen])
