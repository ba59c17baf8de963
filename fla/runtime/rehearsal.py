"""Try a pass out, to learn whether a CUDA graph can stand for it. A graph repeats the GPU's work, and no Python."""

import contextlib
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fla.runtime.autograd import versions_of
from fla.runtime.modules import Fingerprint, are_identical, hooks_on

LIBRARIES = {"abc", "builtins", "fla", "torch", "transformers", "typing"}


def package_of(x: Any) -> str:
    return str(getattr(x, "__module__", None)).partition(".")[0]


class HostState:
    """What a model's Python code may read: the attributes of its modules and config, and a variant's variables."""

    def __init__(self, model: Any) -> None:
        self._model, self._fingerprint = model, Fingerprint([model], vars(model.config))
        kinds = dict.fromkeys(kind for module in model.modules() for kind in type(module).__mro__)
        self._packages = set(map(package_of, kinds)) - LIBRARIES
        self._roots = [x for x in (*kinds, *model.modules()) if package_of(x) in self._packages]
        self._values, self._versions = self._read()

    def is_unchanged(self) -> bool:
        values, versions = self._read()
        is_same = are_identical(values, self._values) and versions == self._versions
        return is_same and not hooks_on(self._fingerprint.tensors) and self._fingerprint.matches([self._model])

    def _read(self) -> tuple[list, list[int]]:
        """All that the variant's own objects hold and its own functions name, and the versions of its CPU tensors."""
        values, pending, seen = [], list(self._roots), {}
        while pending:
            values.append(x := pending.pop())
            if id(x) in seen:
                continue
            seen[id(x)] = x
            if isinstance(x, list | dict | ModuleType):
                values += x if isinstance(x, list) else (x if isinstance(x, dict) else vars(x)).values()
            elif isinstance(x, FunctionType) and package_of(x) in self._packages:
                pending += map(x.__globals__.get, x.__code__.co_names)
                with contextlib.suppress(ValueError):  # A cell may be empty.
                    pending += (cell.cell_contents for cell in x.__closure__ or ())
            elif package_of(x) in self._packages:
                pending += getattr(x, "__dict__", {}).values()
        return values, versions_of(x for x in seen.values() if isinstance(x, Tensor) and x.is_cpu)


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module, device: torch.device) -> Iterator[Callable[[], bool]]:
    """Restores the buffers, attributes and torch's generators. Gives a function that says if a buffer has changed."""
    buffers = {name: (x, x.clone()) for name, x in model.named_buffers()}
    attributes = {module: dict(vars(module)) for module in model.modules()}
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield lambda: not all(torch.equal(*pair) for pair in buffers.values())
    finally:
        for module, own in attributes.items():
            vars(module).update(own)
        for name, (x, values) in buffers.items():
            setattr(model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2], x.copy_(values))


def work_on_host(function: Callable[[], object], model: nn.Module, device: torch.device) -> str | None:
    """What the function does that a graph would leave out, if anything. It must have run before, to fill any caches."""

    def generators() -> bytes:
        return pickle.dumps((torch.get_rng_state().numpy(), random.getstate(), np.random.get_state()))

    state, drawn = HostState(model), generators()
    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as stack:
        warnings.simplefilter("always")
        if device.type == "cuda":
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("warn")
        function()
    if wait := next((x for x in caught if "called a synchronizing" in str(x.message)), None):
        return f"the model waits for the GPU in {wait.filename}, line {wait.lineno}"
    if generators() != drawn:
        return "the model draws random numbers on the CPU"
    return None if state.is_unchanged() else "each pass changes an attribute or a variable of the model's"
