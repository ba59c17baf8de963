"""A norm or a gate, and the linear layer after it. What passes between them, `hidden`, is not kept.

The backward's kernel writes it again, over its gradient, just before the weights' gradients need it.
"""

from typing import Any

from torch import Tensor

from fla.modules.inputs import Form, Matrices, NormOptions
from fla.modules.kernels.norm import norm_backward, norm_forward
from fla.modules.kernels.products import Products
from fla.modules.kernels.swiglu import swiglu_backward, swiglu_forward
from fla.runtime.autograd import is_graph_retained
from fla.runtime.replay import replayed


@replayed
def norm_linear_forward(options: tuple[NormOptions, Form], inputs: tuple, layer: Matrices) -> tuple[Tensor]:
    """`inputs` are the norm's, for heads [B,T,H,D]. The layer reads all the heads."""
    return apply(norm_forward(options[0], *inputs)[0].flatten(2), layer, options[1])


@replayed
def norm_linear_backward(options: tuple, wanted: tuple, inputs: tuple, layer: Matrices, dy: Tensor) -> tuple:
    products, shared = input_grad(dy, layer, options[1])
    x, residual, gate, scale, bias = inputs
    dhidden = shared.view(x.shape)
    again = dhidden if any(wanted[-3:]) else None
    grads = norm_backward(options[0], wanted, x, residual, gate, scale, bias, dhidden, None, again)
    return grads, *products.weight_grads(shared, wanted[-3:])


@replayed
def swiglu_linear_forward(options: tuple[str, Form, bool], gate: Tensor, up: Tensor, layer: Matrices) -> tuple[Tensor]:
    return apply(swiglu_forward(options[0], gate, up)[0], layer, options[1])


def swiglu_linear_backward(options: tuple, *args: Any) -> tuple:
    """If nothing else has gate and up, which the third option says, their gradients take their memory."""
    return replayed_swiglu_linear_backward((*options[:2], options[2] and not is_graph_retained()), *args)


@replayed
def replayed_swiglu_linear_backward(
    options: tuple, wanted: tuple, gate: Tensor, up: Tensor, layer: Matrices, dy: Tensor
) -> tuple:
    products, shared = input_grad(dy, layer, options[1])
    dhidden = shared.view(gate.shape)
    grads = swiglu_backward(options[0], (), gate, up, dhidden, dhidden if any(wanted[-3:]) else None, options[2])
    return *grads, *products.weight_grads(shared, wanted[-3:])


def apply(hidden: Tensor, layer: Matrices, form: Form) -> tuple[Tensor]:
    (y,) = Products((layer,), (form,), hidden.dtype).forward(hidden.reshape(-1, hidden.shape[-1]))
    return (y.view(*hidden.shape[:-1], len(layer.weight)).detach(),)


def input_grad(dy: Tensor, layer: Matrices, form: Form) -> tuple[Products, Tensor]:
    """The gradient of `hidden`, with a row for each token."""
    products = Products((layer,), (form,), dy.dtype)
    products.take_grads([dy.reshape(-1, len(layer.weight))])
    return products, products.input_grad()
