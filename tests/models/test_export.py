"""`fla.models.export` and its command."""

import json
import re
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model, inject_adapter_in_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from fla.data.tokenizer import byte_tokenizer, fingerprint
from fla.export import main
from fla.models import export, exporting
from fla.train import load_config
from fla.train.config import shipped_configs
from tests.models.common import tiny_config, tiny_model, tokens
from tests.train.common import model_config

pytestmark = pytest.mark.filterwarnings("ignore:serve this model")

QWEN = {"layers": [1], "num_heads": 4, "num_kv_heads": 2, "norm_qk": True, "use_gate": True, "rope_theta": 50}
KIMI = {"layers": [0], "num_heads": 4, "num_kv_heads": 2, "rope_theta": None}
EXACT = {
    "gdn hybrid": ("gdn", {"attn": QWEN, "num_v_heads": 4, "tie_word_embeddings": True}),
    "gdn, no attention gate": ("gdn", {"attn": QWEN | {"use_gate": False, "layers": [0]}, "norm_eps": 1e-3}),
    "pure gdn": ("gdn", {"use_short_conv": False, "intermediate_size": None, "output_gate_activation": "silu"}),
    "kda hybrid": ("kda", {"gate_bias": False, "attn": KIMI, "num_v_heads": 4, "tie_word_embeddings": True}),
    "kda, small states": ("kda", {"gate_bias": False, "attn": KIMI, "initializer_range": 0.02, "conv_size": 2}),
    "kda for vllm": ("kda", {"gate_bias": False, "attn": KIMI | {"layers": [1]}, "norm_eps": 1e-5}),
    "pure kda": ("kda", {"gate_bias": False, "use_short_conv": False}),
}


def exportable(name, **overrides):
    """Norms start as ones, which would hide a weight in the wrong place."""
    variant, keys = EXACT[name]
    model = tiny_model(variant, "cpu", **{"impl": "reference"} | keys | overrides).requires_grad_(False)
    for key, weight in model.named_parameters():
        if "norm" in key:
            weight.uniform_(0.5, 1.5)
    return model


def distance(found, expected):
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize("name", EXACT)
@torch.no_grad()
def test_the_saved_export_has_the_same_logits_and_text(name, tmp_path):
    model, ids = exportable(name), tokens("cpu", 2, 70)
    model.save_pretrained(tmp_path / "source")
    main([str(tmp_path / "source"), str(tmp_path / "target")])
    exported, report = AutoModelForCausalLM.from_pretrained(tmp_path / "target", output_loading_info=True)
    assert not any(report.values()) and not list(tmp_path.glob("target/*.py"))
    assert type(exported).__name__ == ("KimiLinearForCausalLM" if "kda" in name else "Qwen3_5ForCausalLM")
    assert distance(exported(ids).logits, model(ids).logits) < 2e-5
    assert torch.equal(*(x.generate(ids[:1, :9], max_new_tokens=4) for x in (model, exported)))


def test_the_model_is_left_as_it_was_and_shares_nothing():
    model, ids = exportable("gdn hybrid").bfloat16().train(), tokens("cpu", 1, 9)
    before = {name: x.clone() for name, x in model.state_dict().items()}
    exported = export(model).requires_grad_(False)
    assert model.training and model.dtype == torch.bfloat16 and exported.dtype == torch.float32
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert distance(exported(ids).logits, model.float()(ids).logits) < 2e-5
    assert not {x.data_ptr() for x in export(model).parameters()} & {x.data_ptr() for x in model.parameters()}


@pytest.mark.parametrize(
    ("variant", "keys", "needs"),
    [
        ("kda", {}, "gate_bias: false"),
        ("kda", {"expand_v": 2, "lower_bound": -2.0}, "gate_bias: false, expand_v: 1, lower_bound: null"),
        ("kda-hybrid", {"gate_bias": False}, "attn.rope_theta: null, attn.qkv_bias: false, attn.window_size: null"),
        ("gdn-hybrid", {}, "attn.norm_qk: true"),
        ("gdn", {"use_gate": False, "allow_neg_eigval": True}, "use_gate: true, allow_neg_eigval: false"),
        ("gdn", {"output_gate_activation": "sigmoid"}, "output_gate_activation: swish"),
        ("gdn", {"attn": QWEN | {"rope_theta": None}}, "a number for attn.rope_theta"),
        (
            "gdn",
            {"attn": [QWEN, QWEN | {"layers": [0], "rope_theta": 7}]},
            "one attn.rope_theta for all softmax layers",
        ),
    ],
)
def test_a_refusal_names_the_keys_before_any_weight_is_read(variant, keys, needs, tmp_path):
    tiny_config(variant, **keys).save_pretrained(tmp_path / "source")
    with pytest.raises(SystemExit, match=f"trained with {re.escape(needs)}, as the config"):
        main([str(tmp_path / "source"), str(tmp_path / "target")])
    assert not (tmp_path / "target").exists()


def test_other_logits_are_not_written(tmp_path, monkeypatch):
    exportable("kda for vllm", initializer_range=0.002).save_pretrained(tmp_path / "small")
    with pytest.raises(SystemExit, match=r"relative error .* norm_eps: 1e-06"):
        main([str(tmp_path / "small"), str(tmp_path / "target")])
    exportable("gdn hybrid").save_pretrained(tmp_path / "source")
    filters = exporting._filters
    monkeypatch.setattr(exporting, "_filters", lambda layer: filters(layer)[::-1])
    with pytest.raises(SystemExit, match="relative error"):
        main([str(tmp_path / "source"), str(tmp_path / "target")])
    assert not list(tmp_path.glob("target*"))


def test_a_norm_that_two_engines_would_get_wrong_is_named():
    with pytest.warns(UserWarning, match="train with norm_eps: 1e-05"):
        export(exportable("pure kda"))


def test_adapters_must_be_merged():
    lora, ids = LoraConfig(target_modules=["v_proj"], init_lora_weights=False), tokens("cpu", 1, 9)
    with pytest.raises(ValueError, match="no adapters"):
        export(inject_adapter_in_model(lora, exportable("gdn hybrid")))
    with pytest.raises(ValueError, match="merge_and_unload"):
        export(adapted := get_peft_model(exportable("gdn hybrid"), lora))
    expected = adapted(ids).logits
    assert distance(export(adapted.merge_and_unload())(ids).logits, expected) < 2e-5


@pytest.mark.parametrize("name", ["gdn hybrid", "kda hybrid"])
def test_the_folder_has_what_engines_read_and_what_came_with_the_model(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exportable(name, vocab_size=257).save_pretrained("source")
    byte_tokenizer().save_pretrained("source")
    Path("source/README.md").write_text("---\nlicense: mit\n---\nMy notes\n")
    Path("source/generation_config.json").write_text('{"temperature": 0.5}')
    main(["source", "new/target"])
    tokenizer, config = AutoTokenizer.from_pretrained("new/target"), Path("new/target/config.json").read_text()
    assert fingerprint(tokenizer) == fingerprint(byte_tokenizer()) and tokenizer.chat_template
    assert json.loads(Path("new/target/generation_config.json").read_text())["temperature"] == 0.5
    assert Path("new/target/README.md").read_text().startswith("---\nlicense: mit\n---\nMy notes\n\n## Use")
    config, names = json.loads(config), load_file("new/target/model.safetensors").keys()
    assert {"model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight"} <= names and "auto_map" not in config
    if name == "gdn hybrid":
        assert config["full_attention_interval"] == 2 and config["partial_rotary_factor"] == 1
    else:
        assert config["linear_attn_config"]["kda_layers"] == [2] and config["first_k_dense_replace"] == 2
        assert {"model.layers.1.self_attn.q_conv1d.weight", "model.layers.1.self_attn.A_log"} <= names


def test_the_target_may_be_the_working_directory_and_its_neighbours_stay(tmp_path, monkeypatch):
    exportable("gdn hybrid").save_pretrained(tmp_path / "source")
    for name in ("here", "here.partial"):
        (tmp_path / name).mkdir()
    (notes := tmp_path / "here.partial/notes").write_text("mine")
    monkeypatch.chdir(tmp_path / "here")
    main(["../source", "."])
    assert Path("config.json").is_file() and all(path.is_file() for path in Path().iterdir())
    assert notes.read_text() == "mine"


def test_bad_folders_are_named_and_nothing_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exportable("gdn hybrid").save_pretrained("run/final")
    main(["run/final", "done"])
    weights = Path("run/final/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:999])
    for source, target, message in [
        ("run/final", "run/final", "not an empty folder"),
        ("run/final", "run/final/config.json", "not an empty folder"),
        ("run", "target", "subfolder final"),
        ("done", "target", "not qwen3_5_text"),
        ("run/final", "target", "weights in run/final are damaged"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main([source, target])
    assert weights.stat().st_size == 999 and not Path("target").exists()


@pytest.mark.parametrize("name", ["gated-deltanet-export-340m", "kda-export-100m"])
def test_the_large_configs_have_an_exact_form(name):
    assert name in shipped_configs()
    config = exporting.exported_config(ours := model_config(load_config(name).model))
    with torch.device("meta"):
        millions = AutoModelForCausalLM.from_config(ours).num_parameters() / 1e6
    assert millions == pytest.approx(int(name[-4:-1]), rel=0.05) and config.layer_types.count("full_attention") == 6


@pytest.mark.parametrize(
    "name", ["gated-deltanet-export-tiny", "kda-export-tiny", pytest.param("kda-export-100m", marks=pytest.mark.slow)]
)
def test_the_shipped_configs_export_even_untrained(name):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(model_config(load_config(name).model | {"impl": "reference"}))
    ids = tokens("cpu", 1, 30)
    error = distance(export(model)(ids).logits, model(ids).logits)
    assert model.config.softmax_layers() and error < (2e-5 if "tiny" in name else exporting.TOLERANCE)


def test_the_gate_without_its_bias_on_the_kernels(device):
    model, ids = tiny_model("kda", device, gate_bias=False, impl="fused"), tokens(device, 1, 20)
    biased = tiny_model("kda", device, impl="reference")
    assert all(key.endswith("g_proj.1.bias") for key in biased.load_state_dict(model.state_dict(), strict=False)[0])
    assert model.model.layers[0].attn.g_proj[1].bias is None
    losses = [x(ids, labels=ids).loss for x in (model, biased)]
    sum(losses).backward()
    for name, weight in model.named_parameters():
        assert distance(weight.grad, biased.get_parameter(name).grad) < 5e-3, name
    with pytest.raises(ValueError, match="gate_bias has no effect"):
        tiny_config("gdn", gate_bias=False)
