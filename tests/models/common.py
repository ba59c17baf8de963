import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.layers.common import lengthen_memory

TINY = {"num_hidden_layers": 2, "hidden_size": 64, "vocab_size": 100, "num_heads": 2, "head_dim": 32}

# The two hybrids differ in which layer comes first, and in having a window.
VARIANTS = {
    "kda": ("kda", None),
    "gdn": ("gated_deltanet", None),
    "kda-hybrid": ("kda", {"layers": [0], "num_heads": 2, "window_size": 7, "qkv_bias": True}),
    "gdn-hybrid": ("gated_deltanet", {"layers": [1], "num_heads": 4, "num_kv_heads": 2}),
}


def tiny_config(variant, **overrides):
    model_type, attn = VARIANTS[variant]
    # Weights this large make every logit depend visibly on the context.
    options = TINY | {"intermediate_size": 96, "attn": attn, "initializer_range": 0.15, "eos_token_id": None}
    return AutoConfig.for_model(model_type, **options | overrides)


def tiny_model(variant, device, seed=0, **overrides):
    torch.manual_seed(seed)
    return lengthen_memory(AutoModelForCausalLM.from_config(tiny_config(variant, **overrides))).to(device).eval()


def tokens(device, batch, length, seed=0):
    return torch.randint(3, 100, (batch, length), generator=torch.Generator().manual_seed(seed)).to(device)


def pad(rows, width, side):
    """Input ids and attention mask for rows of different lengths."""
    ids = rows[0].new_ones(len(rows), width)
    mask = torch.zeros_like(ids)
    for i, row in enumerate(rows):
        place = slice(width - len(row), None) if side == "left" else slice(len(row))
        ids[i, place], mask[i, place] = row, 1
    return ids, mask


@torch.no_grad()
def greedy_by_full_passes(model, ids, count):
    for _ in range(count):
        ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)], dim=1)
    return ids
