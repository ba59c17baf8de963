"""What the loop of `generate` has to know about a patched model."""

from typing import Any

from torch import Tensor

from fla.layers.attention import additive
from fla.layers.cache import State
from fla.layers.slots import Keys, Slots
from fla.models.decoding.stepper import Stepper, has_gaps, is_original
from fla.models.patching.cache import store_state, stored_state
from fla.models.patching.decoder import MASKED, NO_MASKS
from fla.models.patching.families import stock_mixer
from fla.models.patching.layer import widths_of


class PatchedStepper(Stepper):
    takes_positions = True

    def impl(self) -> Any:
        return self.model.fla_patch.impl

    def layer_at(self, index: int) -> Any:
        block = self.decoder.layers[index]
        return block.linear_attn if hasattr(block, "linear_attn") else block.self_attn

    def has_known_layers(self) -> bool:
        config = self.decoder.config
        if set(config.layer_types) - MASKED or getattr(config, "ple_layer_ids", None):
            return False
        if any(word in str(getattr(config, "rope_parameters", "")) for word in ("dynamic", "longrope")):
            return False  # These read the position on the host.
        for index, kind in enumerate(config.layer_types[: len(self.decoder.layers)]):
            layer = self.layer_at(index)
            if kind == "linear_attention":
                is_known = stock_mixer(type(layer)) is not None and "fla_patch" in vars(layer)
            else:
                takes_mask = kind == "full_attention" and config._attn_implementation in ("sdpa", "eager")
                is_known = self.has_fused_attention(index) or takes_mask
            if not (is_known and is_original(layer, "forward") and layer.layer_idx == index):
                return False
        return True

    def has_fused_attention(self, index: int) -> bool:
        return "fla_patch" in vars(self.layer_at(index))

    def suits(self, call: dict[str, Any]) -> bool:
        """transformers' windows count the padding, and its checkpointed blocks drop the cache."""
        if "sliding_attention" in self.decoder.config.layer_types and has_gaps(call.get("attention_mask")):
            return False
        drops = self.decoder.config.attention_dropout or self.decoder.gradient_checkpointing
        return call.get("position_ids") is not None and not (self.decoder.training and drops)

    def arguments(self, cache: Slots, positions: Tensor) -> dict[str, Any]:
        masks: dict[str, Any] = dict(NO_MASKS)
        for index, layer in enumerate(cache.layers):
            if type(layer) is Keys and not self.has_fused_attention(index):
                masks["full_attention"] = additive(cache.visible(index), layer.keys)
                break
        routers = {"output_router_logits": False} if hasattr(self.decoder.config, "output_router_logits") else {}
        return {"attention_mask": masks, "position_ids": positions[..., None].squeeze(0)} | routers

    def state_in(self, memory: Any, index: int) -> State:
        layer = self.layer_at(index)
        return stored_state(memory, widths_of(layer), memory.conv_states[0].shape[2])

    def store(self, memory: Any, state: State, steps: int) -> None:
        store_state(memory, state, steps)
