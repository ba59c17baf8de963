"""Several linear layers on one input, in few launches."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fla.modules.inputs import FEW_TOKENS
from fla.modules.kernels.common import gather, locate_block, pick
from fla.modules.kernels.products import Products
from fla.ops.kernels.tiles import cdiv, like
from fla.runtime.compiler import kernel
from fla.runtime.replay import launch, replayed

FEW = tl.constexpr(FEW_TOKENS)  # The tokens of one tile
CONFIG = {"BN": 32, "num_stages": 3}


@kernel("tokens")
def project_kernel(
    xs: "tuple",
    weights: "tuple",
    biases: "tuple",
    ys: "tuple",
    tokens: int,
    WIDTHS: tl.constexpr,
    K: tl.constexpr,
    BK: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    branch, width, n = locate_block(tl.program_id(0), WIDTHS, BN)
    x, weight, t = pick(xs, branch), pick(weights, branch), tl.arange(0, FEW)[:, None]
    total = tl.full([FEW, BN], 0.0, tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        inputs = tl.load(x + t * K + k[None, :], (t < tokens) & (k[None, :] < K), 0.0)
        rows = tl.load(weight + n[None, :].to(tl.int64) * K + k[:, None], (n[None, :] < width) & (k[:, None] < K), 0.0)
        total = tl.dot(inputs, rows.to(inputs.dtype), total, input_precision="ieee")
    for index in tl.static_range(len(WIDTHS)):
        if biases[index] is not None:
            total += tl.load(biases[index] + n, (n < width) & (branch == index), 0.0).to(tl.float32)[None, :]
    tl.store(pick(ys, branch) + t * width + n[None, :], total, (t < tokens) & (n[None, :] < width))


@replayed
def project_few(xs: tuple, weights: tuple, biases: tuple) -> tuple[Tensor, ...]:
    """For inputs of one shape and of at most FEW tokens."""
    xs, weights, biases = gather(xs, weights, biases)
    widths, (*shape, K) = tuple(map(len, weights)), xs[0].shape
    tokens = xs[0].numel() // K
    pieces = like(xs[0], sum(sizes := [FEW.value * width for width in widths])).split(sizes)  # One allocation
    ys = tuple(piece[: tokens * width].view(*shape, width) for piece, width in zip(pieces, widths, strict=True))
    BK = min(max(16, triton.next_power_of_2(K)), 512 // weights[0].itemsize)
    programs = sum(cdiv(width, CONFIG["BN"]) for width in widths)
    launch(project_kernel, programs, xs, weights, biases, ys, tokens, widths, K, BK, **CONFIG)
    return ys


@replayed
def project_forward(options: tuple, x: Tensor, layers: tuple) -> tuple[Tensor, ...]:
    """`options` say whether this is a step of decoding, and then give each layer's `Form`."""
    x, layers = gather(x, layers)
    products = Products(layers, options[1:], x.dtype)
    if options[0]:
        weights = tuple(part.weight for part in products.parts)
        return project_few((x,) * len(weights), weights, (None,) * len(weights))
    # A view that was made without gradients could not be changed in place with them.
    return tuple(y.view(*x.shape[:-1], y.shape[1]).detach() for y in products.forward(x.view(-1, x.shape[-1])))


@replayed
def project_backward(options: tuple, wanted: tuple, x: Tensor, layers: tuple, *dys: Any) -> tuple:
    x, layers = gather(x, layers)
    products, inputs = Products(layers, options[1:], x.dtype), x.view(-1, x.shape[-1])
    pairs = zip(dys, (len(part.weight) for part in products.parts), strict=True)
    products.take_grads([x.new_zeros(len(inputs), n) if dy is None else dy.reshape(-1, n) for dy, n in pairs])
    return products.input_grad().view(x.shape) if wanted[0] else None, products.weight_grads(inputs, wanted[1:])
