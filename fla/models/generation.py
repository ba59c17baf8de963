"""Where `generate` has to know about the recurrent layers."""

import functools
import warnings
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, GenerationMixin
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from fla.layers.boundaries import find_documents
from fla.layers.cache import RecurrentCacheLayer, recurrent_cache_layer
from fla.models import decoding
from fla.models.decoder import CACHE_KEY
from fla.models.decoding.stepper import has_tuned_prompt
from fla.models.utils import Cache
from fla.runtime.modules import has_peft_hooks
from fla.utils import check_sizes

TOKENS_AT_ONCE = 2**15  # Of a pure model's prompts, over the whole batch
NEEDS_A_TOKEN = "generate needs at least one token to continue, such as the tokenizer's start token"


def tokens_in_all(prompt_length: int, generation_config: GenerationConfig, mask: Tensor | None) -> int:
    """The mask's length, which exceeds that of a prompt without the cached tokens.

    `generate` may have dropped a mask of ones, noting its length.
    """
    return getattr(generation_config, "_mask_length", prompt_length) if mask is None else mask.shape[1]


def has_padding(model: Any, mask: Tensor) -> bool:
    """A row of nothing else continues from logits that mean nothing. It may only be there to fill the batch."""
    lengths = mask.count_nonzero(1).tolist()
    if 0 in lengths and not has_tuned_prompt(model):
        cause = f"prompt {lengths.index(0)} is empty, with nothing but padding in its attention_mask"
        if not any(lengths):
            raise ValueError(f"{cause}: {NEEDS_A_TOKEN}")
        warnings.warn(f"{cause}, so its continuation means nothing: {NEEDS_A_TOKEN}", stacklevel=2)
    return min(lengths) < mask.shape[1]


def stays_whole(model: Any, generation_config: GenerationConfig, model_kwargs: dict[str, Any]) -> bool:
    """Whether pieces of a prompt would save nothing, or something counts on one forward for it."""
    return bool(
        model.config.attn
        or model_kwargs.get("output_hidden_states")
        or generation_config.is_assistant
        or has_tuned_prompt(model)
        or has_peft_hooks(model)
        or is_deepspeed_zero3_enabled()  # With sharded weights, every rank has to make the same number of forwards.
        or any(map(is_fsdp_managed_module, model.modules()))
    )


def checked(call: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `generate`, unless their prompt is empty."""
    prompt = next((call[name] for name in ("inputs_embeds", "inputs", "input_ids") if call.get(name) is not None), None)
    if prompt is None:
        return call
    if len(prompt) == 0:
        raise ValueError(f"generate got an empty batch, of shape {tuple(prompt.shape)}")
    if prompt.numel() == 0:
        raise ValueError(f"the prompt is empty, of shape {tuple(prompt.shape)}: {NEEDS_A_TOKEN}")
    return last_documents(prompt, call) if prompt.ndim > 1 else call


def last_documents(tokens: Tensor, call: dict[str, Any]) -> dict[str, Any]:
    """The arguments without marks of documents, and with all but each row's last document as padding.

    Marks are read here, once: in pieces, or continued past padding, they would seem to start a document.
    """
    mask, cache = call.get("attention_mask"), call.get("past_key_values", call.get("cache"))
    if (positions := call.get("position_ids")) is not None:  # They may leave out the cached tokens.
        tokens = tokens[:, -positions.shape[-1] :]
    if mask is not None and mask.shape[-1] < tokens.shape[1]:
        tokens = tokens[:, -mask.shape[-1] :]
    documents = find_documents(tokens, mask, call)
    if documents.offsets is None:
        return call
    if cache is not None and cache.get_seq_length() > 0:
        raise ValueError("position_ids cannot restart after a used cache: give the new document alone, and no cache")
    numbers = documents.numbers.where(documents.numbers < len(documents.offsets) - 1, -1)
    return call | {"attention_mask": (numbers == numbers.amax(1, keepdim=True).clamp(min=0)).long()}


class DeltaGenerationMixin(GenerationMixin):
    @functools.wraps(GenerationMixin.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        return decoding.generate(decoding.Stepper(self), super().generate, checked(decoding.named(args, kwargs)))  # type: ignore[misc]

    def _prepare_cache_for_generation(
        self: Any, generation_config: GenerationConfig, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Put the recurrent entries in place before the first forward, so that they hear a request to record."""
        given = model_kwargs.get(CACHE_KEY)
        super()._prepare_cache_for_generation(generation_config, model_kwargs, *args, **kwargs)  # type: ignore[misc]
        cache = model_kwargs.get(CACHE_KEY)
        if cache is None:
            return
        if any(getattr(layer, "is_count_assumed", False) for layer in cache.layers):
            raise ValueError(
                "generate skips the tokens that a cache has counted, and cache.update counted one by default: "
                "give it offset=0 for an initial state, or else the number of tokens that led to the state"
            )
        if given is not None:  # Without it, every step would feed all the tokens to the cache again.
            generation_config.use_cache = True
        if given is None and type(cache) is DynamicCache:
            stock, cache = cache, Cache(offloading=cache.offloading)
            cache.layers, model_kwargs[CACHE_KEY] = stock.layers, cache
        for layer_idx, layer_type in enumerate(self.config.layer_types):
            if layer_type == "linear_attention":
                recurrent_cache_layer(cache, layer_idx)

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """Positions follow from the mask and the cache."""

    def _get_static_cache_init_shape(self) -> None:
        """No one head shape fits all layers, so each allocates its buffers in the first forward."""

    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None, **kwargs: Any) -> Tensor | None:
        """For a static cache: which keys are real, in a shape `[B, 1, 1, L]` that stays the same at every step."""
        if attention_mask is None:
            return None
        if (slots := kwargs[CACHE_KEY].get_max_length()) < 0:  # No layer has keys.
            return attention_mask[:, -kwargs["inputs_embeds"].shape[1] :].bool()
        if (spare := slots - attention_mask.shape[1]) < 0:
            raise ValueError(f"{attention_mask.shape[1]} tokens exceed the static cache's max_cache_len")
        return F.pad(attention_mask.bool(), (0, spare))[:, None, None]

    def _prefill(
        self: Any,
        input_ids: Any,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        is_first_iteration: bool = True,
    ) -> Any:
        """Unlike the stock loop over chunks, this one takes embeddings, a used cache and padding on the right."""
        cache, chunk_size = model_kwargs.get(CACHE_KEY), generation_config.prefill_chunk_size
        mask, embeds = model_kwargs.get("attention_mask"), model_kwargs.get("inputs_embeds")
        embeds = embeds if is_first_iteration else None
        length = (input_ids if embeds is None else embeds).shape[1]
        total = tokens_in_all(length, generation_config, mask)
        first = int(cache.get_seq_length()) if cache is not None and total == length else 0
        if first >= length:
            raise ValueError(
                f"the cache holds {first} tokens, which leaves nothing of a prompt of {length}: give the cached tokens "
                "and at least one more, or new tokens with an attention_mask that covers both"
            )
        padded = mask is not None and (generation_config.is_assistant or has_padding(self, mask))
        if cache is None:
            return super()._prefill(input_ids, generation_config, model_kwargs, is_first_iteration)  # type: ignore[misc]
        if chunk_size is None:
            chunk_size = max(TOKENS_AT_ONCE // len(input_ids), 64)
            if length > chunk_size and stays_whole(self, generation_config, model_kwargs):
                chunk_size = length
        check_sizes(prefill_chunk_size=chunk_size)
        longest = total + generation_config.max_length - input_ids.shape[1] - 1
        if cache.is_compileable and 0 <= cache.get_max_length() < longest:
            if mask is None:  # Its length tells the host when the cache is full.
                mask = model_kwargs["attention_mask"] = input_ids.new_ones(len(input_ids), total)
        elif not padded:
            mask = model_kwargs["attention_mask"] = None  # Every step would read it, for nothing.

        logits = None
        for start in range(first, length, chunk_size):
            end = min(start + chunk_size, length)
            mask_so_far = None if mask is None else mask[:, : total - length + end]
            chunk = {"attention_mask": mask_so_far, "inputs_embeds": None if embeds is None else embeds[:, start:end]}
            inputs = self.prepare_inputs_for_generation(
                input_ids[:, start:end], is_first_iteration=is_first_iteration, **model_kwargs | chunk
            )
            if start > first and inputs.get("input_ids") is not None and inputs["input_ids"].shape[1] < end - start:
                raise ValueError("prepare_inputs_for_generation dropped part of a piece: leave prefill_chunk_size out")
            outputs = self(**inputs, return_dict=True)
            if logits is not None and mask_so_far is not None:
                # A row that is all padding here keeps the logits of its last real token.
                has_real = mask_so_far[:, start - end :].bool().any(1).to(logits.device)
                outputs.logits = outputs.logits[:, -1:].where(has_real[:, None, None], logits[:, -1:])
            logits = outputs.logits
        return outputs

    def _assisted_decoding(self: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("inputs_embeds") is not None:
            # The stock loop would check its first draft against logits of the prompt.
            raise ValueError("speculative decoding takes input_ids, not inputs_embeds")
        cache, length = kwargs.get(CACHE_KEY), input_ids.shape[1]
        if cache is not None and (seen := int(cache.get_seq_length())):
            # The stock loop feeds the whole prompt, whatever the cache holds.
            if (
                seen >= length
                or tokens_in_all(length, kwargs["generation_config"], kwargs.get("attention_mask")) != length
            ):
                raise ValueError("speculative decoding from a used cache needs input_ids to include the cached tokens")
            if any(getattr(layer, "was_assigned", False) for layer in cache.layers):
                raise ValueError(
                    "speculative decoding rereads a cached prompt, which would lose the states that were assigned to "
                    "this cache: assign them to a new cache, and pass the whole prompt"
                )
            for layer in cache.layers:
                if isinstance(layer, RecurrentCacheLayer):
                    layer.reset()
                else:
                    layer.crop(-seen)
        try:
            return super()._assisted_decoding(input_ids, *args, **kwargs)  # type: ignore[misc]
        finally:
            # A cache that went on recording would keep one state for every later forward.
            for holder in (cache, *getattr(cache, "layers", ())):
                if isinstance(holder, Cache | RecurrentCacheLayer):
                    holder.record_past = False
