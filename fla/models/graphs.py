"""When a model's calls can be replayed as a CUDA graph, and the step of `generate` that is."""

import warnings
from collections.abc import Callable
from typing import Any

from fla.models.decoder import CACHE_KEY
from fla.ops.availability import has_kernels
from fla.runtime.graphs import GraphRunner
from fla.runtime.modules import has_global_hooks, has_hooks


def obstacle(model: Any) -> str | None:
    """Why a graph would not do what the model's calls do."""
    if model.config.impl == "reference" or (next(model.parameters()).is_cuda and not has_kernels(model.device, True)):
        return "impl='reference' reads values on the host"
    if has_global_hooks() or any(map(has_hooks, model.modules())):
        return "a graph would skip the model's hooks, which include those of a device_map over several devices"
    return None


def graphed(model: Any) -> Callable:
    """The model's call for one `generate`, whose static cache has been filled by the prompt."""
    runner, lasting = GraphRunner(model.device, "disable_compile=True"), obstacle(model)

    def step(**inputs: Any) -> Any:
        reason = lasting
        if inputs.get("output_hidden_states") or inputs.get("output_attentions"):
            reason = "it would overwrite the earlier steps' hidden states and attentions"
        if getattr(inputs.get(CACHE_KEY), "offloading", False):
            reason = "the cache is offloaded"
        if reason is None:
            return runner(model, inputs)
        warnings.warn(f"generate runs without a CUDA graph: {reason}", stacklevel=2)
        return model(**inputs)

    return step
