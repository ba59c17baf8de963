"""Find the packed documents that a call marks in some other way than by offsets."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from fla.layers.cache import position_of, recurrent_cache_layer
from fla.layers.utils import (
    allowed,
    can_wait,
    hides_previous,
    own_columns,
    packed_offsets,
    previous_tokens,
    real_tokens,
    require,
)

# Between a token's mark and the previous token's, these start a document.
MARKS = {"position_ids": torch.le, "seq_idx": torch.ne}
HIDDEN = -1000  # Additive masks hide with anything from -10,000, rounded to bfloat16, to -inf.


def cache_position(cache: Cache | None, layer_types: list[str]) -> tuple[int | Tensor, int | None]:
    """The tokens so far, and a static cache's length. A cache that the recurrent layers cannot use is refused."""
    if cache is None or "hybrid" in layer_types:
        return position_of(None if cache is None else recurrent_cache_layer(cache, layer_types.index("hybrid")))
    return cache.get_seq_length(), cache.get_max_length(0)  # Without an index, an empty cache raises.


def restarts(real: Tensor, mask: Tensor | None, kwargs: dict[str, Any]) -> Tensor:
    """Which of the real tokens `[B, T]` start a document other than their row's first, by `MARKS`."""
    (batch, length), previous, starts = real.shape, previous_tokens(real), torch.zeros_like(real)
    widths = [length] if mask is None else [length, mask.shape[-1]]  # Like the mask, they may cover the cache.
    for name, parts in MARKS.items():
        if (marks := kwargs.get(name)) is None:
            continue
        if marks.shape[:-1] not in ((), (1,), (batch,)) or marks.shape[-1] not in widths:
            raise ValueError(f"{name} must be [{batch}, {length}], got {tuple(marks.shape)}")
        marks = marks[..., -length:].to(real.device).expand(batch, -1)
        starts = starts | parts(marks, marks.gather(1, previous.clamp(min=0)))
    return starts & (previous >= 0)


def add_blocks(starts: Tensor, mask: Tensor, real: Tensor, seen: int | Tensor, has_softmax: bool) -> Tensor:
    """Add the starts of the diagonal blocks of a mask `[B, H, T, L]`, and refuse what no layer would heed."""
    wait, square = can_wait(real), mask[..., own_columns(mask, real.shape[1], seen)].to(real.device)
    if square.is_floating_point():
        message = "a floating 4-D attention_mask must be 0 where it allows and -inf where it hides: it adds no bias"
        require(((square == 0) | (square < HIDDEN)).all(), message, wait)
    blocks = hides_previous(mask, real, seen)
    starts, block = starts | blocks, blocks.cumsum(1)[:, None]
    differs = allowed(square) != (block[..., None] == block[:, :, None])
    heeded = ~(differs & real[:, None, :, None] & real[:, None, None]).tril().any()
    message = (
        "a recurrent state holds all of its document, so a 4-D attention_mask may hide only later tokens, other "
        "documents, and padding, which must be hidden from itself too"
    )
    # Softmax layers take the mask as it is, a window included, unless they run each document alone.
    require(heeded | ~starts.any() if has_softmax else heeded, message, wait)
    return starts


def mark_documents(
    inputs: Tensor, mask: Tensor | None, cache: Cache | None, layer_types: list[str], kwargs: dict[str, Any]
) -> tuple[Tensor | None, dict[str, Any]]:
    """The mask and keywords for the layers, with any documents as `cu_seqlens`. A second call changes nothing.

    With `packed_rows`, the offsets count the real tokens of all rows, and the mask is `[B, T]` or None.
    """
    if "packed_rows" in kwargs:
        return mask, kwargs
    offsets, (batch, length) = packed_offsets(kwargs, inputs), inputs.shape[:2]
    kwargs = kwargs | {"cu_seqlens": offsets, "packed_rows": False}
    if offsets is not None:
        return None, kwargs
    is_square = mask is not None and mask.ndim == 4 and mask.shape[2] > 1
    if length < 2 or not (is_square or any(kwargs.get(name) is not None for name in MARKS)):
        return mask, kwargs

    if mask is None:
        real = inputs.new_ones(batch, length, dtype=torch.bool)
        starts = restarts(real, mask, kwargs)
    else:
        seen, capacity = cache_position(cache, layer_types)
        real = real_tokens(mask, inputs, seen, capacity)
        starts = restarts(real, mask, kwargs)
        if is_square:
            starts = add_blocks(starts, mask, real, seen, "full_attention" in layer_types)
        if not can_wait(inputs):
            message = "in a compiled or captured call with an attention_mask, only cu_seqlens can mark documents"
            require(~starts.any(), message, wait=False)
            return mask, kwargs
    # Each row starts a document too, and the last offset follows all of them.
    bounds = F.pad(F.pad(starts[:, 1:], (1, 0), value=True).flatten(), (0, 1), value=True).nonzero().flatten()
    if len(bounds) <= batch + 1:
        return mask, kwargs
    padded = mask is not None and not real.all()
    offsets = F.pad(real.flatten().cumsum(0), (1, 0))[bounds] if padded else bounds
    return real if padded else None, kwargs | {"cu_seqlens": offsets.int(), "packed_rows": True}
