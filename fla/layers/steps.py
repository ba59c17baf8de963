"""The two kinds of layer in a step of `generate`, from their projections' results to their output projection."""

from typing import Any

from torch import Tensor

from fla.layers.mixer import Config, Tokens, Weights, read_out
from fla.layers.slots import Slots
from fla.modules.backend import kernels
from fla.modules.steps import is_simple, write


def mixer_step(
    tokens: Tokens, gate: Any, config: Config, weights: Weights, cache: Slots, layer_idx: int, residual: Tensor | None
) -> Tensor:
    fuses = is_simple(weights.norm) and not weights.norm.offset
    ending = (gate, weights.norm) if fuses else (None, None)
    o = kernels().mixer_step(tokens, config, weights, *ending, *cache.place_of(layer_idx))
    if fuses:
        return write(o, weights.output, residual)
    y = read_out(o.unflatten(2, (config.heads[1], -1)), gate, weights)
    return y if residual is None else residual + y


def attention_step(
    qkv: tuple, gate: Any, norms: tuple, tables: Any, scale: float, window: int | None, cache: Slots, layer_idx: int
) -> Tensor:
    """q, k, v and any gate are `[B, 1, heads, d]`. `norms` are those of q's and k's heads, or None."""
    if not all(norm is None or is_simple(norm) for norm in norms):
        qkv, norms = (norms[0](qkv[0].contiguous()), norms[1](qkv[1]), qkv[2]), (None, None)
    place = *cache.place_of(layer_idx), cache.step.lengths
    return kernels().attention_step(qkv, gate, norms, tables, scale, window, *place)
