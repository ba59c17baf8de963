"""Several linear layers on one input, in few launches."""

from typing import Any

from torch import Tensor

from fla.modules.kernels.common import gather
from fla.modules.kernels.products import Products
from fla.runtime.replay import replayed


@replayed
def project_forward(options: tuple, x: Tensor, layers: tuple) -> tuple[Tensor, ...]:
    """`options` give each layer's `Form`."""
    x, layers = gather(x, layers)
    products = Products(layers, options, x.dtype)
    # A view that was made without gradients could not be changed in place with them.
    return tuple(y.view(*x.shape[:-1], y.shape[1]).detach() for y in products.forward(x.view(-1, x.shape[-1])))


@replayed
def project_backward(options: tuple, wanted: tuple, x: Tensor, layers: tuple, *dys: Any) -> tuple:
    x, layers = gather(x, layers)
    products, inputs = Products(layers, options, x.dtype), x.view(-1, x.shape[-1])
    pairs = zip(dys, (len(part.weight) for part in products.parts), strict=True)
    products.take_grads([x.new_zeros(len(inputs), n) if dy is None else dy.reshape(-1, n) for dy, n in pairs])
    return products.input_grad().view(x.shape) if wanted[0] else None, products.weight_grads(inputs, wanted[1:])
