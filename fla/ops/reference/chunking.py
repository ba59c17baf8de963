"""Cut dense or packed sequences into chunks, and put them back."""

import itertools

import torch
from torch import Tensor

from fla.ops.inputs import read_offsets


class Chunking:
    """Chunks in the order of a scan: every sequence's first chunk, then every second one, and so on.

    Sequences are sorted longest first, so each step of the scan is a slice of the chunks and a prefix of the states.
    """

    def __init__(self, tokens: Tensor, cu_seqlens: Tensor | None, size: int) -> None:
        B, T = self.shape = tokens.shape[:2]
        self.size, self.device = size, tokens.device
        edges = [b * T for b in range(B + 1)] if cu_seqlens is None else read_offsets(cu_seqlens, T)
        offsets, self.used = torch.tensor(edges, device="cpu"), edges[-1]
        lengths, order = offsets.diff().sort(descending=True, stable=True)
        running = lengths > torch.arange(0, int(lengths[0]) if len(lengths) else 0, size, device="cpu")[:, None]
        step, rank = running.nonzero().T
        sequence, position = order[rank], step[:, None] * size + torch.arange(size, device="cpu")
        live = position < lengths[rank, None]
        token = torch.where(live, offsets[sequence, None] + position, 0)
        slots = sequence * len(running) + step if cu_seqlens is None else sequence + token[:, 0] // size
        place = torch.zeros(B * T, dtype=torch.int64, device="cpu")
        place[token[live]] = live.flatten().nonzero()[:, 0]

        bounds = itertools.accumulate(running.sum(1).tolist(), initial=0)
        self.steps = [(slice(start, end), end - start) for start, end in itertools.pairwise(bounds)]
        self.padding = None if live.all() else ~live[:, None, :, None].to(self.device)
        self.order, self.slots, self.token, self.place = (x.to(self.device) for x in (order, slots, token, place))

    def clear_padding(self, x: Tensor) -> Tensor:
        return x if self.padding is None else x.masked_fill(self.padding, 0)

    def split(self, x: Tensor, dtype: torch.dtype, heads: int | None = None) -> Tensor:
        """[B,T,H,D] to [chunks,heads,size,D], with zeros past each sequence's end and each head repeated to fit."""
        H, D = x.shape[2:]
        heads = heads or H
        rows = self.token[:, None] * H + torch.arange(heads, device=self.device)[:, None] // (heads // H)
        return self.clear_padding(x.reshape(-1, D).index_select(0, rows.flatten()).view(*rows.shape, D).to(dtype))

    def merge(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """[chunks,H,size,D] to [B,T,H,D], with zeros past the last offset."""
        _, H, size, D = x.shape
        if not self.used:
            return x.new_zeros(*self.shape, H, D, dtype=dtype)
        chunk, position = self.place[:, None] // size, self.place[:, None] % size
        rows = (chunk * H + torch.arange(H, device=self.device)) * size + position
        merged = x.reshape(-1, D).index_select(0, rows.flatten())
        merged[self.used * H :] = 0
        return merged.view(*self.shape, H, D).to(dtype, copy=True)  # A caller could not change a view in place.
