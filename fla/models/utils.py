"""The cache that the models return."""

from typing import Any

from transformers import DynamicCache

from fla.layers.cache import RecurrentCacheLayer

__all__ = ["Cache"]


class Cache(DynamicCache):
    """An empty cache, for any mix of recurrent and softmax layers.

    `cache[i]` is a dict of layer i's `recurrent_state` `[N, HV, V, K]`, `conv_state` (three of `[N, channels, W]`)
    and `attn_state` (keys and values), each None where the layer has none.
    """

    record_past = False

    def activate_past_recording(self, **kwargs: Any) -> None:
        """From now on `crop` can take tokens back, also in layers that have not run yet."""
        self.record_past = True
        super().activate_past_recording(**kwargs)

    def __getitem__(self, layer_idx: int) -> dict[str, Any]:
        layer = self.layers[layer_idx]
        state = layer.state if isinstance(layer, RecurrentCacheLayer) else None
        keys, values = getattr(layer, "keys", None), getattr(layer, "values", None)
        return {
            "recurrent_state": None if state is None else state.recurrent,
            "conv_state": None if state is None else state.convolutions or None,
            "attn_state": None if keys is None else (keys, values),
        }
