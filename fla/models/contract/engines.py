"""The config keys and weight names that llama.cpp, vLLM and SGLang read, and that transformers does not write."""

import itertools
import re
from typing import Any


def add_engine_keys(config: Any) -> Any:
    """Restate the config, in place, in the keys of published checkpoints. transformers prefers its own to these."""
    text = config.get_text_config()
    kinds = list(getattr(text, "layer_types", None) or ())
    softmax = [number for number, kind in enumerate(kinds, 1) if kind == "full_attention"]
    if text.model_type in ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"):
        # SGLang reads only this copy, and otherwise rotates a quarter of each head.
        text.partial_rotary_factor = text.rope_parameters.get("partial_rotary_factor", 1.0)
        interval = softmax[0] if softmax else len(kinds) + 1
        if softmax == list(range(interval, len(kinds) + 1, interval)):
            text.full_attention_interval = interval
    elif text.model_type == "kimi_linear":
        text.linear_attn_config = {
            "full_attn_layers": softmax,
            "kda_layers": [number for number in range(1, len(kinds) + 1) if number not in softmax],
            "num_heads": text.linear_num_heads,
            "head_dim": text.linear_head_dim,
            "short_conv_kernel_size": text.linear_conv_kernel_dim,
        }
        text.first_k_dense_replace = len(list(itertools.takewhile("dense".__eq__, text.mlp_layer_types)))
        text.mla_use_nope, text.moe_router_activation_func = True, "sigmoid"
    return config


def engine_name(config: Any, name: str) -> str:
    """transformers saves Kimi Linear's dense MLPs under the name of its experts' blocks, and loads either name."""
    is_kimi = config.model_type == "kimi_linear"
    return re.sub(r"\.block_sparse_moe\.(?=(gate|up|down)_proj\.)", ".mlp.", name) if is_kimi else name
