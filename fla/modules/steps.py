"""The linear layers in a step of decoding, with the norm before them or the residual after them in the same launch.

x is `[B, 1, channels]`. Each part is a snapshot or, if it has none, a module that is called.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fla.modules.backend import kernels
from fla.modules.inputs import FEW_TOKENS, MOST_ROWS
from fla.modules.norms import Norm, add_and_normalize
from fla.modules.projection import Linear, project, project_few, suit_one_launch
from fla.utils import autocast_dtype, autocast_once


def normalized(x: Tensor, norm: Any) -> Tensor:
    return autocast_once(x if norm is None else add_and_normalize(norm, x)[0])


def is_simple(norm: Any) -> bool:
    return type(norm) is Norm and norm.weight is not None and norm.bias is None


def split_norm(x: Tensor, norm: Any) -> tuple[Tensor, Any]:
    """Each program of the matmul would repeat the norm, which pays only for one row."""
    return (x, norm) if len(x) == 1 and is_simple(norm) else (normalized(x, norm), None)


def read(x: Tensor, layers: Sequence[Any], norm: Any = None) -> list[Tensor]:
    """`project` of `norm(x)`."""
    if len(x) > MOST_ROWS or not suit_one_launch(x, layers):
        return project(normalized(x, norm), layers)
    x, norm = split_norm(x, norm)
    return project_few(x, layers, norm)


def write(x: Tensor, layer: Any, residual: Tensor | None) -> Tensor:
    """`residual + layer(x)`, which may take the residual's memory."""
    if type(layer) is Linear and suit_one_launch(x, [layer]):
        is_bare = layer.down is None and layer.bias is None and layer.weight.dtype == x.dtype
        if is_bare and len(x) > FEW_TOKENS and residual is not None and residual.dtype == x.dtype:
            return residual[:, 0].addmm_(x[:, 0], layer.weight.T)[:, None]
        if len(x) <= MOST_ROWS:
            return kernels().project_few((x,), (layer,), None, residual, False, autocast_dtype(x))[0]
    return layer(x) if residual is None else residual + layer(x)


def mlp_step(x: Tensor, layers: Sequence[Any], norm: Any) -> Tensor:
    """`x + mlp(norm(x))`, for the layers gate_proj, up_proj and down_proj."""
    *pair, down = layers
    if len(x) <= MOST_ROWS and all(type(layer) is Linear for layer in pair) and suit_one_launch(x, pair):
        y, norm = split_norm(x, norm)
        (y,) = kernels().project_few((y, y), tuple(pair), norm, None, True, autocast_dtype(x))
    else:
        gate, up = read(x, pair, norm)
        (y,) = kernels().swiglu_forward("silu", gate, up)
    return write(y, down, x)
