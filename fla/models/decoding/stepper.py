"""What our loop has to know about a model, and which models and calls it takes. The others get transformers' own."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig, StaticCache, cache_utils
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from fla.layers.attention import Attention
from fla.layers.cache import RecurrentCacheLayer, State
from fla.layers.delta import DeltaLayer
from fla.layers.documents import Documents
from fla.layers.slots import Slots
from fla.models.decoder import CACHE_KEY
from fla.modules.backend import runs_kernels
from fla.runtime.modules import has_global_hooks, has_working_hooks, shallow_copy
from fla.runtime.tracing import can_wait
from fla.utils import MARKS, setting_of

KEY_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.StaticLayer,
    cache_utils.StaticSlidingWindowLayer,
)
STATE_LAYERS = RecurrentCacheLayer, cache_utils.LinearAttentionLayer
BY_TOKEN = {"attention_mask", "position_ids", "inputs_embeds", "token_type_ids", "mm_token_type_ids"}
SETTINGS = {CACHE_KEY, "use_cache", "logits_to_keep"}
OF_THE_PROMPT = {
    "pixel_values",
    "pixel_values_videos",
    "image_grid_thw",
    "video_grid_thw",
    "mm_encoder_outputs",
    *MARKS,
}


class Stepper:
    """For one of our models. `fla.models.patching.steps` has the subclass for patched ones."""

    takes_positions = False

    def __init__(self, model: Any) -> None:
        self.model, self.decoder = model, model.get_decoder()

    def may_step(self) -> bool:
        """What must be asked at each call: about the model's outermost module, and the process."""
        weight, root = next(self.model.parameters(), None), shallow_copy(self.model)
        if not all(is_harmless(vars(root).pop(name, None)) for name in ("forward", "_original_forward", "own_forward")):
            return False
        is_watched = has_tuned_prompt(root) or has_global_hooks() or has_working_hooks(root)
        if weight is None or is_watched or is_deepspeed_zero3_enabled() or setting_of("FLA_REPLAY") != "1":
            return False
        return runs_kernels(self.impl(), weight) and can_wait(weight)

    def obstacle(self) -> str | None:
        """Why a step's path, which calls few of the modules, would not compute all that the model does."""
        (root, *inner), device, name = self.model.modules(), self.model.device, self.decoder.config._attn_implementation
        if any(map(is_fsdp_managed_module, (root, *inner))) or any(
            hasattr(x, "device_mesh") for x in root.parameters()
        ):
            return "its weights are sharded"
        if any(x.device != device for x in root.parameters()):
            return "its weights are on several devices"
        if any(map(has_working_hooks, inner)):
            return "some of its modules have hooks, or are compiled"
        if name not in ("sdpa", "eager", "flex_attention") and "flash" not in name:
            return f"its attn_implementation is {name!r}"
        is_plain = all(is_original(x, "forward") for x in (root, self.decoder, *self.decoder.layers))
        if not (is_plain and is_original(root, "prepare_inputs_for_generation")):
            return "a subclass has replaced a forward or prepare_inputs_for_generation"
        return None if self.has_known_layers() else "some of its layers have no fused step"

    def depth(self) -> int:
        return min(len(self.decoder.layers), self.decoder.config.num_hidden_layers)

    def takes(self, input_ids: Tensor, config: GenerationConfig, call: dict[str, Any]) -> bool:
        cache: Any = call.get(CACHE_KEY)
        if not (isinstance(cache, DynamicCache | StaticCache) and call.get("use_cache")) or cache.offloading:
            return False
        if isinstance(cache, StaticCache) and (config.disable_compile or config.compile_config):
            return False  # They ask for transformers' loop, as it is or compiled. With another cache they mean nothing.
        if any(type(x) not in KEY_LAYERS + STATE_LAYERS or getattr(x, "record_past", False) for x in cache.layers):
            return False
        if (mask := call.get("attention_mask")) is not None:
            length = (input_ids if call.get("inputs_embeds") is None else call["inputs_embeds"]).shape[1]
            if mask.shape[1] != length and mask.shape[1] != length + int(cache.get_seq_length()):
                return False
        asks = {name for name, x in call.items() if x is not None and x is not False}
        asks |= {name for name in ("output_hidden_states", "output_attentions") if getattr(config, name)}
        is_known = asks <= BY_TOKEN | SETTINGS | OF_THE_PROMPT
        return is_known and input_ids.device == self.model.device and self.suits(call)

    def impl(self) -> Any:
        return self.model.config.impl

    def has_known_layers(self) -> bool:
        for index, block in enumerate(self.decoder.layers):
            layer = block.attn
            if not (isinstance(layer, Attention) or (isinstance(layer, DeltaLayer) and layer.has_step())):
                return False
            if not is_original(layer, "forward") or layer.layer_idx != index:
                return False
        return True

    def has_fused_attention(self, index: int) -> bool:
        return True

    def suits(self, call: dict[str, Any]) -> bool:
        """Whether this kind of model has no objection of its own to the call."""
        return True

    def arguments(self, cache: Slots, positions: Tensor) -> dict[str, Any]:
        """Those of a step, besides its tokens and its cache."""
        return {"documents": Documents(cache.step.tokens[:, None])}

    def state_in(self, memory: Any, index: int) -> State:
        return memory.state

    def store(self, memory: Any, state: State, steps: int) -> None:
        torch.autograd.graph.increment_version(state.tensors())
        memory.advance(state, steps, None)


def is_harmless(forward: Any) -> bool:
    """Whether a forward that was set on the model only adds autocast or a loss. `functools.wraps` hides its module."""
    function = getattr(forward, "__func__", forward)
    home = getattr(function, "__globals__", {"__name__": type(function).__module__}).get("__name__", "")
    return forward is None or home.split(".")[0] in ("fla", "transformers", "accelerate", "trl", "liger_kernel")


def is_original(module: nn.Module, method: str) -> bool:
    """Whether no user's subclass has replaced the method."""
    kinds = getattr(type(module), "unpatched", type(module)).__mro__
    return next(kind for kind in kinds if method in vars(kind)).__module__.startswith(("fla.", "transformers."))


def has_tuned_prompt(model: Any) -> bool:
    return "prepare_inputs_for_generation" in vars(model)  # Replaced by PEFT's prompt tuning


def has_gaps(mask: Tensor | None) -> bool:
    """Whether any padding follows a real token."""
    return mask is not None and bool(torch.any(mask[:, :-1].bool() & ~mask[:, 1:].bool()))
