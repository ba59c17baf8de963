"""Which of a call's tokens belong together. `fla.layers.boundaries` finds it once, for every layer, loss and head."""

import copy
import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fla.modules.loss import next_token_targets
from fla.ops.cp.context import FLACPContext
from fla.ops.inputs import read_offsets
from fla.ops.utils.index import prepare_cu_seqlens_from_mask
from fla.runtime.tracing import require


class Line(NamedTuple):
    """How tokens `[B, T]` are laid on one line `[1, B * T]`. By default they keep their order."""

    rows: Tensor | None = None  # Offsets of each row's real tokens
    places: Tensor | None = None  # Each token's place
    order: Tensor | None = None  # The token at each place

    def pack(self, x: Tensor) -> Tensor:
        if self.order is None:
            return x if len(x) == 1 else x.flatten(0, 1)[None]
        return x.flatten(0, 1).index_select(0, self.order)[None]

    def unpack(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        if self.places is None:
            return x if shape[0] == 1 else x[0].unflatten(0, shape)
        return x[0].index_select(0, self.places).unflatten(0, shape)


def line_up(real: Tensor | None) -> Line:
    """The padding goes last. No shape depends on the mask's values, so nothing waits for the device."""
    if real is None:
        return Line()
    rows, flat = prepare_cu_seqlens_from_mask(real), real.flatten()
    places = torch.where(flat, flat.cumsum(0), rows[-1] + (~flat).cumsum(0)) - 1
    return Line(rows, places, torch.empty_like(places).scatter_(0, places, torch.arange(len(flat), device=flat.device)))


def once(find: Callable[[Any], Any]) -> Any:
    """A cached property. A compiler gets it anew, since it cannot trace a change to the object in a checkpoint."""

    def get(self: Any) -> Any:
        if torch.compiler.is_compiling():
            return find(self)
        return self.found[find] if find in self.found else self.found.setdefault(find, find(self))

    return property(functools.wraps(find)(get))


class Documents:
    """The documents among tokens `[B, T]`. It is no tuple or dataclass, which DDP and FSDP would take apart.

    Without `offsets`, each row is one document. With them the call is packed: they count the real tokens, row after
    row, and no document spans two rows. The tokens past the last offset, and the padding, belong to none.
    """

    def __init__(self, tokens: Tensor, real: Tensor | None = None, offsets: Tensor | None = None) -> None:
        self.shape, self.device, self.offsets = (tokens.shape[0], tokens.shape[1]), tokens.device, offsets
        self.real = real  # [B, T], False at padding
        self.longest = tokens.shape[1]  # No document has more tokens.
        self.mask: Tensor | None = None  # In a call that is not packed, the caller's: it covers the cached tokens too.
        self.context: FLACPContext | None = None  # If the tokens are one rank's share
        self.tree: tuple | None = None  # If documents share their first tokens: see `fla.layers.tree`
        self.found: dict[Callable, Any] = {}

    def to(self, device: torch.device, **_: Any) -> Self:
        """accelerate calls this for a `device_map`."""
        if torch.device(device) == self.device:
            return self
        moved = copy.copy(self)
        tensors = {name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)}
        vars(moved).update(tensors, device=torch.device(device), found={})
        return moved

    @once
    def line(self) -> Line:
        return line_up(self.real)

    @once
    def bounds(self) -> Tensor:
        """The documents' offsets on the line, whether or not the call is packed."""
        if (offsets := self.line.rows if self.offsets is None else self.offsets) is not None:
            return offsets
        return torch.arange(self.shape[0] + 1, device=self.device) * self.shape[1]

    @once
    def lengths(self) -> list[int]:
        """Those of the documents that are not empty, and then of the rest of the line. This waits for the device."""
        count = self.shape[0] * self.shape[1]
        offsets = [*read_offsets(self.bounds if self.context is None else self.context.cu_seqlens_cpu, count), count]
        return [end - start for start, end in pairwise(offsets) if end > start]

    @once
    def spans(self) -> Tensor:
        """Offsets for flash attention, which trusts them, and would leave unwritten whatever they do not cover."""
        bounds, count = self.bounds, self.shape[0] * self.shape[1]
        rest = bounds[-1] + torch.arange(self.longest, count + self.longest, self.longest, device=self.device)
        spans = torch.cat([bounds, rest.clamp(max=count)]).int()
        lengths = spans.diff()
        holds = (spans[0] == 0) & (lengths == lengths.clamp(0, self.longest)).all()
        require(holds, "cu_seqlens must rise from 0 to at most the number of tokens, by at most max_length_q at a time")
        return spans

    @once
    def numbers(self) -> Tensor:
        """Each token's document `[B, T]`. That of a token that has none is the number of documents."""
        places = torch.arange(self.shape[0] * self.shape[1], device=self.device)
        return self.line.unpack(torch.bucketize(places, self.bounds, right=True)[None] - 1, self.shape)

    @once
    def positions(self) -> Tensor:
        """Each token's place in its document `[B, T]`."""
        places = torch.arange(self.shape[0] * self.shape[1], device=self.device)
        starts = (
            self.bounds if self.context is None else torch.cat([-self.context.start_position[None], self.bounds[1:]])
        )
        return self.line.unpack(places[None], self.shape) - starts[self.numbers]

    def targets(self, labels: Tensor) -> Tensor:
        """The label `[B, T]` that each token predicts. None predicts across the end of its document."""
        if labels.shape != self.shape:
            raise ValueError(f"labels must be {self.shape}, got {tuple(labels.shape)}")
        if self.tree is not None:
            raise ValueError("in a tree, a token may have several next ones: give shift_labels, not labels")
        if self.offsets is None:
            return next_token_targets(labels, None)
        return self.line.unpack(next_token_targets(self.line.pack(labels.to(self.device)), self.offsets), self.shape)

    def last_tokens(self, preferred: Tensor | None) -> Tensor:
        """The flat index of each document's last token or, if it has any, of the last of its `preferred` ones."""
        count, numbers = self.numbers.numel(), self.numbers.flatten()
        ranks = torch.arange(count, device=self.device) + (0 if preferred is None else preferred.flatten() * count)
        last = ranks.new_full((len(self.bounds),), -1).scatter_reduce(0, numbers, ranks, "amax")[:-1]
        if self.offsets is None:  # A row of nothing but padding still gets a token.
            return last.maximum(torch.arange(len(last), device=self.device) * self.shape[1]) % count
        return last[last >= 0] % count
