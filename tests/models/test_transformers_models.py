"""transformers' own linear-attention models find the ops by themselves."""

import copy
import importlib
import inspect
import sys
from contextlib import contextmanager

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations import hub_kernels

from fla import ops
from tests.layers.common import assert_agree, assert_gradients_agree, gradients, lengthen_memory
from tests.models.common import tokens

SHARED = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.15,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
}
GDN = {"linear_key_head_dim": 32, "linear_value_head_dim": 64, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
KIMI = {"linear_head_dim": 32, "linear_num_heads": 2, "kv_lora_rank": 16, "mlp_layer_types": ["dense", "dense"]}
GDN_OPS = {ops.chunk_gated_delta_rule, ops.fused_recurrent_gated_delta_rule}
MODELS = {
    "qwen3_next": (GDN | {"head_dim": 32, "mlp_only_layers": [0, 1]}, GDN_OPS),
    "qwen3_5_text": (GDN | {"head_dim": 32}, GDN_OPS),
    "olmo_hybrid": (GDN, GDN_OPS),
    "kimi_linear": (KIMI, {ops.chunk_kda, ops.fused_recurrent_kda}),
}


@contextmanager
def calls_of(functions):
    """Collects those of the functions that run, and changes none of them."""
    by_code, called = {inspect.unwrap(function).__code__: function for function in functions}, set()
    sys.setprofile(lambda frame, event, _: frame.f_code in by_code and called.add(by_code[frame.f_code]))
    try:
        yield called
    finally:
        sys.setprofile(None)


def send_cpu_tensors_to_our_ops(model_type, monkeypatch):
    """Newer releases keep them, by a list of devices that each function of a modeling file took at its import."""
    family = model_type.removesuffix("_text")
    for function in vars(importlib.import_module(f"transformers.models.{family}.modeling_{family}")).values():
        if isinstance(function, torch.nn.Module):  # Wrapped for Hub kernels
            function = inspect.getclosurevars(function.forward).nonlocals["func"]
        if inspect.isfunction(function):
            cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
            if "supported_devices" in cells and cells["package"].cell_contents == "fla":
                monkeypatch.setattr(cells["supported_devices"], "cell_contents", None)


def run(model, ids):
    output = model(ids, labels=ids, use_cache=False)
    return output.logits, gradients(model, output.loss), model.generate(ids[:, :12], max_new_tokens=8)


@pytest.mark.parametrize("model_type", MODELS)
def test_model_calls_our_ops_and_matches_its_torch_path(model_type, device, monkeypatch):
    options, our_ops = MODELS[model_type]
    send_cpu_tensors_to_our_ops(model_type, monkeypatch)
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **copy.deepcopy(SHARED | options))
    model, ids = lengthen_memory(AutoModelForCausalLM.from_config(config)).to(device).eval(), tokens(device, 2, 70)
    with calls_of(our_ops) as called:
        logits, grads, generated = run(model, ids)
    assert called == our_ops

    # While it exports a model, transformers takes its own torch path.
    monkeypatch.setattr(hub_kernels, "is_torchdynamo_exporting", lambda: True)
    with calls_of(our_ops) as called:
        expected_logits, expected_grads, expected_generated = run(model, ids)
    assert not called
    assert_agree(logits, expected_logits)
    assert_gradients_agree(grads, expected_grads)
    assert torch.equal(generated, expected_generated)
