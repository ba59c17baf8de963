"""A norm or SwiGLU, and the linear layer after it. What passes between them, `hidden`, is not kept.

The backward's kernel writes it again, over its gradient, just before the weight's gradient needs it.
"""

import torch.nn.functional as F
from torch import Tensor

from fla.modules.inputs import NormOptions
from fla.modules.kernels.norm import norm_backward, norm_forward
from fla.modules.kernels.swiglu import swiglu_backward, swiglu_forward
from fla.runtime.replay import replayed


@replayed
def norm_linear_forward(options: NormOptions, inputs: tuple, weight: Tensor) -> tuple[Tensor]:
    """`inputs` are the norm's, for heads [B,T,H,D]. The layer reads all the heads."""
    hidden = norm_forward(options, *inputs)[0]
    return (F.linear(hidden.flatten(2), weight.to(hidden.dtype)),)


@replayed
def norm_linear_backward(options: NormOptions, wanted: tuple, inputs: tuple, weight: Tensor, dy: Tensor) -> tuple:
    dy, shared = input_grad(dy, weight)
    x, residual, gate, scale, bias = inputs
    dhidden = shared.view(x.shape)
    grads = norm_backward(options, (), x, residual, gate, scale, bias, dhidden, None, dhidden if wanted[-1] else None)
    return grads, (dy.T @ shared).to(weight.dtype) if wanted[-1] else None


@replayed
def swiglu_linear_forward(_: None, gate: Tensor, up: Tensor, weight: Tensor) -> tuple[Tensor]:
    (hidden,) = swiglu_forward(None, gate, up)
    return (F.linear(hidden, weight.to(hidden.dtype)),)


@replayed
def swiglu_linear_backward(_: None, wanted: tuple, gate: Tensor, up: Tensor, weight: Tensor, dy: Tensor) -> tuple:
    dy, shared = input_grad(dy, weight)
    dhidden = shared.view(gate.shape)
    grads = swiglu_backward(None, (), gate, up, dhidden, dhidden if wanted[-1] else None)
    return *grads, (dy.T @ shared).to(weight.dtype) if wanted[-1] else None


def input_grad(dy: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """dy and the gradient of `hidden`, with a row for each token."""
    dy = dy.reshape(-1, len(weight))
    return dy, dy @ weight.to(dy.dtype)
