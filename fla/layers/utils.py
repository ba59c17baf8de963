"""Masks and padding."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.cp.context import check_share
from fla.ops.utils.index import prepare_cu_seqlens_from_mask
from fla.runtime.tracing import assert_on_device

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
    """The offsets of packed documents: a `cp_context`'s, or else those under either of their names.

    A model's `packed_rows` lets them span rows.
    """
    if (context := kwargs.get("cp_context")) is not None:
        return check_share(context, hidden_states).cu_seqlens
    offsets = kwargs.get("cu_seqlens")
    if offsets is None:
        offsets = kwargs.get("cu_seq_lens_q")
    if offsets is None:
        return None
    if len(hidden_states) != 1 and not kwargs.get("packed_rows"):
        raise ValueError(f"cu_seqlens needs a batch of 1, got {len(hidden_states)}")
    if offsets.ndim != 1 or offsets.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"cu_seqlens must be int32 or int64 [N + 1], got {offsets.dtype} {tuple(offsets.shape)}")
    return offsets.to(hidden_states.device)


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


def can_wait(x: Tensor) -> bool:
    """Whether the host may read values from x's device now."""
    return not (torch.compiler.is_compiling() or x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing()))


def require(holds: Tensor, message: str, wait: bool) -> None:
    """Raise a ValueError or, without waiting, assert on the device."""
    if not wait:
        assert_on_device(holds, message)
    elif not holds:
        raise ValueError(message)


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
    if mask.ndim == 2:
        if mask.shape[1] != capacity:
            return mask[:, mask.shape[1] - length :].bool().expand(batch, -1)
        mask = mask.bool()[:, None, None]
    row = torch.arange(length, device=mask.device)
    return allowed(mask[:, 0].expand(batch, length, -1)[:, row, own_columns(mask, length, seen)])


def own_columns(mask: Tensor, length: int, seen: int | Tensor) -> Tensor:
    """Each token's column. A static cache has columns to spare, and a sliding one has dropped the first."""
    last_start = mask.shape[-1] - length
    start = seen.to(mask.device).clamp(max=last_start) if isinstance(seen, Tensor) else min(seen, last_start)
    return torch.arange(length, device=mask.device) + start


def previous_tokens(real: Tensor) -> Tensor:
    """The index of the real token before each real token of `[B, T]`, and -1 for all others."""
    latest = torch.arange(real.shape[1], device=real.device).where(real, -1).cummax(1).values
    return F.pad(latest[:, :-1], (1, 0), value=-1).where(real, -1)


def hides_previous(mask: Tensor, real: Tensor, seen: int | Tensor) -> Tensor:
    """Which tokens `[B, T]` a mask `[B, 1, T, L]` keeps from the real token before them."""
    mask, previous = mask[:, 0].to(real.device).expand(*real.shape, -1), previous_tokens(real)
    columns = own_columns(mask, real.shape[1], seen)[previous.clamp(min=0)]
    return ~allowed(mask.gather(2, columns[..., None])[..., 0]) & (previous >= 0)
