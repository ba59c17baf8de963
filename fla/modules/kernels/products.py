"""The matmuls of linear layers that share an input, with their LoRA adapters:  y = x Wᵀ + (x (s A)ᵀ) Bᵀ.

An adapter's term is written first, and the large matmul adds to it, which spares a pass over the result. All the
adapters read the input in one matmul. Their weights are cast, never the input, and their gradients are float32 sums.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.modules.inputs import Form, Matrices


def add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """total + a @ b in float32, in place. On a GPU, tensor cores take 16-bit factors as they are."""
    wide: dict[str, Any] = {"out_dtype": torch.float32} if a.is_cuda and a.dtype != torch.float32 else {}
    a, b = (a, b) if wide else (a.float(), b.float())
    return torch.mm(a, b, **wide) if total is None else torch.addmm(total, a, b, **wide, out=total)


def joined(parts: list[Tensor], axis: int = 0) -> Tensor:
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]


class Part(NamedTuple):
    """One result: some rows of a layer."""

    layer: int
    weight: Tensor
    up: Any  # Its rows of B, or None
    ranks: slice  # Its layer's rows among all the As


class Products:
    """Inputs and results are matrices with a row for each token."""

    def __init__(self, layers: tuple[Matrices, ...], forms: tuple[Form, ...], dtype: torch.dtype) -> None:
        self.layers, self.forms, self.parts, downs, rank = layers, forms, [], [], 0
        for index, ((weight, down, up), (scale, widths)) in enumerate(zip(layers, forms, strict=True)):
            sizes, ranks = list(widths or [len(weight)]), slice(rank, rank := rank + (0 if down is None else len(down)))
            ups = [None] * len(sizes) if up is None else up.to(dtype).split(sizes)
            self.parts += [Part(index, *pair, ranks) for pair in zip(weight.split(sizes), ups, strict=True)]
            downs += [] if down is None else [down if scale == 1 else down * scale]
        self.downs: Any = joined(downs).to(dtype) if downs else None
        # A narrow layer's matmul takes as long as reading the input, so those share one, if its rows stay aligned.
        narrow = [i for i, part in enumerate(self.parts) if 4 * len(part.weight) <= part.weight.shape[1]]
        narrow = [] if len(narrow) < 2 or sum(self.widths(narrow)) % 8 else narrow
        self.groups = [narrow] * bool(narrow) + [[i] for i in range(len(self.parts)) if i not in narrow]

    def widths(self, group: list[int]) -> list[int]:
        return [len(self.parts[i].weight) for i in group]

    def matrix(self, group: list[int], dtype: torch.dtype) -> Tensor:
        return joined([self.parts[i].weight for i in group]).to(dtype)

    def forward(self, x: Tensor) -> list[Tensor]:
        reduced: Any = None if self.downs is None else F.linear(x, self.downs)
        ys: dict[int, Tensor] = {}
        for group in self.groups:
            matrix, (_, _, up, ranks) = self.matrix(group, x.dtype), self.parts[group[0]]
            if len(group) == 1:
                ys[group[0]] = x @ matrix.T if up is None else (reduced[:, ranks] @ up.T).addmm_(x, matrix.T)
                continue
            pieces: Any = torch.split_with_sizes_copy(x @ matrix.T, self.widths(group), 1)  # type: ignore[func-returns-value]
            for i, y in zip(group, pieces, strict=True):
                _, _, up, ranks = self.parts[i]
                ys[i] = y if up is None else y.addmm_(reduced[:, ranks], up.T)
        return [ys[i] for i in range(len(self.parts))]

    def take_grads(self, dys: list[Tensor]) -> None:
        """The results' gradients, for the two methods below."""
        self.dys, self.grouped = dys, [joined([dys[i] for i in group], 1) for group in self.groups]
        sums: dict[int, Tensor] = {}
        for (layer, _, up, _), dy in zip(self.parts, dys, strict=True):
            if up is not None:
                sums[layer] = sums[layer].addmm_(dy, up) if layer in sums else dy @ up
        self.dreduced: Any = joined(list(sums.values()), 1) if sums else None

    def input_grad(self) -> Tensor:
        """The matmuls add into it as they go, which spares a pass over it for each layer."""
        dx: Any = None if self.dreduced is None else self.dreduced @ self.downs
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
        ddowns: Any = add_product(None, self.dreduced.T, x) if any(wanted[1::3]) else None
        reduced: Any = F.linear(x, self.downs) if any(wanted[2::3]) else None
        grads = []
        for index, (layer, (scale, _)) in enumerate(zip(self.layers, self.forms, strict=True)):
            own = [i for i, part in enumerate(self.parts) if part.layer == index]
            ranks, found = self.parts[own[0]].ranks, [None, None, None]
            if wanted[3 * index]:
                found[0] = joined([rows[i] for i in own])  # type: ignore[call-overload]
            if wanted[3 * index + 1]:
                found[1] = ddowns[ranks] * scale
            if wanted[3 * index + 2]:
                found[2] = joined([add_product(None, self.dys[i].T, reduced[:, ranks]) for i in own])  # type: ignore[call-overload]
            grads.append(Matrices(*(g if g is None else g.to(p.dtype) for g, p in zip(found, layer, strict=True))))  # type: ignore[arg-type]
        return tuple(grads)
