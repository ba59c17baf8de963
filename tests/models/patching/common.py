"""Tiny models of each of transformers' families."""

import copy

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel, AutoModelForCausalLM

import fla
from tests.layers.common import lengthen_memory
from tests.models.test_transformers_models import KIMI, SHARED

GDN = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 32,
}
EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
SPARSE = {
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
    "output_gate_type": "sigmoid",
}
GLM = {"q_lora_rank": 16, "index_topk": 8, "index_kpool": 4, "index_n_heads": 16, "index_head_dim": 16, "hc_mult": 2}
MODELS = {
    "qwen3_5_text": GDN,
    "kimi_linear": KIMI,
    "qwen3_next": GDN | {"mlp_only_layers": [0, 1]},
    "olmo_hybrid": GDN,
    "qwen3_5_moe_text": GDN | EXPERTS,
    "lara_mini": GDN | EXPERTS | {"layer_types": ["linear_attention", "sliding_attention"], "sliding_window": 9},
    "bailing_hybrid": {"head_dim": 32, "kv_lora_rank": 16},
    "glm5_next_text": KIMI | GLM,
    "qwen4_text": GDN | SPARSE,
    "qwen4_exp_text": GDN | SPARSE | EXPERTS,
    "qwen4_moe_text": GDN | SPARSE | EXPERTS,
}
MAIN = ["qwen3_5_text", "kimi_linear"]


def families(quick=MAIN, among=MODELS):
    """All but the `quick` ones are slow."""
    cases = [pytest.param(name, marks=[] if name in quick else [pytest.mark.slow]) for name in among]
    return pytest.mark.parametrize("family", cases)


def stock_model(family, device="cpu", **overrides):
    """GLM's text model has no head."""
    if family not in CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {family}")
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **copy.deepcopy(SHARED | MODELS[family] | overrides))
    model = (AutoModel if family == "glm5_next_text" else AutoModelForCausalLM).from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("o_norm.weight", "attn.norm.weight")):
                parameter.uniform_(0.5, 1.5)
    return lengthen_memory(model).to(device).eval()


def pair(family, device="cpu", impl=None, **overrides):
    """A patched model, and an unpatched one with the same weights."""
    stock = stock_model(family, device, **overrides)
    return fla.patch(copy.deepcopy(stock), impl=impl), stock


def mixer_of(model):
    return next(module for module in model.modules() if hasattr(module, "conv1d"))


def loss_of(output):
    """It weighs each of the logits, or of a headless model's results, differently."""
    return (output[0] * torch.arange(output[0].numel(), device=output[0].device).view_as(output[0]).sin()).sum()
