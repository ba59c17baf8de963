"""What a model's config allows: how long a document may be, and whether ranks can share it."""

import math
from typing import Any, NamedTuple

from fla.models.config import DeltaConfig


class Limits(NamedTuple):
    context: int | None  # The length that the model was trained for. None if no layer depends on a document's length.
    has_table: bool  # Whether its positions end there. Rotary ones go on, and only predict worse.
    min_share: int | None  # The fewest tokens on a rank, under context parallelism. None if it has none.

    @property
    def max_length(self) -> int | None:
        """The length past which the model cannot run at all."""
        return self.context if self.has_table else None


def limits_of(config: Any) -> Limits:
    text = config.get_text_config(decoder=True)
    stated = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    stated = stated if stated and stated > 0 else None
    if isinstance(text, DeltaConfig):
        sees_all = any((layer["window_size"] or math.inf) > (stated or 0) for layer in text.softmax_layers().values())
        return Limits(stated if sees_all else None, False, text.conv_size - 1 if text.use_short_conv else 0)
    kinds = set(getattr(text, "layer_types", None) or ())
    is_free = getattr(text, "rope_parameters", None) or "linear_attention" in kinds
    width = getattr(text, "linear_conv_kernel_dim", None) or getattr(text, "short_conv_kernel_size", None)
    share = width - 1 if width and "linear_attention" in kinds else None
    return Limits(None if kinds == {"linear_attention"} else stated, bool(stated and not is_free), share)


def angles_depend_on_length(config: Any) -> bool:
    """Whether rotary positions are rescaled by how far a document goes past `max_position_embeddings`."""
    rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    return any(x.get("rope_type") in ("dynamic", "longrope") for x in (rope, *rope.values()) if isinstance(x, dict))


def record_length(config: Any, length: int, is_only: bool) -> None:
    """Have the config state a length that the model has trained at, unless that would change what it computes.

    With `is_only` the model has seen no other, so the class's default says nothing about it.
    """
    text, limits = config.get_text_config(decoder=True), limits_of(config)
    stated = getattr(text, "max_position_embeddings", None)
    rope = getattr(text, "rope_parameters", None) or {}
    gives_factor = rope.get("rope_type") == "yarn" and rope.get("factor") is None
    if stated and not (limits.has_table or gives_factor or angles_depend_on_length(config)):
        text.max_position_embeddings = length if is_only and limits.context else max(stated, length)
