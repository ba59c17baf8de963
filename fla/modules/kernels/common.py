"""What the modules' kernels share."""

from typing import Any

import triton
import triton.language as tl

from fla.ops.kernels.activations import LOG2E
from fla.ops.kernels.tiles import contiguous
from fla.runtime.trees import flatten, unflatten


def gather(*inputs: Any) -> Any:
    """Nests of tensors as the kernels take them: contiguous, and on one device."""
    tensors: list[Any] = []
    form = flatten(inputs, tensors)
    devices = {x.device for x in tensors if x is not None}
    if len(devices) > 1:
        raise ValueError(f"inputs and parameters must be on one device, got {sorted(map(str, devices))}")
    return unflatten(form, map(contiguous, tensors))


@triton.jit
def locate_block(block: tl.tensor, WIDTHS: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """Several tensors' channels lie in one row of blocks. Which tensor has this block, its width, and the channels."""
    branch, width, first = block * 0, tl.full([], WIDTHS[0], tl.int32), block
    for index in tl.static_range(1, len(WIDTHS)):
        block -= (WIDTHS[index - 1] + BLOCK - 1) // BLOCK
        here = block >= 0
        branch, first = tl.where(here, index, branch), tl.where(here, block, first)
        width = tl.where(here, WIDTHS[index], width)
    return branch, width, first * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def pick(pointers: "tuple", branch: tl.tensor) -> tl.tensor:
    pointer = pointers[0]
    for index in tl.static_range(1, len(pointers)):
        if branch == index:
            pointer = pointers[index]
    return pointer


@triton.jit
def activate(x: tl.tensor, KIND: tl.constexpr) -> tuple:
    """The sigmoid or the silu of x, and its derivative."""
    sigmoid = 1 / (1 + tl.exp2(-LOG2E * x))
    if KIND == "sigmoid":
        return sigmoid, sigmoid * (1 - sigmoid)
    else:
        return x * sigmoid, sigmoid + x * sigmoid * (1 - sigmoid)
