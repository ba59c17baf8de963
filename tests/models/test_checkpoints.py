import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import fla
from fla.models.contract.loading import saved_config
from fla.models.utils import Cache
from tests.layers.common import assert_agree
from tests.models.common import greedy_by_full_passes, tiny_config, tiny_model, tokens

CHECKPOINTS = Path(__file__).parent / "checkpoints"
peer_folders = pytest.mark.parametrize("name", ["kda", "gated_deltanet_hybrid", "delta_net", "gla"])


def load_completely(folder, **options):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values()), info
    return model


def decay_parameters(model):
    return [p for name, p in model.named_parameters() if name.endswith(("A_log", "dt_bias"))]


@peer_folders
@torch.no_grad()
def test_peer_checkpoint_gives_its_logits(name, device):
    model = load_completely(CHECKPOINTS / name).to(device)
    expected = load_file(CHECKPOINTS / name / "expected.safetensors")
    ids, cache = expected["input_ids"].to(device), Cache()
    assert_agree(model(ids).logits, expected["logits"], 2e-3)
    steps = [model(token, past_key_values=cache).logits for token in ids.split(1, dim=1)]
    assert_agree(torch.cat(steps, dim=1), expected["logits"], 2e-3)


@peer_folders
def test_saved_folder_keeps_the_peers_keys_and_config(name, tmp_path):
    load_completely(CHECKPOINTS / name).save_pretrained(tmp_path)
    theirs, ours = (load_file(folder / "model.safetensors") for folder in (CHECKPOINTS / name, tmp_path))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    theirs, ours = (json.loads((folder / "config.json").read_text()) for folder in (CHECKPOINTS / name, tmp_path))
    del theirs["transformers_version"]
    assert theirs.items() <= ours.items()
    shared = {"head_dim", "num_v_heads", "allow_neg_eigval"} if name in ("delta_net", "gla") else set()
    assert (
        ours.keys() - theirs.keys()
        <= {"auto_map", "impl", "fuse_linear_cross_entropy", "transformers_version"} | shared
    )


def test_a_type_that_we_lack_is_named(tmp_path):
    for model_type, message in (("rwkv7", "'rwkv7', which fla-delta lacks"), ("nobodys", "does not recognize")):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        with pytest.raises(ValueError, match=message):
            AutoModelForCausalLM.from_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "retnet"}))
    with pytest.raises(ValueError, match=r"'retnet', which fla-delta lacks. It has .*kda"):
        saved_config(str(tmp_path))


@peer_folders
@torch.no_grad()
def test_a_checkpoint_may_ask_for_the_fused_chunk_mode(name):
    expected = load_file(CHECKPOINTS / name / "expected.safetensors")
    model = load_completely(CHECKPOINTS / name, attn_mode="fused_chunk")
    assert_agree(model(expected["input_ids"]).logits, expected["logits"], 2e-3)


@pytest.mark.parametrize("name", ["delta_net", "gla"])
def test_further_types_as_hybrids_pack_and_generate(name, device):
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(
        CHECKPOINTS / name, attn={"layers": [1], "num_heads": 2}, initializer_range=0.15
    )
    model, ids = AutoModelForCausalLM.from_config(config).to(device).eval(), tokens(device, 2, 12)
    packed = model(ids.view(1, 24), position_ids=torch.arange(24, device=device)[None] % 12, use_cache=False)
    assert_agree(packed.logits.view(2, 12, -1), model(ids).logits)
    assert torch.equal(model.generate(ids, max_new_tokens=10, eos_token_id=None), greedy_by_full_passes(model, ids, 10))
    with pytest.raises(ValueError, match="head_dim follows from expand_k"):
        AutoConfig.for_model(name, head_dim=48)


def test_folder_loads_in_a_process_that_never_imported_fla(tmp_path):
    models = {variant: tiny_model(variant, "cpu") for variant in ("kda", "gdn-hybrid")}
    for variant, model in models.items():
        model.save_pretrained(tmp_path / variant)
    script = """
import sys, torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
assert "fla" not in sys.modules
for folder in sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    assert type(AutoModel.from_pretrained(folder, trust_remote_code=True)) is type(model.model)
    torch.save(model(torch.arange(20)[None]).logits, folder + "/logits.pt")
    model.save_pretrained(folder + "/again")
"""
    path = os.pathsep.join(filter(None, [str(Path(fla.__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "HF_MODULES_CACHE": str(tmp_path / "modules")}
    subprocess.run([sys.executable, "-c", script, *models], cwd=tmp_path, env=environment, check=True)
    for variant, model in models.items():
        assert_agree(torch.load(tmp_path / variant / "logits.pt"), model(torch.arange(20)[None]).logits)
        again = tmp_path / variant / "again"
        assert [file.name for file in again.glob("*.py")] == ["modeling_fla.py"]
        assert json.loads((again / "config.json").read_text())["auto_map"] == model.config.auto_map


@pytest.mark.parametrize("tied", [True, False])
def test_tied_embeddings_survive_saving_and_resizing(variant, tied, device, tmp_path):
    def check(model):
        assert (model.lm_head.weight is model.model.embeddings.weight) == tied

    model, ids = tiny_model(variant, device, tie_word_embeddings=tied), tokens(device, 1, 9)
    check(model)
    model.save_pretrained(tmp_path)
    loaded = load_completely(tmp_path).to(device)
    check(loaded)
    loaded.resize_token_embeddings(104)
    check(loaded)
    assert_agree(loaded(ids).logits[..., :100], model(ids).logits)
    loaded.save_pretrained(tmp_path)
    resized = load_completely(tmp_path).to(device)
    check(resized)
    assert resized(ids + 4, labels=ids + 4).logits.shape == (1, 9, 104)


def test_half_precision_loading_keeps_the_decay_in_float32(model, device, tmp_path):
    model.save_pretrained(tmp_path)
    loaded = load_completely(tmp_path, dtype=torch.bfloat16, device_map=device)
    assert loaded.dtype == loaded.lm_head.weight.dtype == torch.bfloat16
    for ours, saved in zip(decay_parameters(loaded), decay_parameters(model), strict=True):
        assert ours.dtype == torch.float32 and torch.equal(ours, saved) and ours._no_weight_decay
    ids = tokens(device, 2, 20)
    assert_agree(loaded(ids).logits, model(ids).logits, 0.1)


def test_device_map_offloads_a_block(model, device, tmp_path):
    model.save_pretrained(tmp_path / "model")
    here = 0 if device.type == "cuda" else "cpu"
    places = dict.fromkeys(["model.embeddings", "model.layers.0", "model.layers.1", "model.norm", "lm_head"], here)
    places[f"model.layers.{model.config.layer_types.index('linear_attention')}"] = "disk"
    loaded = load_completely(tmp_path / "model", device_map=places, offload_folder=tmp_path / "offload")
    assert any(p.is_meta for p in loaded.parameters())
    ids = tokens(device, 1, 6).repeat(1, 3)
    expected = model.generate(ids, max_new_tokens=6)
    assert torch.equal(loaded.generate(ids, max_new_tokens=6), expected)
    assert torch.equal(loaded.generate(ids, max_new_tokens=6, prompt_lookup_num_tokens=3), expected)
    assert_agree(load_completely(tmp_path / "model", device_map="auto")(ids).logits, model(ids).logits)


def test_meta_model_takes_a_state_dict(model, variant, device):
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(tiny_config(variant))
    empty.load_state_dict(model.state_dict(), assign=True)
    ids = tokens(device, 1, 9)
    assert torch.equal(empty.eval()(ids).logits, model(ids).logits)
    assert all(p._no_weight_decay for p in decay_parameters(empty))


def test_meta_model_initialises_like_a_plain_one(variant, device):
    config = tiny_config(variant, initializer_range=0.02)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    model.to_empty(device=device)
    for parameter in model.parameters():
        parameter.data.fill_(float("nan"))
    model.init_weights()
    for built in (model, AutoModelForCausalLM.from_config(config)):
        assert all(p._no_weight_decay for p in decay_parameters(built))
        for name, p in built.named_parameters():
            if name.endswith("A_log"):
                assert p.isfinite().all() and p.exp().max() <= 16.001
            elif name.endswith("dt_bias"):
                dt = torch.nn.functional.softplus(p)
                assert dt.min() >= 0.999e-3 and dt.max() <= 0.1001
            elif name.endswith(("norm.weight", ".bias")):
                assert (p == ("norm" in name)).all(), name
            else:
                assert 0.014 < p.std() < 0.026, name


def test_loading_ignores_d_and_draws_only_what_is_missing(tmp_path):
    model = tiny_model("gdn", "cpu")
    model.save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors") | {"model.layers.0.attn.D": torch.ones(2)}
    del weights["model.layers.0.attn.dt_bias"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    loaded, info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not info["unexpected_keys"] and set(info["missing_keys"]) == {"model.layers.0.attn.dt_bias"}
    layer = loaded.model.layers[0].attn
    assert torch.equal(layer.A_log, model.model.layers[0].attn.A_log)
    assert ((layer.dt_bias > -7) & (layer.dt_bias < -2)).all()


def test_base_model_loads_from_a_causal_lm_folder(model, device, tmp_path):
    model.save_pretrained(tmp_path)
    ids = tokens(device, 1, 9)
    assert_agree(AutoModel.from_pretrained(tmp_path).to(device)(ids)[0], model.model(ids).last_hidden_state)
