"""Check that a mixer's code computes what its `Family` says, by running both on a narrow copy.

A fingerprint of the source would refuse every release that rewords it. The copy is built from the model's config on
the CPU, so the model's own weights may be quantised, sharded or not yet loaded.
"""

import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig
from transformers.integrations import hub_kernels

NARROW = {"hidden_size": 16, "linear_head_dim": 8, "linear_key_head_dim": 8, "linear_value_head_dim": 4}
TOLERANCE = 1e-3  # Relative L2. Rounding gives about 1e-6.


def narrow_copy(kind: type, config: PreTrainedConfig, layer_idx: int) -> nn.Module:
    config, generator = copy.deepcopy(config), torch.Generator().manual_seed(0)
    for name, size in NARROW.items():
        if hasattr(config, name):
            setattr(config, name, size)
    with torch.device("meta"):
        module = kind(config, layer_idx)
    module.to_empty(device="cpu").float()
    for name, parameter in module.named_parameters():
        parameter.normal_(-2 if name.endswith("A_log") else 0, 0.5, generator=generator)  # A slow decay hides nothing.
    return module


def in_torch(function: Any) -> Any:
    """transformers' own version of a function that it takes from a package or from the Hub where it can."""
    if isinstance(function, nn.Module):
        function = inspect.getclosurevars(function.forward).nonlocals.get("func", function)
    is_switch = inspect.isfunction(function) and function.__globals__ is vars(hub_kernels)
    return inspect.unwrap(function) if is_switch else function


@contextlib.contextmanager
def torch_functions(kind: type) -> Iterator[None]:
    """Those others may need a GPU, or be our own ops."""
    names = vars(sys.modules[kind.__module__])
    given = {name: function for name, function in names.items() if in_torch(function) is not function}
    names.update({name: in_torch(function) for name, function in given.items()})
    try:
        yield
    finally:
        names.update(given)


def results(module: Any, config: PreTrainedConfig) -> dict[str, Tensor]:
    """Of a padded batch, with large and small inputs, and then of a prompt and what follows it through a cache."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 12, NARROW["hidden_size"], generator=generator, dtype=torch.float32)
    x[1] *= 8
    mask, cache = torch.arange(12) >= torch.tensor([[0], [3]]), DynamicCache(config=config)
    found = {"output": module(x, None, mask)}
    found["output with a cache"] = torch.cat([module(piece, cache) for piece in x.split([6, 1, 5], 1)], 1)
    memory: Any = cache.layers[module.layer_idx]
    return found | {"cached state": memory.recurrent_states[0], "cached inputs": memory.conv_states[0]}


def probe(kind: type, config: PreTrainedConfig, layer_idx: int, patch: Callable[[nn.Module], None]) -> None:
    """Raise unless patching leaves a mixer of this class and config with the same results."""
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        module = narrow_copy(kind, config, layer_idx)
        with torch_functions(kind):
            expected = results(module, config)
        patch(module)
        actual = results(module, config)
    for name, y in expected.items():
        if not (error := (actual[name] - y).norm() / y.norm()) <= TOLERANCE:
            raise ValueError(f"its {name} differs from ours by {error:.1e}")
