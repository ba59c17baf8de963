"""flash-linear-attention's helpers for padding and for a layer's cache."""

from typing import Any

from torch import Tensor

from fla.ops.utils.index import prepare_cu_seqlens_from_mask

__all__ = ["get_layer_cache", "get_unpad_data", "index_first_axis", "pad_input", "update_layer_cache"]


def get_layer_cache(module: Any, cache: Any) -> dict[str, Any] | None:
    """`cache[module.layer_idx]`, or None if there is no cache or the layer has stored nothing in it."""
    if cache is None or layer_index(module, cache) >= len(cache):
        return None
    entry = cache[module.layer_idx]
    return entry if any(x is not None for x in entry.values()) else None


def update_layer_cache(module: Any, cache: Any, **states: Any) -> dict[str, Any] | None:
    """`cache.update` for the module's layer, if there is a cache."""
    return None if cache is None else cache.update(layer_idx=layer_index(module, cache), **states)


def layer_index(module: Any, cache: Any) -> int:
    if not hasattr(cache, "__setitem__"):
        raise TypeError(f"{type(module).__name__} needs a fla.models.utils.Cache, got a {type(cache).__name__}")
    if getattr(module, "layer_idx", None) is None:
        raise ValueError(f"{type(module).__name__} needs layer_idx to use a cache")
    return module.layer_idx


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
