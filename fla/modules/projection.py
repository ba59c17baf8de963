"""Apply several linear layers to one input.

The snapshot of an unmodified module is its weights and settings as an immutable value, which can be called like the
module. Only snapshots are fused or replayed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.modules.backend import fused, kernels
from fla.modules.inputs import FEW_TOKENS
from fla.runtime.modules import is_unmodified, unmodified_weights


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class LowRank(NamedTuple):
    first: Linear
    second: Linear

    def __call__(self, x: Tensor) -> Tensor:
        return self.second(self.first(x))


def snapshot_linear(module: Any) -> Any:
    """A `Linear` or a `LowRank`, or else the module itself."""
    if weights := unmodified_weights(module, nn.Linear):
        return Linear(*weights)
    if is_unmodified(module, nn.Sequential) and len(module) == 2:
        first, second = map(snapshot_linear, module)
        if type(first) is type(second) is Linear:
            return LowRank(first, second)
    return module


def are_alike(x: Tensor, layers: Sequence[Any]) -> bool:
    """Whether these are snapshots of linear layers that take x as it is, with weights of one dtype."""
    if any(type(layer) is not Linear or layer.weight.shape[1:] != x.shape[-1:] for layer in layers):
        return False
    dtypes, device = {layer.weight.dtype for layer in layers}, x.device.type
    if torch.is_autocast_enabled(device):
        return len(dtypes) == 1 and x.dtype == torch.get_autocast_dtype(device)
    return dtypes == {x.dtype}


def are_bare(x: Tensor, *layers: Any) -> bool:
    """Whether a product with its weight is all that each layer would do to x."""
    return are_alike(x, layers) and all(layer.bias is None for layer in layers)


def project(x: Tensor, layers: Sequence[Any]) -> list[Tensor]:
    """`layer(x)` for each."""
    first = [layer.first if type(layer) is LowRank else layer for layer in layers]
    training = torch.is_grad_enabled()
    # Layers that are not trained keep no input.
    if not are_bare(x, *first) or (training and not any(layer.weight.requires_grad for layer in first)):
        return [layer(x) for layer in layers]

    few, k = not training and x.shape[:-1].numel() <= FEW_TOKENS, kernels()
    ys = list(fused(k.project_forward, k.project_backward, few, x, tuple(layer.weight for layer in first)))
    second = {i: layer.second for i, layer in enumerate(layers) if type(layer) is LowRank}
    inputs = tuple(ys[i] for i in second)
    if few and second and are_alike(inputs[0], list(second.values())):
        outputs = k.project_few(inputs, *zip(*second.values(), strict=True))
    else:
        outputs = [layer(y) for layer, y in zip(second.values(), inputs, strict=True)]
    for i, y in zip(second, outputs, strict=True):
        ys[i] = y
    return ys
