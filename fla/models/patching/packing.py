"""The forward of a patched decoder: whatever marks packed documents, each kind of layer gets the mark that it reads.

Mixers, flash attention and sparse attention read `cu_seq_lens_q`. The masks of other softmax layers are made from
`position_ids`, and only in a call without an `attention_mask` and without a cache.
"""

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from packaging.version import Version
from torch import Tensor

from fla.layers.utils import can_wait, packed_offsets, previous_tokens, real_tokens, require
from fla.models.documents import add_blocks, restarts

MASKED = ("linear_attention", "full_attention", "sliding_attention")
SPARSE = ("indexed_attention",) if Version(transformers.__version__).release >= (5, 27) else ()
OFFSETS = "cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"
NO_CACHE = "transformers' cache has one state for each row, so packed documents need use_cache=False"


def decoder_forward(decoder: Any, *args: Any, **kwargs: Any) -> Any:
    call = kwargs
    if args:
        call = dict(zip(list(inspect.signature(decoder.unpatched.forward).parameters)[1:], args, strict=False)) | kwargs
    inputs = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
    if inputs is not None and inputs.shape[1] > 1:
        call |= marks_for_layers(decoder.config, inputs, call)
    call.pop("seq_idx", None)
    return decoder.unpatched.forward(decoder, **call)


def given_offsets(call: dict[str, Any], inputs: Tensor) -> Tensor | None:
    """They count the tokens of all rows, padding included."""
    if call.get("cp_context") is not None:
        raise ValueError("a patched model takes no cp_context: context parallelism is for fla's own models")
    return packed_offsets(call | {"packed_rows": True}, inputs)


def cache_of(call: dict[str, Any]) -> Any:
    return call.get("past_key_values") if call.get("cache") is None else call["cache"]


def text_positions(positions: Tensor | None) -> Tensor | None:
    """Models that see images take three rows of places in them, with or without a row for the text before those."""
    if positions is None or positions.ndim < 3:
        return positions
    return None if len(positions) == 3 else positions[0]


def with_text_positions(positions: Tensor | None, text: Tensor) -> Tensor:
    if positions is None or positions.ndim < 3 or len(positions) == 1:
        return text
    return torch.cat([text[None], positions[-3:].to(text.device).expand(-1, len(text), -1)])


def check_offsets(offsets: Tensor, real: Tensor) -> None:
    places = torch.arange(real.numel(), device=real.device)
    ordered = (offsets[:1] == 0).any() & (offsets.diff() >= 0).all() & (offsets <= real.numel()).all()
    covers = ~(real.flatten() & (torch.bucketize(places, offsets, right=True) == len(offsets))).any()
    message = "cu_seq_lens_q must rise from 0 to the end of the last document, and count the padding of all rows too"
    require(ordered & covers, message, can_wait(real))


def check_steps(positions: Tensor | None, inside: Tensor, may_fall: bool) -> None:
    """transformers' masks start a document at any step but 1, where the mixers would go on."""
    if (text := text_positions(positions)) is not None:
        steps = text[..., -inside.shape[1] :].to(inside.device).diff()
        message = (
            "position_ids must rise by 1 within a document, since transformers' softmax layers take any other step "
            "for a new one: start each document at 0 or, if none is packed, give an attention_mask"
        )
        require(~(inside[:, 1:] & (steps > 1 if may_fall else steps != 1)).any(), message, can_wait(inside))


def find_documents(inputs: Tensor, offsets: Tensor | None, call: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Which tokens `[B, T]` are not padding, and which of those start a document other than their row's first."""
    mask, cache, (batch, length) = call.get("attention_mask"), cache_of(call), inputs.shape[:2]
    mask = mask.get("linear_attention") if isinstance(mask, dict) else mask
    mask, seen = mask if isinstance(mask, Tensor) else None, 0 if cache is None else cache.get_seq_length()
    real = inputs.new_ones(batch, length, dtype=torch.bool) if mask is None else real_tokens(mask, inputs, seen, None)
    if offsets is not None:
        check_offsets(offsets, real)
        places = torch.arange(batch * length, device=inputs.device).view(batch, length)
        starts = restarts(real, mask, {"seq_idx": torch.bucketize(places, offsets, right=True)})
    else:
        positions, seq_idx = call.get("position_ids"), call.get("seq_idx")
        # Within an image, one of the three rows rises at each token.
        rows = [text] if (text := text_positions(positions)) is not None or positions is None else positions
        each = (restarts(real, mask, {"position_ids": row, "seq_idx": seq_idx}) for row in rows)
        starts = functools.reduce(torch.logical_and, each)
    if mask is not None and mask.ndim == 4:
        blocks = add_blocks(torch.zeros_like(starts), mask, real, seen, has_softmax=True)
        message = "the 4-D attention_mask lets a packed document see the one before it: mend it, or pass none"
        require(~(starts & ~blocks).any(), message, can_wait(inputs))
        return real, blocks
    return real, starts


def check_packing(config: Any, batch: int, call: dict[str, Any]) -> None:
    kinds, refusal = set(config.layer_types), f"packed documents would not stay apart in {config.model_type}"
    if unknown := sorted(kinds - {*MASKED, *SPARSE}):
        raise ValueError(f"{refusal}'s layers {unknown} on transformers {transformers.__version__}: pad them instead")
    if batch > 1 and kinds - set(MASKED):
        raise ValueError(f"{refusal}'s sparse attention in a batch of {batch}: pack them into one row")
    if getattr(config, "ple_layer_ids", None):
        raise ValueError(f"{refusal}'s per-layer embeddings (ple_layer_ids): pad them instead")
    if call.get("use_cache") or cache_of(call) is not None:
        raise ValueError(NO_CACHE)


def marks_for_layers(config: Any, inputs: Tensor, call: dict[str, Any]) -> dict[str, Any]:
    """The arguments to replace. It can be traced whole only if one row has offsets and no mask."""
    offsets, mask, positions = given_offsets(call, inputs), call.get("attention_mask"), call.get("position_ids")
    is_square = isinstance(mask, Tensor) and mask.ndim == 4
    if offsets is None and positions is None and call.get("seq_idx") is None and not is_square:
        return {}
    (real, starts), (batch, length) = find_documents(inputs, offsets, call), inputs.shape[:2]
    trusts_offsets = offsets is not None and mask is None and batch == 1
    if not (len(offsets) > 2 if trusts_offsets else starts.any()):  # type: ignore[arg-type]
        if mask is None and cache_of(call) is None and not call.get("use_cache"):
            check_steps(positions, real, may_fall=False)
        return {} if offsets is None else dict.fromkeys(OFFSETS)
    check_packing(config, batch, call)

    # Each run of padding becomes a document, so that no layer needs the padding's mask.
    edges = F.pad(real[:, 1:] != real[:, :-1], (1, 0), value=True)
    if mask is not None and (edges & (previous_tokens(real) >= 0) & ~starts).any():
        raise ValueError("attention_mask has padding inside a packed document: it may lie only between documents")
    starts, places = starts | edges, torch.arange(length, device=inputs.device).expand(batch, -1)
    if not trusts_offsets:
        offsets = F.pad(starts.flatten(), (0, 1), value=True).nonzero().flatten()
    check_steps(positions, real & ~starts, may_fall=True)
    text = places - places.where(starts, 0).cummax(1).values
    offsets, longest = offsets.int(), call.get("max_length_q") or length  # type: ignore[union-attr]
    return {
        "attention_mask": None if isinstance(mask, Tensor) and mask.ndim == 2 else mask,
        "position_ids": with_text_positions(positions, text),
        "use_cache": False,
        "cu_seqlens": None,
        **dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], offsets),
        **dict.fromkeys(["max_length_q", "max_length_k"], longest if trusts_offsets else length),
    }
