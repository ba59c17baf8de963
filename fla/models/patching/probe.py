"""Check that a part's code computes what its `Family` says, by running both on a narrow copy.

A fingerprint of the source would refuse every release that rewords it. The copy is built on
the CPU, so the model's own weights may be quantised, sharded or not yet loaded.
"""

import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig
from transformers.integrations import hub_kernels

from fla.runtime.modules import COMPILED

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


class StandIn(nn.Module):
    """For a block's child. Its result shows which it is, and which arguments it got."""

    def __init__(self, number: int, is_attention: bool) -> None:
        super().__init__()
        self.number, self.is_attention = number, is_attention

    def forward(self, hidden_states: Tensor, *_: Any, attention_mask: Any = None, **kwargs: Any) -> Any:
        y = (hidden_states * self.number + (0 if attention_mask is None else attention_mask)).sin()
        return (y, None) if self.is_attention else y


def twin_of(module: Any, kind: Any, draw: Callable[..., Tensor]) -> nn.Module:
    """A part with the module's settings, random weights and a hidden size of 16. A block gets stand-ins."""
    twin, width = object.__new__(kind), NARROW["hidden_size"]
    nn.Module.__init__(twin)
    others = {*vars(twin), "forward", "fla_patch", "_hf_hook", "_old_forward", COMPILED}
    vars(twin).update({name: x for name, x in vars(module).items() if name not in others})
    if hasattr(twin, "config"):
        twin.config = copy.deepcopy(getattr(twin.config, "config", twin.config))
        twin.config._attn_implementation = "sdpa"
    if hasattr(module, "weight"):
        twin.weight = nn.Parameter(draw(getattr(module.weight, "ds_shape", module.weight.shape)))
    for number, (name, child) in enumerate(module.named_children(), 1):
        if kind.__name__.endswith("DecoderLayer"):
            child = StandIn(number, name == "self_attn" and getattr(module, "block_type", None) != "linear_attention")
        elif name.endswith("_proj"):
            shape = (width, child.in_features) if name in ("o_proj", "down_proj") else (child.out_features, width)
            child = nn.Linear(shape[1], shape[0], bias=False, device="meta")
            child.weight = nn.Parameter(draw(shape))
        elif name.endswith("_norm"):
            child = getattr(child, "original_module", child)  # PEFT may have wrapped it.
            child = twin_of(child, getattr(child, "unpatched", type(child)), draw)
        setattr(twin, name, child)
    return twin.eval()


def probe_part(module: Any, kind: type, patch: Callable[[nn.Module], None]) -> bool:
    """Whether patching leaves a norm, an MLP, a softmax layer or a block of this class with the same results."""
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    try:
        with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False), torch_functions(kind):
            twin: Any = twin_of(module, kind, draw)
            sizes = torch.tensor([1e-3, 1, 100], dtype=torch.float32)[:, None, None]  # For epsilons, and for clamps
            more: dict[str, Any] = {}
            x = draw(3, 5, len(twin.weight) if hasattr(twin, "weight") else NARROW["hidden_size"]) * sizes
            if kind.__name__.endswith("Attention"):
                more = {"position_embeddings": draw(2, 1, 5, twin.head_dim).unbind(), "attention_mask": None}
            elif kind.__name__.endswith("DecoderLayer"):
                more = {"position_embeddings": None, "attention_mask": draw(1)}
            expected = twin(x, **more)
            patch(twin)
            pairs = zip(*(y[0] if isinstance(y, tuple) else y for y in (twin(x, **more), expected)), strict=True)
            return all((y - wanted).norm() <= TOLERANCE * wanted.norm() for y, wanted in pairs)
    except Exception:  # Code that we do not know can fail in any way.
        return False
