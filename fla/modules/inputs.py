"""The arguments that the modules' kernels and their references both take."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

FEW_TOKENS = 16  # A linear layer on so few is bound by its launch, so one kernel does several.
MOST_ROWS = 128  # Up to so many, a step of decoding uses that kernel too. With more, cuBLAS is faster.
IGNORED = -100  # A target that no loss counts
PERIOD = 8  # Decoding writes a recurrent state once in so many steps.
FP8_MULTIPLE = 16  # Of the widths in a scaled matmul


class NormOptions(NamedTuple):
    eps: float
    gate: str | None  # Its activation
    dtype: torch.dtype
    total_dtype: torch.dtype | None  # None: s is not returned
    shares_x: bool = False  # Whether x itself may stand for s, where they are equal
    offset: float = 0.0  # It is added to the weight.


class LossTerms(NamedTuple):
    smoothing: float = 0.0  # The targets' share that is spread over all words
    scale: float = 1.0  # Of the logits
    square: float = 0.0  # The weight of the squared logsumexp


class Matrices(NamedTuple):
    """A linear layer's weight, and the two factors of its LoRA adapter if it has one."""

    weight: Tensor
    down: Tensor | None
    up: Tensor | None


class Form(NamedTuple):
    """The rest of a linear layer."""

    scale: float  # The adapter's
    widths: tuple[int, ...]  # Those of the parts of its result. Empty for one part


def fp8_padded(size: int) -> int:
    return (size + FP8_MULTIPLE - 1) // FP8_MULTIPLE * FP8_MULTIPLE


class Cast(NamedTuple):
    """A matrix in FP8, in one or both layouts. Its values are these times the scale."""

    rows: Any  # [M,N]
    columns: Any  # [N,fp8_padded(M)], with zeros as padding
    scale: Tensor


class Maxima(NamedTuple):
    """The largest magnitude of a tensor that each pass writes anew."""

    expected: Tensor  # From the passes before
    seen: Tensor  # So far in this pass


class Joint(NamedTuple):
    """FP8 layers that share an input, as one layer with their weights one below the other."""

    weights: tuple[Tensor, ...]
    copy: Cast | None  # The weights', if it is kept between passes
    largest: Tensor  # Their maximum
    input: Maxima
    grad: Maxima  # The results'
    measures: bool  # Whether nothing is expected yet, so that each tensor is measured before it is cast
    is_trained: bool


class Branch(NamedTuple):
    """One of several convolutions that run side by side."""

    x: Tensor  # [B,T,D]
    weight: Tensor  # [D,W] or [D,1,W]
    bias: Tensor | None  # [D]
    state: Tensor | None  # [N,D,W]

    def kind(self) -> tuple:
        """What the branches of one launch have in common."""
        return self.x.shape[:2], self.weight.shape[-1], *(None if y is None else y.dtype for y in self)


class ConvolveOptions(NamedTuple):
    silu: bool
    output_final_state: bool
    inplace: bool = False  # The given states take the final ones.
