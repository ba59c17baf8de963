"""Apply several linear layers to one input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fla.modules.backend import fused, run, runs_kernels
from fla.modules.plain import is_plain
from fla.ops.inputs import Impl

FEW_TOKENS = 16  # The products are then bound by their launches, so one kernel does them all.


def are_alike(x: Tensor, layers: Sequence[Any]) -> bool:
    """Whether these are linear layers that take x as it is, with weights of one dtype."""
    if any(type(layer) is not nn.Linear or layer.weight.shape[1:] != x.shape[-1:] for layer in layers):
        return False
    dtypes, device = {layer.weight.dtype for layer in layers}, x.device.type
    if torch.is_autocast_enabled(device):
        return len(dtypes) == 1 and x.dtype == torch.get_autocast_dtype(device)
    return dtypes == {x.dtype}


def is_bare_linear(layer: Any, x: Tensor) -> bool:
    """Whether a product with its weight is all that the layer would do to x."""
    return is_plain(layer) and are_alike(x, [layer]) and layer.bias is None


def project(x: Tensor, modules: Sequence[nn.Module], impl: Impl | str | None) -> list[Tensor]:
    """`module(x)` for each."""
    if not (runs_kernels(impl, x) and is_plain(*modules)):
        return [module(x) for module in modules]
    # A low-rank projection is a pair of layers.
    pairs: dict[int, Any] = {i: m for i, m in enumerate(modules) if type(m) is nn.Sequential and len(m) == 2}
    first: list[Any] = [pairs[i][0] if i in pairs else module for i, module in enumerate(modules)]
    if not are_alike(x, first) or any(layer.bias is not None for layer in first):
        return [module(x) for module in modules]
    weights, training = [layer.weight for layer in first], torch.is_grad_enabled()
    if training and not any(weight.requires_grad for weight in weights):
        return [module(x) for module in modules]  # Frozen layers keep no input.

    few = not training and x.shape[:-1].numel() <= FEW_TOKENS
    ys = list(fused("project", few, x, *weights))
    inputs, second = [ys[i] for i in pairs], [pair[1] for pair in pairs.values()]
    if few and pairs and are_alike(inputs[0], second):
        outputs = run("project_few", None, *inputs, *(m.weight for m in second), *(m.bias for m in second))
    else:
        outputs = [layer(y) for layer, y in zip(second, inputs, strict=True)]
    for i, y in zip(pairs, outputs, strict=True):
        ys[i] = y
    return ys
