"""The chunked op on one rank's share of the tokens.

A share does to the state what a segment of a split sequence does, `S -> S M + N`. So each pass runs in two halves: up
to that map, and on from the state that the other ranks' maps lead to. Between them is one all-gather.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla.ops.cp import comm
from fla.ops.inputs import Maps, Options, Results, Saved, Tensors
from fla.ops.rules import Rule


def exchange(own: Maps, partners: Any, group_name: str, back: bool) -> Maps:
    """The maps of the ranks before this one or, `back`, after it. Those of other documents are zero."""
    group = comm.GROUPS[group_name]
    others = slice(group.rank() + 1, None) if back else slice(group.rank())
    gathered = comm.all_gather(torch.cat([y.flatten() for y in own]), group)[others]
    parts = gathered.split([y.numel() for y in own], dim=1)
    counted = partners[others, None]
    return Maps(*(part.where(counted, 0).unflatten(1, y.shape[1:]) for part, y in zip(parts, own, strict=True)))


class AcrossRanks(NamedTuple):
    """Stands in for `ops`, the kernels or the reference. Each half hands what it has found to the next in a list."""

    ops: Any

    def chunk_forward(self, x: Tensors, rule: Rule, options: Options) -> Results:
        own, *found = self.ops.begin_forward(x, rule, options)
        earlier = exchange(own, x.partners, options.group_name, back=False)
        return self.ops.finish_forward(x, rule, options, found, earlier)

    def chunk_backward(
        self, x: Tensors, rule: Rule, options: Options, o: Tensor | None, saved: list[Saved], do: Any, dfinal: None
    ) -> Tensors:
        do = torch.zeros_like(x.v) if do is None else do
        own, *found = self.ops.begin_backward(x, rule, options, saved, do)
        later = exchange(own, x.partners, options.group_name, back=True)
        return self.ops.finish_backward(x, rule, options, o, found, do, later)
