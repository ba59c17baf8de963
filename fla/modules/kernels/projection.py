"""Several linear layers on one input, in few launches."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fla.modules.inputs import FEW_TOKENS
from fla.modules.kernels.common import gather, locate_block, pick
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


def bundle(weights: tuple, dtype: torch.dtype) -> list[tuple[list[int], Tensor]]:
    """The matrices to multiply by, each with the layers that it holds.

    A narrow layer's product takes as long as reading the input, so those share one, if its rows stay aligned.
    """
    narrow = [i for i, weight in enumerate(weights) if 4 * len(weight) <= weight.shape[1]]
    if len(narrow) < 2 or sum(len(weights[i]) for i in narrow) % 8:
        narrow = []
    alone = [([i], weight.to(dtype)) for i, weight in enumerate(weights) if i not in narrow]
    return [(narrow, torch.cat([weights[i] for i in narrow]).to(dtype)), *alone] if narrow else alone


@replayed
def project_forward(for_decoding: bool, x: Tensor, weights: tuple) -> tuple[Tensor, ...]:
    x, weights = gather(x, weights)
    if for_decoding:
        return project_few((x,) * len(weights), weights, (None,) * len(weights))
    ys: dict[int, Tensor] = {}
    for layers, matrix in bundle(weights, x.dtype):
        y, widths = F.linear(x, matrix), [len(weights[i]) for i in layers]
        ys |= zip(layers, torch.split_with_sizes_copy(y, widths, -1) if len(layers) > 1 else [y], strict=True)  # type: ignore[arg-type, func-returns-value]
    return tuple(ys[i] for i in range(len(weights)))


@replayed
def project_backward(_: bool, wanted: tuple, x: Tensor, weights: tuple, *dys: Any) -> tuple:
    """The products add into x's gradient as they go, which spares a pass over it for each layer."""
    x, weights = gather(x, weights)
    inputs, dweights = x.view(-1, x.shape[-1]), [None] * len(weights)
    dx: Any = None
    for layers, matrix in bundle(weights, x.dtype):
        widths = [len(weights[i]) for i in layers]
        pairs = zip(layers, widths, strict=True)
        parts = [x.new_zeros(len(inputs), n) if dys[i] is None else dys[i].reshape(-1, n) for i, n in pairs]
        dy = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        if wanted[0]:
            dx = dy @ matrix if dx is None else dx.addmm_(dy, matrix)
        if any(wanted[1 + i] for i in layers):
            for i, grad in zip(layers, (dy.T @ inputs).split(widths), strict=True):
                dweights[i] = grad.to(weights[i].dtype)
    return None if dx is None else dx.view(x.shape), tuple(dweights)
