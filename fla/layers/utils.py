"""Masks and padding."""

from typing import Any

import torch
from torch import Tensor

from fla.ops.utils.index import prepare_cu_seqlens_from_mask

__all__ = ["get_unpad_data", "index_first_axis", "pad_input"]


def get_unpad_data(attention_mask: Tensor) -> tuple[Tensor, Tensor, int]:
    """For a 0/1 mask `[B, T]`: the flat indices of its ones, their int32 offsets, and the longest row's length."""
    cu_seqlens = prepare_cu_seqlens_from_mask(attention_mask)
    return attention_mask.flatten().nonzero().flatten(), cu_seqlens, int(cu_seqlens.diff().max())


def index_first_axis(x: Tensor, indices: Tensor) -> Tensor:
    """`x[indices]`."""
    return x[indices]


def pad_input(hidden_states: Tensor, indices: Tensor, batch_size: int, seq_len: int) -> Tensor:
    """Put packed tokens back at their flat `indices` in `[B, T, ...]`, with zeros elsewhere."""
    padded = hidden_states.new_zeros(batch_size * seq_len, *hidden_states.shape[1:])
    padded[indices] = hidden_states
    return padded.unflatten(0, (batch_size, seq_len))


def packed_offsets(kwargs: dict[str, Any], hidden_states: Tensor) -> Tensor | None:
    """The offsets of packed documents, under either of their names."""
    offsets = kwargs.get("cu_seqlens")
    if offsets is None:
        offsets = kwargs.get("cu_seq_lens_q")
    if offsets is None:
        return None
    if len(hidden_states) != 1:
        raise ValueError(f"cu_seqlens needs a batch of 1, got {len(hidden_states)}")
    if offsets.ndim != 1 or offsets.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"cu_seqlens must be int32 or int64 [N + 1], got {offsets.dtype} {tuple(offsets.shape)}")
    return offsets.to(hidden_states.device)


def pack_rows(real: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Offsets that pack the real tokens of `[B, T]`, each token's place there, and the token at each place.

    The padding goes past the last offset. No shape depends on the mask's values, so nothing waits for the device.
    """
    cu_seqlens, flat = prepare_cu_seqlens_from_mask(real), real.flatten()
    places = torch.where(flat, flat.cumsum(0), cu_seqlens[-1] + (~flat).cumsum(0)) - 1
    return cu_seqlens, places, torch.empty_like(places).scatter_(0, places, torch.arange(len(flat), device=flat.device))


def allowed(mask: Tensor) -> Tensor:
    """A 4-D attention mask as booleans. A floating one is additive: zero allows."""
    return mask == 0 if mask.is_floating_point() else mask.bool()


def real_tokens(mask: Tensor, hidden_states: Tensor, seen: int | Tensor, capacity: int | None) -> Tensor:
    """Which of this call's tokens are not padding, as booleans `[B, T]`.

    `seen` tokens came before them. `capacity` is a static cache's length: a mask that wide has a column for each slot.
    """
    batch, length = hidden_states.shape[:2]
    fits = mask.ndim in (2, 4) and len(mask) in (1, batch) and mask.shape[-1] >= length
    if not fits or (mask.ndim == 4 and mask.shape[2] not in (1, length)):
        raise ValueError(
            f"attention_mask must be [B, L] or [B, 1, T, L] with B = {batch}, T = {length} and L >= T, "
            f"got shape {tuple(mask.shape)}"
        )
    mask = mask.to(hidden_states.device)
    last_start = mask.shape[-1] - length
    if mask.ndim == 2:
        if mask.shape[1] != capacity:
            return mask[:, last_start:].bool().expand(batch, -1)
        mask = mask.bool()[:, None, None]
    # Each token's own entry. A static cache has columns to spare, and a sliding one has dropped the first.
    row = torch.arange(length, device=mask.device)
    column = row + (seen.to(mask.device).clamp(max=last_start) if isinstance(seen, Tensor) else min(seen, last_start))
    return allowed(mask[:, 0].expand(batch, length, -1)[:, row, column])
