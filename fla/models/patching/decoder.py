"""The forward of a patched decoder: it finds the documents, and hands them to the mixers and the softmax layers."""

from typing import Any

import torch
import torch.nn.functional as F
import transformers
from packaging.version import Version
from torch import Tensor
from transformers import DynamicCache

from fla.layers import softmax
from fla.layers.boundaries import OFFSETS, find_documents
from fla.layers.cache import is_empty
from fla.layers.documents import Documents
from fla.models.patching.classes import call_unpatched, named_arguments
from fla.models.patching.short_steps import graphed_forward
from fla.runtime.tracing import can_wait, require
from fla.utils import MARKS, check_keywords

MASKED = {"linear_attention", "full_attention", "sliding_attention"}
NO_MASKS = dict.fromkeys(MASKED)  # Given these, transformers builds none.
SPARSE = {"indexed_attention"} if Version(transformers.__version__).release >= (5, 27) else set()
NO_CACHE = "transformers' cache has one state for each row, so packed documents need use_cache=False"
STEPS = (
    "position_ids must rise by 1 within a document, since transformers' masks take any other step for a new one: "
    "start each document at 0 or, if none is packed, give an attention_mask"
)


class AttentionConfig:
    """The model's config as a softmax layer sees it: "sdpa" means ours. The config itself stays as it is."""

    def __init__(self, config: Any) -> None:
        self.config = config

    def __getattr__(self, name: str) -> Any:
        if name == "config" or name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self.config, name)
        return softmax.NAME if name == "_attn_implementation" and value == "sdpa" else value


def softmax_layers(decoder: Any) -> list[Any]:
    blocks = zip(decoder.layers, decoder.config.layer_types, strict=False)
    return [getattr(block, "self_attn", None) for block, kind in blocks if kind != "linear_attention"]


def cache_of(call: dict[str, Any]) -> Any:
    return call.get("past_key_values") if call.get("cache") is None else call["cache"]


find_outside_graph = torch.compiler.disable(find_documents)  # Traced, it would refuse documents beside a mask.


def inputs_of(call: dict[str, Any]) -> Any:
    return call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]


def documents_of(call: dict[str, Any]) -> Documents:
    inputs, mask, cache = inputs_of(call), call.get("attention_mask"), cache_of(call)
    if inputs is None:
        raise ValueError("give exactly one of input_ids and inputs_embeds")
    if inputs.shape[1] == 1 and call.get("cp_context") is None and "documents" not in call:  # A step of decoding
        return Documents(inputs)
    is_square = cache is not None and mask is not None and getattr(mask, "ndim", 4) == 4
    find, is_marked = find_documents, any(call.get(name) is not None for name in ("position_ids", "seq_idx"))
    if torch.compiler.is_compiling() and mask is not None and is_marked and all(call.get(x) is None for x in OFFSETS):
        find = find_outside_graph
    return find(inputs, mask, dict(call), cache.get_seq_length() if is_square else 0)


def multimodal_forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Its vision tower gets the keywords too, and would take `cu_seqlens` for the images' offsets."""
    call = named_arguments(model, args, kwargs)
    if call.get("cu_seqlens") is not None:
        call["documents"] = documents_of(call)
        del call["cu_seqlens"]
    return call_unpatched(model, call)


def decoder_forward(decoder: Any, *args: Any, **kwargs: Any) -> Any:
    call = named_arguments(decoder, args, kwargs)
    documents = documents_of(call)
    call = {name: x for name, x in call.items() if name == "position_ids" or name not in MARKS}
    # Other keywords may be for an attention function. These could only be for the mixers.
    check_keywords({name: x for name, x in call.items() if name.startswith(("cu_seq", "initial_state"))})
    if decoder.gradient_checkpointing and decoder.training and torch.is_grad_enabled() and cache_of(call) is not None:
        raise ValueError(
            "under gradient checkpointing, transformers' layers drop the cache: turn that off, or give none"
        )
    call |= for_layers(decoder, documents, call)
    is_ours = call.get("attention_mask") is NO_MASKS and not torch.compiler.is_compiling()
    return (is_ours and graphed_forward(decoder, call, documents)) or call_unpatched(decoder, call)


def for_layers(decoder: Any, documents: Documents, call: dict[str, Any]) -> dict[str, Any]:
    """The arguments to replace."""
    config, mask, cache = decoder.config, call.get("attention_mask"), cache_of(call)
    kinds, name, positions = set(config.layer_types), config._attn_implementation, call.get("position_ids")
    wants_cache = cache is not None or call.get("use_cache")
    changes: dict[str, Any] = {"documents": documents}
    if documents.tree is not None:
        if wants_cache or name in ("sdpa", "eager", "flex_attention") or name.startswith("flash"):
            raise ValueError("tree_segment_parents needs use_cache=False, and an attention that follows it, as TRL's")
        return changes | {"use_cache": False}
    if documents.offsets is not None and cache is None:
        changes["position_ids"] = positions = with_text(positions, in_documents(text_of(positions), documents))
    if documents.context is None and documents.offsets is not None and len(documents.offsets) == documents.shape[0] + 1:
        changes["documents"] = documents = Documents(inputs_of(call), documents.real)  # Each row is one document.

    is_fresh = isinstance(cache, DynamicCache) and documents.shape[1] > 1 and all(map(is_empty, cache.layers))
    attends = name == "sdpa" and (cache is None or is_fresh) and kinds <= MASKED
    attends = attends and all(type(getattr(x, "config", None)) is AttentionConfig for x in softmax_layers(decoder))
    if documents.offsets is None:
        if attends and "sliding_attention" not in kinds and (mask is None or getattr(mask, "ndim", None) == 2):
            return changes | {"attention_mask": NO_MASKS}
        if mask is None and not wants_cache and (text := text_of(positions)) is not None:
            require((text.diff() == 1).all(), STEPS, wait=True)
        return changes
    if wants_cache:
        raise ValueError(NO_CACHE)
    check_packing(config, documents.shape[0])
    if attends:
        return changes | {"attention_mask": NO_MASKS, "use_cache": False}
    if documents.context is not None:
        raise ValueError("cp_context needs attn_implementation='sdpa', and softmax layers that are not sparse")
    return changes | for_other_attention(documents, positions) | {"attention_mask": None, "use_cache": False}


def for_other_attention(documents: Documents, positions: Any) -> dict[str, Any]:
    """Flash and sparse attention read offsets, and the others' masks are made from the positions.

    Each run of padding becomes a document, so that none needs the padding's mask.
    """
    numbers, longest = documents.numbers, documents.shape[1]
    is_real = numbers < len(documents.bounds) - 1
    starts = F.pad(numbers.diff() != 0, (1, 0), value=True)
    message = "attention_mask has padding inside a packed document, which only attn_implementation='sdpa' takes"
    require(~(starts & is_real & (documents.positions > 0)).any(), message, wait=True)
    require(~(is_real & (text_of(positions) != documents.positions)).any(), STEPS, wait=True)
    places = torch.arange(longest, device=starts.device).expand_as(starts)
    if documents.real is None and not can_wait(starts):
        offsets = documents.spans
    else:
        offsets = F.pad(starts.flatten(), (0, 1), value=True).nonzero().flatten().int()
        longest = int(offsets.diff().max())
    return {
        "position_ids": with_text(positions, places - places.where(starts, 0).cummax(1).values),
        **dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], offsets),
        **dict.fromkeys(["max_length_q", "max_length_k"], longest),
    }


def check_packing(config: Any, batch: int) -> None:
    kinds, refusal = set(config.layer_types), f"packed documents would not stay apart in {config.model_type}"
    if unknown := sorted(kinds - MASKED - SPARSE):
        raise ValueError(f"{refusal}'s layers {unknown} on transformers {transformers.__version__}: pad them instead")
    if batch > 1 and kinds - MASKED:
        raise ValueError(f"{refusal}'s sparse attention in a batch of {batch}: pack them into one row")
    if getattr(config, "ple_layer_ids", None):
        raise ValueError(f"{refusal}'s per-layer embeddings (ple_layer_ids): pad them instead")


def in_documents(text: Tensor | None, documents: Documents) -> Tensor:
    """Positions that start at 0 in each document, and then rise by the given ones' steps, or at least by 1."""
    if text is None or documents.context is not None:
        return documents.positions
    line = documents.line.pack(text[..., -documents.shape[1] :].to(documents.device).expand(documents.shape))
    total = line.diff(prepend=line[:, :1]).clamp(min=1).cumsum(1)
    firsts = documents.bounds[documents.numbers].clamp(max=total.numel() - 1)
    return documents.line.unpack(total, documents.shape) - total[0, firsts]


def text_of(positions: Tensor | None) -> Any:
    """Models that see images take three rows of places in them, with or without a row for the text before those."""
    if positions is None or positions.ndim < 3:
        return positions
    return None if len(positions) == 3 else positions[0]


def with_text(positions: Tensor | None, text: Tensor) -> Tensor:
    if positions is None or positions.ndim < 3 or len(positions) == 1:
        return text
    return torch.cat([text[None], positions[-3:].to(text.device).expand(-1, len(text), -1)])
