"""The matmuls of linear layers that share an input, with their LoRA adapters:  y = x Wᵀ + s (x Aᵀ) Bᵀ.

An adapter's term is written first, and the large matmul adds to it, which spares a pass over the result. All the
adapters read the input in one matmul. Their weights are cast, never the input, and their gradients are float32 sums.
"""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla.modules.inputs import Form, Matrices
from fla.ops.kernels.tiles import like
from fla.runtime.graphs import write_all


def add_product(total: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float = 1) -> Tensor:
    """beta * total + alpha * a @ b in float32, in place. On a GPU, tensor cores take 16-bit factors as they are."""
    wide: dict[str, Any] = {"out_dtype": torch.float32} if a.is_cuda and a.dtype != torch.float32 else {}
    a, b = (a, b) if wide else (a.float(), b.float())
    return torch.addmm(total, a, b, **wide, beta=beta, alpha=alpha, out=total)


def joined(parts: list[Tensor], axis: int = 0) -> Tensor:
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]


class Part(NamedTuple):
    """One result: some rows of a layer."""

    layer: int
    rows: slice
    weight: Tensor
    up: Any  # Its rows of B, or None
    ranks: slice  # Its layer's rows among all the As
    scale: float


class Products:
    """Inputs and results are matrices with a row for each token."""

    downs: Any  # All the As, or None
    dreduced: Any  # The gradient of x times those

    def __init__(self, layers: tuple[Any, ...], forms: tuple[Form, ...], dtype: torch.dtype) -> None:
        self.layers, self.parts, rank = layers, [], 0
        total, first = sum(len(layer.down) for layer in layers if layer.down is not None), layers[0].weight
        self.downs = like(first, total, first.shape[1], dtype=dtype) if total else None
        casts: dict[Any, Tensor] = {}  # Each copy, with its source
        for index, ((weight, down, up), (scale, widths)) in enumerate(zip(layers, forms, strict=True)):
            ranks, cast = slice(rank, rank := rank + (0 if down is None else len(down))), None
            if down is not None and up is not None:
                casts |= {self.downs[ranks]: down, (cast := like(up, dtype=dtype)): up}
            for rows in (slice(*pair) for pair in pairwise([0, *accumulate(widths or [len(weight)])])):
                self.parts.append(Part(index, rows, weight[rows], None if cast is None else cast[rows], ranks, scale))
        write_all(list(casts), list(casts.values()), adds=False)
        # A narrow layer's matmul takes as long as reading the input, so those share one, if its rows stay aligned.
        narrow = [i for i, part in enumerate(self.parts) if 4 * len(part.weight) <= part.weight.shape[1]]
        narrow = [] if len(narrow) < 2 or sum(self.widths(narrow)) % 8 else narrow
        self.groups = [narrow] * bool(narrow) + [[i] for i in range(len(self.parts)) if i not in narrow]

    def widths(self, group: list[int]) -> list[int]:
        return [len(self.parts[i].weight) for i in group]

    def matrix(self, group: list[int], dtype: torch.dtype) -> Tensor:
        return joined([self.parts[i].weight for i in group]).to(dtype)

    def forward(self, x: Tensor) -> list[Tensor]:
        reduced: Any = None if self.downs is None else x @ self.downs.T
        ys: dict[int, Tensor] = {}
        for group in self.groups:
            matrix, (*_, up, ranks, scale) = self.matrix(group, x.dtype).T, self.parts[group[0]]
            if len(group) == 1:
                ys[group[0]] = x @ matrix if up is None else (reduced[:, ranks] @ up.T).addmm_(x, matrix, beta=scale)
                continue
            pieces: Any = torch.split_with_sizes_copy(x @ matrix, self.widths(group), 1)  # type: ignore[func-returns-value]
            for i, y in zip(group, pieces, strict=True):
                *_, up, ranks, scale = self.parts[i]
                ys[i] = y if up is None else y.addmm_(reduced[:, ranks], up.T, alpha=scale)
        return [ys[i] for i in range(len(self.parts))]

    def take_grads(self, dys: list[Tensor]) -> None:
        """The results' gradients, for the two methods below."""
        self.dys, self.grouped = dys, [joined([dys[i] for i in group], 1) for group in self.groups]
        self.dreduced = None if self.downs is None else like(dys[0], len(dys[0]), len(self.downs))
        for part, dy in zip(self.parts, dys, strict=True):
            if part.up is not None:
                self.dreduced[:, part.ranks].addmm_(dy, part.up, beta=int(part.rows.start > 0), alpha=part.scale)

    def input_grad(self, dx: Any = None) -> Tensor:
        """The matmuls add into it as they go, which spares a pass over it for each layer. `dx` is what it starts as."""
        if self.dreduced is not None:
            dx = self.dreduced @ self.downs if dx is None else dx.addmm_(self.dreduced, self.downs)
        for group, dy in zip(self.groups, self.grouped, strict=True):
            matrix = self.matrix(group, dy.dtype)
            dx = dy @ matrix if dx is None else dx.addmm_(dy, matrix)
        return dx

    def weight_grads(self, x: Tensor, wanted: tuple) -> tuple[Matrices, ...]:
        """`wanted` has a flag for each of the layers' tensors."""
        rows: dict[int, Tensor] = {}
        for group, dy in zip(self.groups, self.grouped, strict=True):
            if any(wanted[3 * self.parts[i].layer] for i in group):
                rows |= zip(group, (dy.T @ x).split(self.widths(group)), strict=True)
        ddowns: Any = any(wanted[1::3]) and add_product(like(self.downs, dtype=torch.float32), self.dreduced.T, x, 0)
        reduced: Any = any(wanted[2::3]) and x @ self.downs.T
        grads = []
        for index, layer in enumerate(self.layers):
            own = {i: part for i, part in enumerate(self.parts) if part.layer == index}
            found: list[Any] = [joined([rows[i] for i in own]) if wanted[3 * index] else None, None, None]
            if wanted[3 * index + 1]:
                found[1] = ddowns[own[min(own)].ranks]
            if wanted[3 * index + 2]:
                found[2] = like(layer[2], dtype=torch.float32)
                for i, part in own.items():
                    add_product(found[2][part.rows], self.dys[i].T, reduced[:, part.ranks], 0, part.scale)
            grads.append(Matrices._make(y if y is None else y.to(p.dtype) for y, p in zip(found, layer, strict=True)))
        return tuple(grads)
