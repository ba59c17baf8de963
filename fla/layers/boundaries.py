"""Decide where documents begin, from whatever the caller gave. Nothing else reads these arguments."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask

from fla.layers.documents import Documents
from fla.layers.tree import read_tree
from fla.ops.cp.context import check_share
from fla.runtime.tracing import can_wait, require
from fla.utils import MARKS

OFFSETS = "cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k"
HIDDEN = -1000  # Additive masks hide with anything from -10,000, rounded to bfloat16, to -inf.


def find_documents(
    tokens: Tensor,
    mask: Any,
    keywords: dict[str, Any],
    seen: int | Tensor = 0,
    static: bool = False,
    softmax: bool = True,
) -> Documents:
    """The documents among `tokens` `[B, T, ...]`. It takes the `MARKS` out of `keywords`.

    `seen` tokens are in the cache, and the mask of a `static` one may have a column for each slot. If no `softmax`
    layer can heed the rest of a 4-D mask, such as a window, that is refused. One row's offsets and a boolean 2-D mask
    never wait for the device.
    """
    marks = {name: keywords.pop(name) for name in MARKS if name in keywords}
    marks = {name: x for name, x in marks.items() if x is not None}
    if "documents" in marks:
        return marks["documents"].to(tokens.device)
    if "cp_context" in marks:
        documents = Documents(tokens, offsets=check_share(marks["cp_context"], tokens).cu_seqlens)
        documents.context = marks["cp_context"]
        return documents
    if keywords.get("tree_segment_parents") is not None:
        documents = Documents(tokens)
        documents.tree = read_tree(tokens, mask, {x: keywords.pop(x) for x in list(keywords) if x.startswith("tree_")})
        return documents

    offsets = next((marks[name] for name in OFFSETS if name in marks), None)
    mask, padding, has_window = unwrap(mask, tokens.device)
    if offsets is not None and padding is not None and len(tokens) == 1 < len(padding):
        mask = padding = None  # That of the batch that this row was flattened from
    real = None if padding is None else real_tokens(padding, tokens, seen, static)
    is_square = mask is not None and mask.ndim == 4 and mask.shape[2] > 1
    may_number = (
        padding is not None and padding.ndim == 2 and padding.dtype != torch.bool and padding.numel() > len(padding)
    )
    if offsets is not None:
        documents = from_offsets(tokens, real, offsets)
        documents.longest = min(documents.longest, int(marks.get("max_length_q") or documents.longest))
        if real is not None and (is_square or may_number):
            if is_square:
                starts = blocks_of(mask, real, documents.positions == 0, seen, False, has_window)
            else:
                starts = restarts(real, [("attention_mask", own_part(padding, tokens, seen, static))], None)
            inside = (documents.positions > 0) & (documents.numbers < len(documents.bounds) - 1)
            require(~(starts & inside).any(), "attention_mask has a document boundary that cu_seqlens lacks", wait=True)
        return documents

    tests: list = [(name, marks[name]) for name in ("position_ids", "seq_idx") if name in marks]
    if may_number and tokens.shape[1] > 1:
        low, high = torch.stack(padding.aminmax()).tolist() if can_wait(tokens) else (0, 2)
        real = None if low > 0 else real
        tests += [("attention_mask", own_part(padding, tokens, seen, static))] * (high > 1)
    offsets = None
    if tokens.shape[1] > 1 and (tests or is_square):
        everyone = tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if real is None else real
        starts = restarts(everyone, tests, None if mask is None else mask.shape[-1])
        if is_square:
            starts = starts | blocks_of(mask, everyone, starts, seen, softmax, has_window)
        if mask is None or can_wait(tokens):
            offsets = offsets_of(starts, everyone)
        else:
            message = "in a compiled or captured call with an attention_mask, only cu_seqlens can mark documents"
            require(~starts.any(), message)
    documents = Documents(tokens, real, offsets)
    documents.mask = mask if offsets is None else None
    return documents


def unwrap(mask: Any, device: torch.device) -> tuple[Any, Any, bool]:
    """The mask that can show blocks, the one that shows the padding, and whether the first is a sliding layer's."""
    if isinstance(mask, dict):  # transformers' models take one for each type of layer.
        padding, names = mask.get("linear_attention"), ("full_attention", "sliding_attention")
        name = next((name for name in names if mask.get(name) is not None), None)
        mask = padding if name is None else unwrap(mask[name], device)[0]
        return mask, mask if padding is None else padding, name == "sliding_attention"
    if isinstance(mask, BlockMask):
        mask = create_mask(mask.mask_mod, mask.shape[0], 1, mask.shape[2], mask.shape[3], device=device)
    return mask, mask, False


def from_offsets(tokens: Tensor, real: Tensor | None, offsets: Tensor) -> Documents:
    """These count all the tokens of all rows, padding included."""
    if offsets.ndim != 1 or offsets.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"cu_seqlens must be int32 or int64 [N + 1], got {offsets.dtype} {tuple(offsets.shape)}")
    (batch, length), offsets = tokens.shape[:2], offsets.to(tokens.device)
    if batch > 1 or real is not None or tokens.is_cpu:  # Else the kernels check them.
        holds = (offsets[:1] == 0).any() & (offsets.diff() >= 0).all() & (offsets <= batch * length).all()
        holds &= len(offsets) > 1 and (batch == 1 or offsets[-1] > (batch - 1) * length)
        require(holds, "cu_seqlens (cu_seq_lens_q) must rise from 0, and end within the last row", wait=batch > 1)
    if batch > 1:
        rows = torch.arange(1, batch, device=tokens.device, dtype=offsets.dtype) * length
        offsets = torch.cat([offsets, rows]).unique() if can_wait(tokens) else torch.cat([offsets, rows]).sort().values
    if real is not None:
        offsets = F.pad(real.flatten().cumsum(0, dtype=torch.int32), (1, 0))[offsets]
        message = "cu_seqlens (cu_seq_lens_q) must count the padding too, and leaves out tokens that are not padding"
        require(real.all() | (offsets[-1] == real.sum()), message, wait=batch > 1)
    return Documents(tokens, real, offsets)


def offsets_of(starts: Tensor, real: Tensor) -> Tensor | None:
    """None if each row is one document."""
    # Each row starts a document too, and the last offset follows all of them.
    bounds = F.pad(F.pad(starts[:, 1:], (1, 0), value=True).flatten(), (0, 1), value=True).nonzero().flatten()
    return F.pad(real.flatten().cumsum(0), (1, 0))[bounds].int() if len(bounds) > len(real) + 1 else None


def restarts(real: Tensor, tests: list[tuple[str, Tensor]], mask_width: int | None) -> Tensor:
    """Which real tokens `[B, T]` start a document other than their row's first.

    One starts where `position_ids` do not increase, or another mark changes. Qwen's position ids have three rows for
    the places in an image, with or without one for the text before them. Then none of the three may increase.
    """
    (batch, length), previous, starts = real.shape, previous_tokens(real), torch.zeros_like(real)
    for name, marks in tests:
        is_position = name == "position_ids"
        rows = (marks if len(marks) == 3 else marks[:1]) if is_position and marks.ndim == 3 else marks[None]
        if rows.shape[1:-1] not in ((), (1,), (batch,)) or rows.shape[-1] not in (length, mask_width):
            raise ValueError(f"{name} must be [{batch}, {length}], got {tuple(marks.shape)}")
        own = [row[..., -length:].to(real.device).expand(batch, -1) for row in rows]
        each = ((torch.le if is_position else torch.ne)(row, row.gather(1, previous.clamp(min=0))) for row in own)
        starts = starts | functools.reduce(torch.logical_and, each)
    return starts & (previous >= 0)


def blocks_of(mask: Tensor, real: Any, starts: Tensor, seen: int | Tensor, softmax: bool, has_window: bool) -> Tensor:
    """Where the blocks on the diagonal of a mask `[B, H, T, L]` start. What no layer would heed is refused."""
    square = mask[..., own_columns(mask, real.shape[1], seen)].to(real.device)
    if square.is_floating_point():
        message = "a floating 4-D attention_mask must be 0 where it allows and -inf where it hides: it adds no bias"
        require(((square == 0) | (square < HIDDEN)).all(), message, wait=True)
    square, previous = allowed(square).expand(len(real), -1, -1, -1), previous_tokens(real)
    blocks = ~square[:, 0].gather(2, previous.clamp(min=0)[..., None])[..., 0] & (previous >= 0)
    block = blocks.cumsum(1)[:, None]
    together = block[..., None] == block[:, :, None]
    differs = square & ~together if has_window else square != together
    heeded = ~(differs & real[:, None, :, None] & real[:, None, None]).tril().any()
    message = (
        "a recurrent state holds all of its document, so a 4-D attention_mask may hide only later tokens, other "
        "documents, and padding, which must be hidden from itself too"
    )
    # Softmax layers take the mask as it is, a window included, unless they run each document alone.
    require(heeded | ~(starts | blocks).any() if softmax else heeded, message, wait=True)
    return blocks


def real_tokens(mask: Tensor, tokens: Tensor, seen: int | Tensor, static: bool) -> Tensor:
    """Which of this call's tokens are not padding, as booleans `[B, T]`."""
    batch, length = tokens.shape[:2]
    fits = mask.ndim in (2, 4) and len(mask) in (1, batch) and mask.shape[-1] >= length
    if not fits or (mask.ndim == 4 and mask.shape[2] not in (1, length)):
        raise ValueError(
            f"attention_mask must be [B, L] or [B, 1, T, L] with B = {batch}, T = {length} and L >= T, "
            f"got shape {tuple(mask.shape)}"
        )
    if mask.ndim == 2:
        return own_part(mask, tokens, seen, static).bool()
    mask, row = mask.to(tokens.device), torch.arange(length, device=tokens.device)
    return allowed(mask[:, 0].expand(batch, length, -1)[:, row, own_columns(mask, length, seen)])


def own_part(mask: Tensor, tokens: Tensor, seen: int | Tensor, static: bool) -> Tensor:
    """The columns of a 2-D mask that stand for this call's tokens."""
    (batch, length), mask = tokens.shape[:2], mask.to(tokens.device)
    return mask[:, own_columns(mask, length, seen) if static else slice(mask.shape[1] - length, None)].expand(batch, -1)


def own_columns(mask: Tensor, length: int, seen: int | Tensor) -> Tensor:
    """Each token's column. A static cache has columns to spare, and a sliding one has dropped the first."""
    last_start = mask.shape[-1] - length
    start = seen.to(mask.device).clamp(max=last_start) if isinstance(seen, Tensor) else min(seen, last_start)
    return torch.arange(length, device=mask.device) + start


def allowed(mask: Tensor) -> Tensor:
    """A 4-D attention mask as booleans. A floating one is additive: zero allows."""
    return mask == 0 if mask.is_floating_point() else mask.bool()


def previous_tokens(real: Tensor) -> Tensor:
    """The index of the real token before each real token of `[B, T]`, and -1 for all others."""
    latest = torch.arange(real.shape[1], device=real.device).where(real, -1).cummax(1).values
    return F.pad(latest[:, :-1], (1, 0), value=-1).where(real, -1)
