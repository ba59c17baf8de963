"""Counts the FLOPs of a forward and backward pass."""

import math
from collections import Counter
from typing import Any

import numpy as np
from torch import nn

from fla.layers.attention import Attention
from fla.layers.delta import DeltaLayer
from fla.models.config import DeltaConfig
from fla.models.patching.families import stock_mixer


class FlopCounter:
    """The products that the model's equations need, forward and backward: 6 FLOPs for each multiplication and sum.

    What the kernels add or recompute is not counted.
    """

    def __init__(self, model: Any) -> None:
        modules = list(model.modules())
        applied = (p for module in modules if not isinstance(module, nn.Embedding) for p in module.parameters(False))
        weights = sum(p.numel() for p in applied if p.ndim == 2)
        config = model.config.get_text_config()
        experts = [p for name, p in model.named_parameters() if ".experts." in name and p.ndim == 3]
        weights += sum(p.numel() // len(p) for p in experts) * (getattr(config, "num_experts_per_tok", None) or 1)
        # A token reads the state with k, writes it, and reads it with q.
        states = sum(3 * layer.value_dim * layer.head_k_dim for layer in modules if isinstance(layer, DeltaLayer))
        for mixer in (module for module in modules if stock_mixer(type(module))):
            states += 3 * math.prod(getattr(mixer, name) for name in mixer.fla_patch.family.heads[1:])
        self._per_token = 6 * (weights + states)
        self._softmax = Counter((x.num_heads * x.head_dim, x.window_size) for x in modules if isinstance(x, Attention))
        if not isinstance(config, DeltaConfig):
            self._softmax.update(softmax_layers(config))

    def __call__(self, offsets: np.ndarray) -> int:
        lengths = np.diff(offsets).astype(np.int64)
        flops = self._per_token * int(lengths.sum())
        for (width, window), count in self._softmax.items():
            reach = np.minimum(lengths, window or lengths)
            pairs = (reach * (reach + 1) // 2 + (lengths - reach) * reach).sum()
            flops += 6 * 2 * count * width * int(pairs)
        return flops


def softmax_layers(config: Any) -> list[tuple[int, int | None]]:
    """The width and the window of each, in a config of transformers'."""
    # Read past the attributes, which refuse to answer if a size varies by layer.
    keys = vars(config) | {alias: vars(config).get(key) for alias, key in config.attribute_map.items()}
    if not (heads := keys.get("num_attention_heads")):
        return []
    width, window = heads * (keys.get("head_dim") or config.hidden_size // heads), keys.get("sliding_window")
    kinds = keys.get("layer_types") or ["sliding_attention"] * config.num_hidden_layers
    return [(width, window if kind == "sliding_attention" else None) for kind in kinds if kind != "linear_attention"]
