"""Calls of transformers' own models: patched on our side, and unpatched on the peer's, where they find its ops."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import calls, models
from benchmarks.calls import Call, Shape, normal
from benchmarks.ops import packed_offsets
from benchmarks.sides import ROOT

ONE_MIXER = {"num_hidden_layers": 1, "layer_types": ["linear_attention"], "vocab_size": 8, "intermediate_size": 8}
NO_TOKENS = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
SMALL_QWEN = {  # 0.75B parameters
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}


def build(shape: Shape, model_type: str, settings: dict[str, Any]) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    heads = {"linear_num_key_heads": shape.heads, "linear_num_value_heads": shape.value_heads}
    heads = {"linear_num_heads": shape.heads} if model_type == "kimi_linear" else heads
    with torch.device(calls.DEVICE):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **NO_TOKENS, **heads, **settings))
    if Path(str(sys.modules["fla"].__file__)).resolve().parent == ROOT / "fla":
        from fla.models.patching import patch

        patch(model)
    return models.with_common_weights(model).train()


def offsets_of(shape: Shape) -> Tensor:
    assert shape.packed_median
    return torch.tensor(packed_offsets(shape.tokens, shape.packed_median), dtype=torch.int32, device=calls.DEVICE)


def mixer(shape: Shape, model_type: str, width: int) -> Call:
    model = build(shape, model_type, ONE_MIXER | {"hidden_size": width})
    module = next(part for part in model.modules() if hasattr(part, "conv1d"))
    inputs = {"x": normal(1, shape.tokens, width), "cu_seq_lens_q": offsets_of(shape)}
    return Call(lambda x, **marks: (module(x, **marks),), inputs, dict(module.named_parameters()))


def loss(shape: Shape) -> Call:
    model, offsets = build(shape, "qwen3_5_text", SMALL_QWEN), offsets_of(shape)
    positions = torch.arange(shape.tokens, device=calls.DEVICE) - offsets[:-1].repeat_interleave(offsets.diff())
    inputs = {"ids": models.random_tokens(shape), "position_ids": positions[None], "cu_seq_lens_q": offsets}

    def run(ids: Tensor, **marks: Tensor) -> tuple[Tensor]:
        return (model(ids, labels=ids, use_cache=False, **marks).loss,)

    return Call(run, inputs, dict(model.named_parameters()))
