"""The cache that the models return."""

from collections.abc import Mapping, MutableMapping
from typing import Any, Self

import torch
from transformers import DynamicCache

from fla.layers.cache import State, recurrent_cache_layer
from fla.utils import check_choice, check_keywords, widened

__all__ = ["Cache"]


class Entry(dict):
    """One layer's states. What is assigned to it goes into the cache."""

    def __init__(self, cache: "Cache", layer_idx: int) -> None:
        self.cache, self.layer_idx, layer = cache, layer_idx, cache.layers[layer_idx]
        recurrent, convolutions = getattr(layer, "state", None) or (None, None)
        attn_state = None if getattr(layer, "keys", None) is None else (layer.keys, layer.values)  # type: ignore[union-attr]
        super().__init__(recurrent_state=recurrent, conv_state=convolutions or None, attn_state=attn_state)

    def __setitem__(self, name: str, value: Any) -> None:
        check_choice("a cache's key", name, self)
        now, layer = Entry(self.cache, self.layer_idx), self.cache.layers[self.layer_idx]
        if name == "conv_state" and isinstance(value, tuple | list) and all(x is None for x in value):
            value = None  # As a layer without convolutions gives it
        if value is None and now[name] is None:
            return
        if name == "attn_state":
            if now[name] is None or value is None:
                raise ValueError("attn_state can only replace the keys and values that a softmax layer has cached")
            layer.keys, layer.values = value  # type: ignore[union-attr]
        else:
            recurrent, convolutions = (({**now} | {name: value})[key] for key in ("recurrent_state", "conv_state"))
            if isinstance(convolutions, torch.Tensor) or not all(map(torch.is_tensor, convolutions or ())):
                raise ValueError("conv_state must be a tuple, with a tensor for each convolution")
            if not (recurrent is None or torch.is_tensor(recurrent)):
                raise ValueError(f"recurrent_state must be one tensor, got a {type(recurrent).__name__}")
            if recurrent is None and now["recurrent_state"] is None:
                raise ValueError("set a layer's recurrent_state before its conv_state")
            recurrent = torch.zeros_like(now["recurrent_state"]) if recurrent is None else widened(recurrent)
            recurrent_cache_layer(self.cache, self.layer_idx).replace(State(recurrent, tuple(convolutions or ())))
        super().__setitem__(name, Entry(self.cache, self.layer_idx)[name])

    def __delitem__(self, name: str) -> None:
        self[name] = None

    def __ior__(self, states: Any) -> Self:  # type: ignore[override,misc]
        self.update(states)
        return self

    def __reduce__(self) -> tuple:
        return dict, ({**self},)  # A copy belongs to no cache.

    def pop(self, name: str, *default: Any) -> Any:  # type: ignore[override]
        value = self[name]
        del self[name]
        return value

    update = MutableMapping.update  # type: ignore[assignment]


class Cache(DynamicCache):
    """An empty cache, for any mix of recurrent and softmax layers.

    `cache[i]` is a dict of layer i's `recurrent_state` `[N, HV, V, K]`, `conv_state` (three of `[N, channels, W]`)
    and `attn_state` (keys and values), each None where the layer has none. Assigning to it changes the cache.
    """

    record_past = False

    def activate_past_recording(self, **kwargs: Any) -> None:
        """From now on `crop` can take tokens back, also in layers that have not run yet."""
        self.record_past = True
        super().activate_past_recording(**kwargs)

    def update(self, *args: Any, **kwargs: Any) -> Any:
        """transformers' `update(key_states, value_states, layer_idx)`, or with keywords, that of a recurrent layer:

        `update(recurrent_state=, conv_state=, layer_idx=0, offset=1)` stores the states that are given, counts `offset`
        more tokens, and returns the layer's dict. An initial state takes `offset=0`.
        """
        if args or "key_states" in kwargs:
            return super().update(*args, **kwargs)
        layer_idx, offset = kwargs.pop("layer_idx", 0), kwargs.pop("offset", None)
        check_keywords(kwargs, ("recurrent_state", "conv_state"))
        layer = recurrent_cache_layer(self, layer_idx)
        self[layer_idx] = {
            name: kwargs[name] for name in ("recurrent_state", "conv_state") if kwargs.get(name) is not None
        }
        layer.is_count_assumed |= offset is None and bool(layer.seen == 0)
        layer.seen += 1 if offset is None else offset
        return self[layer_idx]

    def detach(self) -> Self:
        """Cut every state, key and value from the graph that made it, as truncated backpropagation needs."""
        layer: Any
        for layer in self.layers:
            if getattr(layer, "state", None) is not None:
                layer.state, layer.history = layer.state.map(torch.Tensor.detach), []
            elif getattr(layer, "keys", None) is not None:
                layer.keys, layer.values = layer.keys.detach(), layer.values.detach()
        return self

    def __getitem__(self, layer_idx: int) -> dict[str, Any]:
        return Entry(self, range(len(self.layers))[layer_idx])

    def __setitem__(self, layer_idx: int, states: Mapping[str, Any]) -> None:
        if layer_idx >= len(self.layers):
            recurrent_cache_layer(self, layer_idx)
        self[layer_idx].update(states)
