"""Apply several linear layers to one input.

The snapshot of an unmodified module is its weights and settings as an immutable value, which can be called like the
module. Only snapshots are fused or replayed. A linear layer with one plain LoRA adapter has a snapshot too.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.modules.backend import fused, kernels
from fla.modules.inputs import FEW_TOKENS, Form, Matrices
from fla.modules.scaled import Fp8Linear, Scaled, project_scaled
from fla.runtime.modules import children_of, is_unmodified, unmodified_weights
from fla.utils import autocast_dtype


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    down: Tensor | None = None  # LoRA's A
    up: Tensor | None = None  # and B
    scale: float = 1.0
    widths: tuple[int, ...] = ()  # If given, `project` cuts the result into contiguous parts of these widths.

    def __call__(self, x: Tensor) -> Tensor:
        y = F.linear(x, self.weight, self.bias)
        if self.down is None or self.up is None:
            return y
        reduced = F.linear(x, self.down.to(y.dtype)).flatten(0, -2)
        return torch.addmm(y.flatten(0, -2), reduced, self.up.to(y.dtype).T, alpha=self.scale).view(y.shape)

    def matrices(self) -> Matrices:
        return Matrices(self.weight, self.down, self.up)

    def form(self) -> Form:
        return Form(self.scale, self.widths)

    def is_trained(self) -> bool:
        return any(x is not None and x.requires_grad for x in (self.weight, self.down, self.up))


class LowRank(NamedTuple):
    first: Linear
    second: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.second(self.first(x))


def snapshot_linear(module: Any) -> Any:
    """A `Linear`, a `LowRank` or a `Scaled`, or else the module itself."""
    if weights := unmodified_weights(module, nn.Linear):
        return Linear(*weights)
    kind = type(module)
    if kind is Fp8Linear and (weights := unmodified_weights(module, kind)):
        return Scaled(*weights, module) if module.is_on() else Linear(*weights)
    if kind.__name__ == "Linear" and kind.__module__ == "peft.tuners.lora.layer" and is_unmodified(module, kind):
        return snapshot_lora(module) or module
    if is_unmodified(module, nn.Sequential) and len(module) == 2:
        first, second = map(snapshot_linear, module)
        if type(first) is type(second) is Linear:
            return LowRank(first, second)
    return module


def snapshot_lora(module: Any) -> Linear | None:
    """None for dropout, a bias, several adapters, a variant such as DoRA, or a base layer that has no snapshot."""
    parts = children_of(module)
    base, downs = unmodified_weights(parts["base_layer"], nn.Linear), children_of(parts["lora_A"])
    if base is None or (module.disable_adapters and module.merged):  # PEFT would first unmerge it.
        return None
    names = [] if module.disable_adapters or module.merged else [x for x in module.active_adapters if x in downs]
    if len(names) != 1 or (name := names[0]) in getattr(module, "lora_variant", ()):
        return None if names else Linear(*base)
    down, up = (unmodified_weights(children_of(parts[x])[name], nn.Linear) for x in ("lora_A", "lora_B"))
    dropout, scale = children_of(parts["lora_dropout"])[name], module.scaling[name]
    drops = not (is_unmodified(dropout, nn.Identity) or (is_unmodified(dropout, nn.Dropout) and not dropout.training))
    if drops or not (down and up) or down[1] is not None or up[1] is not None or not isinstance(scale, int | float):
        return None
    return Linear(*base, down[0], up[0], float(scale))


def are_alike(x: Tensor, layers: Sequence[Any], dtype: torch.dtype) -> bool:
    """Whether these are snapshots of linear layers that take x in this dtype, with weights of one dtype."""
    if any(type(layer) is not Linear or layer.weight.shape[1] != x.shape[-1] for layer in layers):
        return False
    dtypes, device = {layer.weight.dtype for layer in layers}, x.device.type
    if torch.is_autocast_enabled(device):
        return len(dtypes) == 1 and dtype == torch.get_autocast_dtype(device)
    return dtypes == {dtype}


def are_bare(x: Tensor, *layers: Any) -> bool:
    """Whether matmuls are all that each layer would do to x."""
    return are_alike(x, layers, x.dtype) and all(layer.bias is None for layer in layers)


def suit_one_launch(x: Tensor, layers: Sequence[Any]) -> bool:
    """Whether `project_few` takes these layers."""
    first = [layer.first if type(layer) is LowRank else layer for layer in layers]
    is_even = x.numel() > 0 and are_alike(x, first, autocast_dtype(x))
    return is_even and len({layer.down.dtype for layer in first if layer.down is not None}) < 2


def project_few(x: Tensor, layers: Sequence[Any], norm: Any = None) -> list[Tensor]:
    """`project` of x, or of a `Norm` of it, without gradients. The layers share their launches."""
    pairs, dtype = [layer for layer in layers if type(layer) is LowRank], autocast_dtype(x)
    plain, firsts = [layer for layer in layers if type(layer) is not LowRank], [pair.first for pair in pairs]

    def run(inputs: Sequence[Tensor], linears: Sequence[Linear], norm: Any) -> list[Tensor]:
        return list(kernels().project_few(tuple(inputs), tuple(linears), norm, None, False, dtype)) if linears else []

    # In one row's step, the low-rank layers go first. They take only their latency, while the others' weights arrive.
    early, late = (firsts + plain, []) if norm is None else (firsts, plain)
    ys, seconds = run([x] * len(early), early, norm), [pair.second for pair in pairs]
    inputs, ys = ys[: len(pairs)], ys[len(pairs) :]
    if pairs and suit_one_launch(inputs[0], seconds):
        narrow = run(inputs, seconds, None)
    else:
        narrow = [layer(y) for layer, y in zip(seconds, inputs, strict=True)]
    ys += run([x] * len(late), late, norm)
    for place, y in zip(second_halves(layers), narrow, strict=True):
        ys.insert(place, y)
    return ys


def count_parts(layer: Any) -> int:
    return len(getattr(layer, "widths", ())) or 1


def second_halves(layers: Sequence[Any]) -> dict[int, Linear]:
    """Those of the `LowRank` layers, by their places among the results."""
    places = accumulate(map(count_parts, layers), initial=0)
    return {place: layer.second for place, layer in zip(places, layers, strict=False) if type(layer) is LowRank}


def project(x: Tensor, layers: Sequence[Any]) -> list[Tensor]:
    """`layer(x)` for each, or its parts."""
    first = [layer.first if type(layer) is LowRank else layer for layer in layers]
    training = torch.is_grad_enabled()
    if not training and x.shape[:-1].numel() <= FEW_TOKENS and suit_one_launch(x, layers):
        return project_few(x, layers)
    if not are_bare(x, *first) or (training and not any(layer.is_trained() for layer in first)):  # These keep no input.
        if any(type(layer) is Scaled for layer in layers):
            return project_mixed(x, layers)
        parts = (layer(x).split(layer.widths, -1) if getattr(layer, "widths", ()) else [layer(x)] for layer in layers)
        return [y.contiguous() for ys in parts for y in ys]

    forms, matrices = tuple(layer.form() for layer in first), tuple(layer.matrices() for layer in first)
    ys = list(fused(kernels().project_forward, kernels().project_backward, forms, x, matrices))
    for place, layer in second_halves(layers).items():
        ys[place] = layer(ys[place])
    return ys


def project_mixed(x: Tensor, layers: Sequence[Any]) -> list[Tensor]:
    """`project` where some of the layers are in FP8."""
    large, rest = ([layer for layer in layers if (type(layer) is Scaled) == is_large] for is_large in (True, False))
    first, count = [layer.first if type(layer) is LowRank else layer for layer in rest], sum(map(count_parts, large))
    if rest and are_bare(x, *first):
        ys = project_scaled(x, large, first)
        for place, layer in second_halves(rest).items():
            ys[count + place] = layer(ys[count + place])
    else:
        ys = project_scaled(x, large) + (project(x, rest) if rest else [])
    found = {True: iter(ys[:count]), False: iter(ys[count:])}
    return [next(found[type(layer) is Scaled]) for layer in layers for _ in range(count_parts(layer))]
