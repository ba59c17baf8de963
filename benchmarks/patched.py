"""Calls of transformers' own models: patched on our side, and unpatched on the peer's, where they find its ops."""

import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks import calls, models
from benchmarks.calls import Call, Shape, normal
from benchmarks.ops import packed_offsets
from benchmarks.sides import ROOT

ONE_MIXER = {"num_hidden_layers": 1, "layer_types": ["linear_attention"], "vocab_size": 8, "intermediate_size": 8}
NO_TOKENS = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])


def build(shape: Shape, model_type: str, settings: dict[str, Any]) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    heads = {"linear_num_key_heads": shape.heads, "linear_num_value_heads": shape.value_heads}
    heads = {"linear_num_heads": shape.heads} if model_type == "kimi_linear" else heads
    with torch.device(calls.DEVICE):
        config = AutoConfig.for_model(model_type, **NO_TOKENS, **heads, **settings)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if Path(str(sys.modules["fla"].__file__)).resolve().parent == ROOT / "fla":
        from fla.models.patching import patch

        patch(model)
    return model


def mixer(shape: Shape, model_type: str, width: int) -> Call:
    assert shape.packed_median
    model = models.with_common_weights(build(shape, model_type, ONE_MIXER | {"hidden_size": width})).train()
    module = next(part for part in model.modules() if hasattr(part, "conv1d"))
    offsets = torch.tensor(packed_offsets(shape.tokens, shape.packed_median), dtype=torch.int32, device=calls.DEVICE)
    inputs = {"x": normal(1, shape.tokens, width), "cu_seq_lens_q": offsets}
    return Call(lambda x, **marks: (module(x, **marks),), inputs, dict(module.named_parameters()))
