"""A call to time, and the random tensors that calls are made of."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

DEVICE = "cuda"
HEAD_SIZE = 128


class Shape(NamedTuple):
    batch: int
    tokens: int
    heads: int
    value_heads: int
    K: int = HEAD_SIZE  # This and the rest are for the ops only.
    V: int = HEAD_SIZE
    dtype: torch.dtype = torch.bfloat16
    packed_median: float | None = None  # Of the lengths of the sequences, if they are packed


class Call(NamedTuple):
    function: Callable[..., Any]  # Returns a tuple. The gradient flows into its first tensor.
    inputs: dict[str, Tensor]  # Passed by keyword. All but the integer ones take gradients.
    parameters: Mapping[str, Tensor] = {}  # They take gradients too.


def normal(*size: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(size, dtype=dtype, device=DEVICE)


def uniform(size: int, low: float, high: float) -> Tensor:
    return torch.empty(size, device=DEVICE).uniform_(low, high)


def initial_dt_bias(size: int) -> Tensor:
    """As in the layers: the inverse softplus of steps that are log-uniform from 0.001 to 0.1."""
    return uniform(size, -6.9, -2.3).exp().expm1().log()
