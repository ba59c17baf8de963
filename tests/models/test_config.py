import dataclasses
import json

import pytest
import torch
from accelerate import big_modeling
from huggingface_hub.errors import StrictDataclassFieldValidationError
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from tests.layers.common import assert_agree
from tests.models.common import tiny_config, tiny_model, tokens


def own_keys(config):
    return sorted({x.name for x in dataclasses.fields(config)} - {x.name for x in dataclasses.fields(PreTrainedConfig)})


def softmax(**entries):
    return {"attn": {"layers": [0], "num_heads": 2} | entries}


@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("hidden_size", {"hidden_size": 0}),
        ("num_hidden_layers", {"num_hidden_layers": -1}),
        ("vocab_size", {"vocab_size": "100"}),
        ("num_heads", {"num_heads": 0}),
        ("num_v_heads", {"num_v_heads": 3}),
        ("head_dim", {"head_dim": 1.5}),
        ("expand_v", {"expand_v": 1.3}),
        ("conv_size", {"conv_size": 0}),
        ("hidden_ratio", {"hidden_ratio": 0, "intermediate_size": None}),
        ("intermediate_size", {"intermediate_size": 0}),
        ("hidden_act", {"hidden_act": "powlu"}),
        ("norm_eps", {"norm_eps": -1e-6}),
        ("initializer_range", {"initializer_range": -1}),
        ("pad_token_id", {"pad_token_id": 100}),
        ("attn_mode", {"attn_mode": "parallel"}),
        ("impl", {"impl": "auto"}),
        ("attnres_block_size", {"attnres_block_size": 2}),
        ("layer_types", {"layer_types": ["full_attention", "hybrid"]}),
        ("attn", {"attn": "all"}),
        ("layers", {"attn": {"num_heads": 2}}),
        ("layers", softmax(layers=[2])),
        ("layers", {"attn": [softmax()["attn"]] * 2}),
        ("num_heads", {"attn": {"layers": [0]}}),
        ("num_heads", softmax(num_heads=64)),
        ("num_kv_heads", softmax(num_kv_heads=3)),
        ("window_size", softmax(window_size=0)),
        ("rope_theta", softmax(rope_theta=0)),
        ("window", softmax(window=4)),
        *((key, softmax(**{key: "false"})) for key in ("qkv_bias", "norm_qk", "use_gate")),
        ("use_short_conv", {"use_short_conv": [False]}),
        ("pad_token_id", {"pad_token_id": True}),
        ("bos_token_id", {"bos_token_id": 1.5}),
        ("eos_token_id", {"eos_token_id": [2, "3"]}),
    ],
)
@pytest.mark.parametrize("name", ["kda", "gdn"])
def test_unworkable_config_is_refused_by_name(name, key, options):
    with pytest.raises(ValueError, match=key):
        tiny_config(name, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("kda", {"safe_gate": True}),
        ("kda", {"safe_gate": True, "lower_bound": -6}),
        ("kda", {"lower_bound": 1.0}),
        ("gdn", {"output_gate_activation": "relu"}),
    ],
)
def test_unworkable_gate_is_refused_by_name(name, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tiny_config(name, **options)


def transformers_refuses(key):
    """Older releases check their own keys before we can."""
    try:
        PreTrainedConfig(**{key: "false"})
    except StrictDataclassFieldValidationError:
        return True
    return False


@pytest.mark.parametrize("name", ["kda", "gdn"])
def test_text_is_refused_for_every_key(name, tmp_path):
    config = tiny_config(name)
    for key in ("allow_neg_eigval", *own_keys(config), "return_dict", "output_hidden_states", "output_attentions"):
        (tmp_path / "config.json").write_text(json.dumps(config.to_dict() | {key: "false"}))
        error, message = ValueError, f"{key} must be .* got 'false'"
        if key not in own_keys(config) and transformers_refuses(key):
            error, message = StrictDataclassFieldValidationError, f"Field '{key}' expected bool"
        with pytest.raises(error, match=message):
            AutoConfig.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["kda", "gdn"])
def test_0_1_and_null_keep_their_meaning(name, device):
    config = tiny_config(name)
    keys = [key for key in own_keys(config) if isinstance(getattr(config, key), bool)]

    def logits(flag):
        return tiny_model(name, device, lower_bound=-5.0, **dict.fromkeys(keys, flag))(tokens(device, 1, 5)).logits

    for flag in (0, 1, None):
        assert_agree(logits(flag), logits(bool(flag)))


def test_override_at_loading_is_checked(tmp_path):
    tiny_model("kda", "cpu").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="attnres_block_size"):
        AutoModelForCausalLM.from_pretrained(tmp_path, attnres_block_size=2)
    with pytest.raises(ValueError, match="allow_neg_eigval"):
        AutoModelForCausalLM.from_pretrained(tmp_path, allow_neg_eigval="false")
    assert AutoModelForCausalLM.from_pretrained(tmp_path, impl="reference").model.layers[0].attn.impl == "reference"


def test_qk_norm_is_refused_unless_a_saved_model_has_it(tmp_path):
    with pytest.raises(ValueError, match=r"qk_norm.*norm_qk"):
        tiny_model("kda", "cpu", **softmax(qk_norm=True))
    model, ids, file = tiny_model("kda", "cpu", **softmax()), tokens("cpu", 1, 9), tmp_path / "config.json"
    model.save_pretrained(tmp_path)
    file.write_text(json.dumps(json.loads(file.read_text()) | softmax(qk_norm=True)))
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, model(ids).logits)


def test_a_saved_config_has_one_fused_loss_key(tmp_path):
    """flash-linear-attention refuses both."""
    tiny_config("gdn", fuse_linear_cross_entropy=True).save_pretrained(tmp_path)
    saved, loaded = json.loads((tmp_path / "config.json").read_text()), AutoConfig.from_pretrained(tmp_path)
    assert saved["fuse_linear_cross_entropy"] and not saved["fuse_cross_entropy"]
    assert loaded.fuse_linear_cross_entropy and loaded.fuse_cross_entropy


def test_accelerate_refuses_ulysses():
    model = tiny_model("kda-hybrid", "cpu")
    assert model.config.layer_types == ["full_attention", "linear_attention"]
    if guard := getattr(big_modeling, "_refuse_recurrent_layers_under_sequence_parallelism", None):  # From 1.16 on
        with pytest.raises(ValueError, match="Sequence parallelism does not support"):
            guard(model)
