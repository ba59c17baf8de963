"""What `fla.patch` takes, and what it refuses."""

import re
import types
from pathlib import Path

import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel, AutoModelForCausalLM

import fla
from fla.models.patching.families import FAMILIES
from tests.layers.common import assert_agree
from tests.models.common import tiny_model, tokens
from tests.models.patching.common import MODELS, families, mixer_of, stock_model


def assert_refused(model, cause):
    classes = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=cause):
        fla.patch(model)
    assert [type(module) for module in model.modules()] == classes


def test_every_family_of_this_release_is_known():
    mixers = set()
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        if re.search("delta_rule|chunk_kda", source := path.read_text()):
            classes = re.findall(r"^class (\w+)\(.*\n((?:(?: .*)?\n)*)", source, re.MULTILINE)
            mixers |= {name for name, body in classes if "use_qk_l2norm_in_kernel" in body}
    assert len(mixers) >= 7 and mixers <= set(FAMILIES)


def test_models_without_such_a_mixer():
    assert_refused(stock_model("qwen3_5_text", layer_types=["full_attention"] * 2), "Qwen3_5ForCausalLM has no mixer")
    assert_refused(tiny_model("gdn", "cpu"), "GatedDeltaNetForCausalLM .* fused already")
    assert_refused(mixer_of(stock_model("qwen3_5_text")), "give the whole model")
    with pytest.raises(ValueError, match="a loaded model, got str"):
        fla.patch("Qwen/Qwen3.5-0.8B")
    with pytest.raises(ValueError, match="impl must be"):
        fla.patch(stock_model("qwen3_5_text"), impl="fast")


def test_other_code(monkeypatch):
    model = stock_model("qwen3_next", layer_types=["linear_attention"] * 2)
    last = model.model.layers[1].linear_attn
    kind = type(last)
    last.forward = types.MethodType(lambda self, x, **_: x, last)
    assert_refused(model, "a forward was set on this Qwen3NextGatedDeltaNet")
    del last.forward
    last.__class__ = type("Mine", (kind,), {"fix_query_key_value_ordering": lambda *_: None})
    assert_refused(model, "Mine .* replaced its fix_query_key_value_ordering")
    last.__class__ = type("RemoteGatedDeltaNet", (torch.nn.Module,), {})
    assert_refused(model, "RemoteGatedDeltaNet .* is none of")
    last.__class__ = kind
    monkeypatch.setattr(kind, "forward", lambda self, x, **_: x)
    assert_refused(model, "replaced its forward")
    assert_refused(stock_model("qwen3_5_text", hidden_act="gelu"), "activation is 'gelu'")


def test_a_release_that_computes_something_else(monkeypatch):
    from transformers.models.kimi_linear import modeling_kimi_linear as modeling

    model, gate, norm = stock_model("kimi_linear"), modeling.KimiLinearForgetGate, modeling.KimiLinearRMSNormGated
    changes = [
        (gate, "forward", lambda *x, old=gate.forward: old(*x).clamp(min=-1), "output"),
        (norm, "forward", lambda *x, old=norm.forward: 1.01 * old(*x), "output"),
        (modeling, "apply_mask_to_padding_states", lambda x, mask: x, "output"),
        (modeling, "recurrent_kimi_delta_attention", lambda q, k, v, **x: (v, x["initial_state"]), "output with a"),
    ]
    for owner, name, other, result in changes:
        with monkeypatch.context() as changed:
            changed.setattr(owner, name, other)
            assert_refused(model, f"refuses KimiLinearDeltaAttention on transformers .*: its {result} .*differs")


@families(quick=[])
def test_the_default_size_in_bfloat16(family):
    if family not in CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {family}")
    sparse = {name: x for name, x in MODELS[family].items() if name.startswith("indexer_") and "head_dim" not in name}
    config = AutoConfig.for_model(family, **sparse, **{"indexer_head_dim": 256} if sparse else {})
    with torch.device("meta"):
        model = fla.patch(AutoModel.from_config(config, dtype=torch.bfloat16))
    assert repr(mixer_of(model)).count("patched by fla") == 2


def test_before_the_weights_are_loaded():
    stock, ids = stock_model("kimi_linear"), tokens("cpu", 1, 9)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(stock.config)
        random = torch.get_rng_state()
        assert fla.patch(fla.patch(model)) is model
    assert torch.equal(torch.get_rng_state(), random)
    model.load_state_dict(stock.state_dict(), assign=True)
    assert_agree(model(ids).logits, stock(ids).logits)
