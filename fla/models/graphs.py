"""Replay a decoding step as a CUDA graph."""

import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fla.models.decoder import CACHE_KEY
from fla.runtime.modules import has_global_hooks, has_hooks
from fla.runtime.tracing import release_allocator

# The streams and graphs of finished calls, for each GPU. Torch does not soon free a graph's pool of memory, nor cuBLAS
# a stream's workspace, so a new capture takes over an old one's.
RETIRED: dict[torch.device, list[tuple[Any, Any]]] = defaultdict(list)


def warn(reason: str) -> None:
    warnings.warn(f"generate runs without a CUDA graph: {reason}", stacklevel=2)


def end_capture(graph: Any, pool: Any) -> None:
    """If the capture failed, torch leaves its allocator and generator capturing: no later call could free or sample."""
    try:
        graph.capture_end()
    except RuntimeError:
        release_allocator(pool)
        trivial = torch.cuda.CUDAGraph()  # Only a capture that succeeds releases the generator.
        trivial.capture_begin(capture_error_mode="relaxed")
        torch.zeros(1, device="cuda")
        trivial.capture_end()
        raise


class GraphedStep:
    """The model's call for one `generate`, whose static cache has been filled by the prompt.

    The first step is captured. Each copies its tensors to that step's, and gets the same output with new values.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.device = model, model.device
        self.graph: Any = None

    def __call__(self, **inputs: Any) -> Any:
        if inputs.get("output_hidden_states") or inputs.get("output_attentions"):
            warn("it would overwrite the earlier steps' hidden states and attentions")
            return self.model(**inputs)
        if getattr(inputs.get(CACHE_KEY), "offloading", False):
            warn("the cache is offloaded")
            return self.model(**inputs)
        with torch.cuda.device(self.device):
            if self.graph is None:
                try:
                    self.capture(inputs)
                except RuntimeError as error:
                    error.add_note(
                        "This step was being captured as a CUDA graph; disable_compile=True runs it as it is."
                    )
                    raise
            for name, buffer in self.buffers.items():
                buffer.copy_(inputs[name])
            self.graph.replay()
        return self.output

    def capture(self, inputs: dict[str, Any]) -> None:
        self.buffers = {name: torch.empty_like(x) for name, x in inputs.items() if isinstance(x, Tensor)}
        graph, retired = torch.cuda.CUDAGraph(), RETIRED[self.device]
        stream, old = retired.pop() if retired else (torch.cuda.Stream(), None)
        pool = old.pool() if old else torch.cuda.graph_pool_handle()
        # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache.
        with torch.cuda.stream(stream):
            # Relaxed, because a kernel's first launch loads it.
            graph.capture_begin(pool=pool, capture_error_mode="relaxed")
            try:
                self.output = self.model(**inputs | self.buffers)
            finally:
                end_capture(graph, pool)
        self.graph = graph
        weakref.finalize(self, retired.append, (stream, graph))


def obstacle(model: Any) -> str | None:
    """Why a graph would not do what the model's calls do."""
    if model.config.impl == "reference":
        return "impl='reference' reads values on the host"
    if has_global_hooks() or any(map(has_hooks, model.modules())):
        return "a graph would skip the model's hooks, which include those of a device_map over several devices"
    return None


def graphed(model: nn.Module) -> Callable:
    if reason := obstacle(model):
        warn(reason)
        return model.__call__
    return GraphedStep(model)
