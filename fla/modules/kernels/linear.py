"""A norm or SwiGLU, and the linear layer after it. What passes between them is not kept.

The backward's kernel writes it again, over its gradient, just before the weight's gradient needs it.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fla.modules.kernels.norm import norm_backward, norm_forward
from fla.modules.kernels.swiglu import swiglu_backward, swiglu_forward
from fla.ops.replay import Operands

KERNELS: dict[str, Any] = {"norm": (norm_forward, norm_backward), "swiglu": (swiglu_forward, swiglu_backward)}


def then_linear_forward(settings: tuple[str, Any, int], operands: Operands) -> list[Tensor]:
    """The kernel's tensors, then the weight. The layer reads the kernel's result flattened from `axis` on."""
    (name, options, axis), weight = settings, operands[-1]
    hidden = KERNELS[name][0](options, operands[:-1])[0]
    return [F.linear(hidden.flatten(axis), weight.to(hidden.dtype))]


def then_linear_backward(settings: Any, operands: Operands) -> list[Tensor | None]:
    ((name, options, _), wanted), (*inputs, weight, dy) = settings, operands
    dy = dy.reshape(-1, len(weight))
    shared = dy @ weight.to(dy.dtype)
    dhidden = shared.view(inputs[0].shape)
    given = [*inputs, dhidden, None] if name == "norm" else [*inputs, dhidden]
    grads = KERNELS[name][1]((options,), given, dhidden if wanted[-1] else None)
    return [*grads, (dy.T @ shared).to(weight.dtype) if wanted[-1] else None]
