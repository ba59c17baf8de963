"""Where `generate` has to know about the recurrent layers."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, GenerationMixin
from transformers.cache_utils import Cache as BaseCache

from fla.layers.cache import RecurrentCacheLayer, recurrent_cache_layer
from fla.models.decoder import CACHE_KEY
from fla.models.utils import Cache


class DeltaGenerationMixin(GenerationMixin):
    def _prepare_cache_for_generation(
        self: Any, generation_config: GenerationConfig, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Put the recurrent entries in place before the first forward, so that they hear a request to record."""
        given = model_kwargs.get(CACHE_KEY)
        super()._prepare_cache_for_generation(generation_config, model_kwargs, *args, **kwargs)  # type: ignore[misc]
        cache = model_kwargs.get(CACHE_KEY)
        if cache is None:
            return
        if given is None and type(cache) is DynamicCache:
            stock, cache = cache, Cache(offloading=cache.offloading)
            cache.layers, model_kwargs[CACHE_KEY] = stock.layers, cache
        for layer_idx, layer_type in enumerate(self.config.layer_types):
            if layer_type == "hybrid":
                recurrent_cache_layer(cache, layer_idx)

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """Positions follow from the mask and the cache. Given ones would be searched for restarts."""

    def _get_static_cache_init_shape(self) -> None:
        """No one head shape fits all layers: `_prefill` allocates instead."""

    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None, **kwargs: Any) -> Tensor | None:
        """For a static cache: which keys are real, in a shape `[B, 1, 1, L]` that stays the same at every step."""
        if attention_mask is None:
            return None
        spare = kwargs[CACHE_KEY].get_max_length() - attention_mask.shape[1]
        if spare < 0:
            raise ValueError(f"{attention_mask.shape[1]} tokens exceed the static cache's max_cache_len")
        return F.pad(attention_mask.bool(), (0, spare))[:, None, None]

    def _prefill(  # type: ignore[override]
        self: Any, input_ids: Any, generation_config: GenerationConfig, model_kwargs: dict[str, Any], **kwargs: Any
    ) -> Any:
        cache, mask = model_kwargs.get(CACHE_KEY), model_kwargs.get("attention_mask")
        chunk_size = generation_config.prefill_chunk_size
        if chunk_size is not None and cache is not None and input_ids.shape[1] > 0:
            new_tokens = max(1, input_ids.shape[1] - int(cache.get_seq_length()))
            if mask is not None and not mask[:, -(new_tokens % chunk_size or chunk_size) :].any(1).all():
                raise ValueError("a row's last chunk of prefill_chunk_size tokens is all padding: pad on the left")
            if cache.is_compileable and cache.get_seq_length() == 0:
                # The chunks run compiled, and buffers allocated inside a CUDA graph do not outlive its next replay.
                self.model(input_ids[:, :1].to(self.device), past_key_values=cache)
                cache.reset()
        return super()._prefill(input_ids, generation_config, model_kwargs, **kwargs)  # type: ignore[misc]

    def _assisted_decoding(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return super()._assisted_decoding(*args, **kwargs)  # type: ignore[misc]
        finally:
            if (cache := kwargs.get(CACHE_KEY)) is not None:
                stop_recording(cache)


def stop_recording(cache: BaseCache) -> None:
    """A cache that went on recording would keep one state for every later forward."""
    for holder in (cache, *cache.layers):
        if isinstance(holder, Cache | RecurrentCacheLayer):
            holder.record_past = False
