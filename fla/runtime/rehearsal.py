"""Try a pass out, to learn whether a CUDA graph can stand for it. A graph repeats the GPU's work, and no Python."""

import contextlib
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fla.runtime.autograd import versions_of
from fla.runtime.modules import Fingerprint, are_identical, hooks_on

LIBRARIES = {"abc", "builtins", "fla", "torch", "transformers", "typing"}
GENERATORS = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
SMALL = 2**20  # Elements. A larger tensor that is neither a buffer nor trained is taken for a constant.


def package_of(x: Any) -> str:
    return str(getattr(x, "__module__", None)).partition(".")[0]


def names_in(code: CodeType) -> list[str]:
    """With those of its comprehensions and inner functions."""
    return [*code.co_names, *(name for x in code.co_consts if isinstance(x, CodeType) for name in names_in(x))]


def state_of(generator: Any) -> bytes:
    return pickle.dumps(generator.get_state().numpy() if isinstance(generator, torch.Generator) else generator)


class HostState:
    """What a model's Python code may read: the attributes of its modules and config, and a variant's variables."""

    def __init__(self, model: Any) -> None:
        self._model, self._fingerprint = model, Fingerprint([model], vars(model.config))
        kinds = dict.fromkeys(kind for module in model.modules() for kind in type(module).__mro__)
        self._packages = set(map(package_of, kinds)) - LIBRARIES
        self._roots = [x for x in (*kinds, *model.modules()) if package_of(x) in self._packages]
        self._values, self._versions, self._generators = self._read()

    def is_unchanged(self) -> bool:
        values, versions, _ = self._read()
        is_same = are_identical(values, self._values) and versions == self._versions
        return is_same and not hooks_on(self._fingerprint.tensors) and self._fingerprint.matches([self._model])

    def drawn(self) -> list[bytes]:
        """The states of the generators that a pass could draw from on the host."""
        return list(
            map(state_of, (torch.default_generator, random.getstate(), np.random.get_state(), *self._generators))
        )

    def _read(self) -> tuple[list, list[int], list]:
        """All that the variant's objects hold and its functions name, its CPU tensors' versions, and its generators."""
        values, pending, seen = [], list(self._roots), {}
        while pending:
            values.append(x := pending.pop())
            if id(x) in seen:
                continue
            seen[id(x)] = x
            if isinstance(x, list | dict | ModuleType):
                values += x if isinstance(x, list) else (x if isinstance(x, dict) else vars(x)).values()
            elif isinstance(x, FunctionType) and package_of(x) in self._packages:
                pending += map(x.__globals__.get, names_in(x.__code__))
                with contextlib.suppress(ValueError):  # A cell may be empty.
                    pending += (cell.cell_contents for cell in x.__closure__ or ())
            elif isinstance(x, property | MethodType | staticmethod | classmethod):
                pending.append(x.fget if isinstance(x, property) else x.__func__)
            elif isinstance(x, SimpleNamespace) or package_of(x) in self._packages:
                pending += getattr(x, "__dict__", {}).values()
        versions = versions_of(x for x in seen.values() if isinstance(x, Tensor) and x.is_cpu)
        return values, versions, [x for x in seen.values() if type(x) in GENERATORS]


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module, device: torch.device) -> Iterator[Callable[[], bool]]:
    """Restores the model's state and torch's generators. Gives a function that says if a buffer has changed."""
    buffers = {name: (x, x.clone()) for name, x in model.named_buffers()}
    attributes = {module: dict(vars(module)) for module in model.modules()}
    held = [*model.parameters(), *(x for own in attributes.values() for x in own.values() if isinstance(x, Tensor))]
    others = {x: x.clone() for x in held if not (x.requires_grad or x.is_inference()) and x.numel() <= SMALL}
    versions = versions_of(others)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield lambda: not all(torch.equal(*pair) for pair in buffers.values())
    finally:
        for module, own in attributes.items():
            vars(module).update(own)
        for (x, values), before, after in zip(others.items(), versions, versions_of(others), strict=True):
            if after != before:
                x.copy_(values)
        for name, (x, values) in buffers.items():
            setattr(model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2], x.copy_(values))


def work_on_host(function: Callable[[], object], model: nn.Module, device: torch.device) -> str | None:
    """What the function does that a graph would leave out, if anything. It must have run before, to fill any caches."""
    state = HostState(model)
    drawn = state.drawn()
    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as stack:
        warnings.simplefilter("always")
        if device.type == "cuda":
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("warn")
        function()
    if wait := next((x for x in caught if "called a synchronizing" in str(x.message)), None):
        return f"the model waits for the GPU in {wait.filename}, line {wait.lineno}"
    if state.drawn() != drawn:
        return "the model draws random numbers on the CPU"
    return None if state.is_unchanged() else "each pass changes an attribute or a variable of the model's"
