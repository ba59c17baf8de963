"""PEFT's methods that depend on names, rows or places."""

import copy

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, MambaConfig, MambaForCausalLM

from fla.models import generation
from fla.modules import loss as loss_module
from tests.layers.common import assert_agree, assert_gradients_agree, gradients
from tests.models.common import greedy_by_full_passes, tiny_model, tokens
from tests.models.patching.common import pair
from tests.test_import import run

TIED = {
    "saved": {"target_modules": ["q_proj"], "modules_to_save": ["embeddings"]},
    "saved by path": {"target_modules": ["q_proj"], "modules_to_save": ["model.embeddings"]},
    "saved head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    "adapted": {"target_modules": ["embeddings"]},
    "adapted by path": {"target_modules": ["model.embeddings"]},
    "adapted by pattern": {"target_modules": ".*embeddings"},
}
SMALL_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 9,
}
ALORA = {"alora_invocation_tokens": [1, 2], "init_lora_weights": False, "task_type": "CAUSAL_LM"}


def tied_model(device):
    return tiny_model("kda", device, tie_word_embeddings=True)


def trained(device, naming, tie):
    model = get_peft_model(tied_model(device), LoraConfig(**copy.deepcopy(naming), ensure_weight_tying=tie))
    ids = tokens(device, 1, 9)
    model(input_ids=ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    return model


@pytest.mark.parametrize("naming", TIED.values(), ids=TIED)
def test_tied_embeddings_train_and_load_as_one(naming, device, tmp_path):
    model = trained(device, naming, tie=True)
    model.save_pretrained(tmp_path)
    everyone, basis = torch.arange(100, device=device), torch.eye(64, device=device)
    embedded = model.get_input_embeddings()(everyone)
    assert (embedded - tied_model(device).lm_head.weight).norm() > 0.01
    for opened in (model, PeftModel.from_pretrained(tied_model(device), tmp_path)):
        assert_agree(opened.get_input_embeddings()(everyone), embedded)
        assert_agree(opened.get_output_embeddings()(basis).T, embedded)


@pytest.mark.parametrize(
    "saving", [{}, {"save_embedding_layers": True, "safe_serialization": False}], ids=["adapter", "all"]
)
@pytest.mark.parametrize("name", [name for name in TIED if name != "saved head"])
def test_an_adapter_that_was_trained_apart_opens_so(name, saving, device, tmp_path):
    """0.7.0 saved such weights under a config that asks for tying."""
    model, ids = trained(device, TIED[name], tie=False), tokens(device, 1, 9)
    model.peft_config["default"].ensure_weight_tying = True
    model.save_pretrained(tmp_path, **{"save_embedding_layers": False} | saving)
    for config in (None, LoraConfig(**copy.deepcopy(TIED[name]), ensure_weight_tying=True)):
        opened = PeftModel.from_pretrained(tied_model(device), tmp_path, is_trainable=True, config=config)
        assert_agree(opened(input_ids=ids).logits, model(input_ids=ids).logits)


def test_a_config_without_weights_still_asks_for_tying(tmp_path):
    model = tied_model("cpu")
    LoraConfig(**TIED["saved"], ensure_weight_tying=True).save_pretrained(tmp_path)
    get_peft_model(model, LoraConfig.from_pretrained(tmp_path))
    assert model.lm_head.weight is model.model.embeddings.weight and model.lm_head.weight.requires_grad


@pytest.mark.filterwarnings("ignore:You have requested `ensure_weight_tying`")
def test_another_model_with_embeddings_keeps_its_adapter():
    get_peft_model(tied_model("cpu"), LoraConfig(**copy.deepcopy(TIED["adapted"]), ensure_weight_tying=True))
    mamba = MambaForCausalLM(MambaConfig(vocab_size=10, hidden_size=8, num_hidden_layers=1))
    adapted = get_peft_model(mamba, LoraConfig(target_modules=["embeddings"], ensure_weight_tying=True))
    saved = {name.rpartition("backbone.")[2] for name in peft.get_peft_model_state_dict(adapted)}
    assert saved == {"embeddings.lora_embedding_A", "embeddings.lora_embedding_B"}


def test_reading_another_models_config_reads_no_weights(tmp_path):
    tied_model("cpu")
    LoraConfig(target_modules=["embed_tokens"], ensure_weight_tying=True).save_pretrained(tmp_path)
    (tmp_path / "adapter_model.safetensors").write_text("not yet downloaded")
    assert LoraConfig.from_pretrained(tmp_path).ensure_weight_tying


@pytest.mark.slow
def test_peft_may_be_imported_after_the_model_is_built(tmp_path):
    script = """
import sys, fla
config = fla.KDAConfig(hidden_size=16, num_hidden_layers=1, num_heads=1, vocab_size=10, tie_word_embeddings=True)
model = fla.KDAForCausalLM(config)
assert "peft" not in sys.modules
from peft import LoraConfig, get_peft_model
get_peft_model(model, LoraConfig(target_modules=["q_proj"], modules_to_save=["embeddings"], ensure_weight_tying=True))
assert model.lm_head.weight is model.model.embeddings.weight and model.lm_head.weight.requires_grad
"""
    run(script, tmp_path)


@pytest.mark.parametrize("masked", [False, True])
@torch.no_grad()
def test_each_packed_row_gets_its_own_adapter(model, device, masked):
    ids, positions = tokens(device, 2, 12), torch.tensor([[*range(5), *range(7)], [*range(9), *range(3)]]).to(device)
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": (ids > 15).long() if masked else None}
    base = model(**inputs).logits
    adapted = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    mixed = adapted(**inputs, adapter_names=["default", "__base__"]).logits
    assert_agree(mixed, torch.stack([adapted(**inputs).logits[0], base[1]]))
    assert (mixed[0] - base[0]).norm() > 0.01 * base[0].norm()


def invoked(device, length, *places):
    ids = tokens(device, len(places), length)
    for row, place in zip(ids, places, strict=True):
        row[place], row[place + 1] = ALORA["alora_invocation_tokens"]
    return ids


@torch.no_grad()
def test_alora_starts_at_each_packed_rows_own_place(device):
    model = get_peft_model(tiny_model("gdn-hybrid", device), LoraConfig(target_modules=["v_proj"], **ALORA)).eval()
    ids, positions = invoked(device, 12, 6, 9), torch.tensor([[*range(5), *range(7)]], device=device)
    expected = torch.cat([model(input_ids=part).logits for part in ids.split([5, 7], 1)], dim=1)
    assert_agree(model(input_ids=ids, position_ids=positions).logits, expected)


@torch.no_grad()
def test_alora_gets_a_long_prompt_whole(device, monkeypatch):
    monkeypatch.setattr(generation, "TOKENS_AT_ONCE", 64)
    model = get_peft_model(tiny_model("kda", device), LoraConfig(target_modules=["v_proj"], **ALORA)).eval()
    ids = invoked(device, 70, 60)
    output = model.generate(input_ids=ids, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
    assert_agree(output.logits[0], model(input_ids=ids).logits[:, -1])


@pytest.mark.parametrize("method", ["alora", "poly"])
def test_a_head_that_chooses_by_row_is_not_sliced(method, device, monkeypatch):
    monkeypatch.setattr(loss_module, "LOGITS_AT_ONCE", 16 * 100)
    ids, found = invoked(device, 12, 3, 8), []
    options = {"task_ids": torch.tensor([1, 0], device=device)} if method == "poly" else {}
    for fuse in (False, True):
        config = LoraConfig(target_modules=["lm_head"], **ALORA)
        if method == "poly":
            config = peft.PolyConfig(target_modules=["lm_head"], n_tasks=2, init_weights=False, task_type="CAUSAL_LM")
        model = get_peft_model(tiny_model("kda", device, fuse_linear_cross_entropy=fuse), config).train()
        found.append(gradients(model, model(input_ids=ids, labels=ids, **options).loss))
    assert_gradients_agree(*found)


def test_replicated_layers_generate(model, device):
    config = LoraConfig(target_modules=["q_proj"], layer_replication=[(1, 2), (0, 2)], task_type="CAUSAL_LM")
    model, ids = get_peft_model(model, config).eval(), tokens(device, 2, 9)
    assert torch.equal(model.generate(input_ids=ids, max_new_tokens=3), greedy_by_full_passes(model, ids, 3))


@pytest.mark.parametrize("config", [LoraConfig, peft.LoHaConfig, peft.LoKrConfig])
def test_adapters_for_conv1d_are_refused(config, device):
    with pytest.raises(ValueError, match=r"cannot wrap a ShortConvolution.*modules_to_save"):
        get_peft_model(tiny_model("kda", device), config(r=64, target_modules=["q_conv1d"]))(tokens(device, 1, 64))


def test_adapter_names_cannot_choose_a_convolution(device):
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["q_conv1d"])
    model = get_peft_model(tiny_model("kda", device), config).eval()
    with pytest.raises(ValueError, match="adapter_names cannot choose a short convolution"):
        model(tokens(device, 2, 9), adapter_names=["default", "__base__"])


@pytest.mark.parametrize("naming", [{"modules_to_save": ["q_conv1d"]}, {"target_parameters": ["q_conv1d.weight"]}])
def test_the_ways_to_adapt_a_convolution(naming, device):
    config = LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False, task_type="CAUSAL_LM", **naming)
    model, ids = get_peft_model(tiny_model("kda", device), config).eval(), tokens(device, 2, 9)
    found = [x for name, x in gradients(model, model(input_ids=ids, labels=ids).loss).items() if "q_conv1d" in name]
    assert found and all(x.any() for x in found)
    expected = greedy_by_full_passes(model, ids, 3)
    assert torch.equal(model.generate(input_ids=ids, max_new_tokens=3), expected)
    assert torch.equal(model.merge_and_unload().generate(ids, max_new_tokens=3), expected)


def test_prefix_tuning_is_refused_by_name(model, device):
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, num_attention_heads=8)
    model = get_peft_model(model, config)
    for call in (model, model.generate):
        with pytest.raises(ValueError, match=r"Prefix tuning .* use prompt tuning"):
            call(input_ids=tokens(device, 2, 9))


@pytest.mark.parametrize("config", [LoraConfig, peft.IA3Config, peft.LoHaConfig])
def test_the_default_targets_are_a_llamas(model, config):
    llama = LlamaForCausalLM(LlamaConfig(**SMALL_LLAMA))
    ours, theirs = (get_peft_model(base, config(task_type="CAUSAL_LM")) for base in (model, llama))
    found = [{name.rpartition(".")[2] for name in x.targeted_module_names} for x in (ours, theirs)]
    assert found[0] == found[1] >= {"v_proj"}


@pytest.mark.slow
def test_the_default_targets_wait_for_peft(tmp_path):
    script = """
import sys, fla
model = fla.KDAForCausalLM(fla.KDAConfig(hidden_size=16, num_hidden_layers=1, num_heads=1, tie_word_embeddings=True))
assert "peft" not in sys.modules
import peft
assert len(peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")).targeted_module_names) == 2
"""
    run(script, tmp_path)


@pytest.mark.parametrize("kind", ["kda", "qwen3_5_text"])
def test_prompt_tuning_refuses_packed_documents(kind):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, num_attention_heads=2)
    model, ids = (
        get_peft_model(tiny_model(kind, "cpu") if kind == "kda" else pair(kind)[0], config),
        tokens("cpu", 1, 8),
    )
    half = torch.arange(8)[None] // 4
    for name, mark in {
        "cu_seq_lens_q": torch.tensor([0, 4, 8]),
        "position_ids": half.flip(1),
        "attention_mask": half + 1,
    }.items():
        with pytest.raises(ValueError, match="only the first of a row's packed documents"):
            model(ids, labels=ids, **{name: mark})
    assert model(ids, torch.ones_like(ids), labels=ids).logits.shape == (1, 11, 100)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "naming",
    [
        {"trainable_token_indices": {"embed_tokens": [7]}},
        {"modules_to_save": ["embed_tokens"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
    ],
)
def test_embed_tokens_names_the_embedding(naming, tied, tmp_path):
    """TRL writes the first when a chat template adds tokens."""
    base, ids = tiny_model("kda", "cpu", tie_word_embeddings=tied), torch.tensor([[7, 8, 7, 9]])
    config, before = LoraConfig(**copy.deepcopy(naming)), base.model.embed_tokens(ids)
    model = get_peft_model(copy.deepcopy(base), config)
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert not torch.equal(model.get_input_embeddings()(ids)[0, 0], before[0, 0])
    assert all("embed_tokens" in getattr(config, key) for key in naming)
    model.save_pretrained(tmp_path)
    assert_agree(PeftModel.from_pretrained(base, tmp_path)(ids).logits, model(ids).logits)


def test_an_adapter_that_was_saved_without_its_embed_tokens_opens(tmp_path):
    model, ids = get_peft_model(tiny_model("kda", "cpu"), LoraConfig(init_lora_weights=False)), tokens("cpu", 1, 5)
    model.peft_config["default"].modules_to_save = ["embed_tokens"]
    model.save_pretrained(tmp_path)
    assert_agree(PeftModel.from_pretrained(tiny_model("kda", "cpu"), tmp_path)(ids).logits, model(ids).logits)


def test_lora_on_a_patched_convolution(impl, device):
    config = LoraConfig(r=2, target_modules=[], target_parameters=["conv1d.weight"], init_lora_weights=False)
    model, ids = get_peft_model(pair("qwen3_5_text", device, impl)[0], config), tokens(device, 2, 9)
    found = gradients(model, model(ids, labels=ids).loss)
    assert len(found) == 2 and all(x.any() for x in found.values())
    assert_agree(model(ids).logits, model.merge_and_unload()(ids).logits)


def test_an_adapter_around_a_patched_convolution_is_not_trained():
    (model, stock), ids = pair("qwen3_5_text"), tokens("cpu", 1, 9)
    model = get_peft_model(model, LoraConfig(r=192, target_modules=["conv1d"]))
    with pytest.raises(ValueError, match=r"conv1d\.weight in target_parameters"):
        model(ids)
    assert_agree(model.requires_grad_(False)(ids).logits, stock(ids).logits)
