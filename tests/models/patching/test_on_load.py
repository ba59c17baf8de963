import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
import transformers
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM, modeling_utils

import fla
from fla.models.patching import on_load
from tests.layers.common import assert_agree
from tests.models.common import tiny_model, tokens
from tests.models.patching.common import GDN, MAIN, SHARED, families, mixer_of, stock_model

VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}


@pytest.fixture(autouse=True)
def stop_afterwards():
    yield
    fla.patch_on_load(False)


def multimodal_config(**text):
    return AutoConfig.for_model("qwen3_5", text_config=SHARED | GDN | text, vision_config=dict(VISION))


def is_patched(model):
    return "patched by fla" in repr(mixer_of(model))


def assert_documents_stay_apart(model, stock):
    ids, positions = tokens("cpu", 1, 12), torch.tensor([[*range(5), *range(7)]])
    expected = torch.cat([stock(document, use_cache=False)[0] for document in ids.split([5, 7], 1)], 1)
    assert is_patched(model) and not is_patched(stock)
    assert_agree(model(ids, position_ids=positions, use_cache=False)[0], expected)


@families(among=[*MAIN, "qwen3_next", "olmo_hybrid", "qwen3_5_moe_text"])
def test_a_loaded_model_is_patched_until_that_is_stopped(family, tmp_path):
    stock = stock_model(family)
    stock.save_pretrained(tmp_path)
    fla.patch_on_load()
    fla.patch_on_load()
    model, info = type(stock).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    fla.patch_on_load(False)
    assert_documents_stay_apart(model, type(stock).from_pretrained(tmp_path))


@pytest.mark.parametrize("way", ["constructor", "from_config", "thread", "meta", "init_empty_weights"])
def test_a_built_model_is_patched_and_draws_the_same_weights(way):
    first = stock_model("qwen3_5_text")

    def build():
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(first.config) if way == "from_config" else type(first)(first.config)

    stock = build()
    fla.patch_on_load()
    context = {"meta": torch.device("meta"), "init_empty_weights": init_empty_weights()}.get(way)
    with context or contextlib.nullcontext(), ThreadPoolExecutor() as pool:
        model = pool.submit(build).result() if way == "thread" else build()
    if context:
        assert all(x.is_meta for x in model.parameters())
        model.to_empty(device="cpu").load_state_dict(stock.state_dict())
        for ours, theirs in zip(model.buffers(), stock.buffers(), strict=True):
            ours.copy_(theirs)
    assert_documents_stay_apart(model, stock)


@pytest.mark.parametrize("head", ["", "ForImageTextToText", "ForCausalLM", "ForTokenClassification"])
def test_each_class_of_a_multimodal_checkpoint_is_patched(head, tmp_path):
    auto = getattr(transformers, f"AutoModel{head}")
    auto.from_config(multimodal_config()).save_pretrained(tmp_path)
    stock = auto.from_pretrained(tmp_path)
    fla.patch_on_load()
    assert_documents_stay_apart(auto.from_pretrained(tmp_path), stock)


def test_a_classifier_that_builds_its_decoder_by_from_config_is_patched_as_a_whole():
    config = multimodal_config(pad_token_id=0)
    expected = repr(fla.patch(transformers.Qwen3_5ForSequenceClassification(config)))
    fla.patch_on_load()
    assert repr(transformers.Qwen3_5ForSequenceClassification(config)) == expected


def test_an_offloaded_model_is_patched(tmp_path):
    stock = stock_model("qwen3_5_text")
    stock.save_pretrained(tmp_path)
    fla.patch_on_load()
    places = {f"model.{name}": "cpu" for name in ("embed_tokens", "rotary_emb", "norm")}
    places |= {"model.layers": "disk", "lm_head": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    with torch.no_grad():
        assert_documents_stay_apart(model, stock)


@pytest.mark.slow
def test_a_quantised_model_is_patched(tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    stock_model("qwen3_5_text").save_pretrained(tmp_path)
    options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    fla.patch_on_load()
    model = AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert isinstance(mixer_of(model).out_proj, bitsandbytes.nn.Linear4bit)
    assert_documents_stay_apart(model, stock)


@pytest.mark.parametrize("way", ["from_pretrained", "from_config"])
def test_patching_waits_for_the_end_of_deepspeeds_init(way, tmp_path, monkeypatch):
    stock, events = stock_model("qwen3_5_text"), []
    stock.save_pretrained(tmp_path)

    @contextlib.contextmanager
    def zero_init(**_):
        events.append("init")
        yield
        events.append("end")
        monkeypatch.setattr(modeling_utils, "is_deepspeed_zero3_enabled", lambda: False)  # Nothing was sharded.

    monkeypatch.setitem(sys.modules, "deepspeed", Mock(zero=Mock(Init=zero_init)))
    monkeypatch.setitem(sys.modules, "deepspeed.runtime.zero", Mock())
    monkeypatch.setattr("transformers.integrations.deepspeed.initialize_weights_zero3", Mock())
    monkeypatch.setattr(modeling_utils, "is_deepspeed_zero3_enabled", lambda: True)
    monkeypatch.setattr(on_load, "patch", lambda model, impl: events.append((type(model), impl)))
    fla.patch_on_load(impl="reference")
    getattr(AutoModelForCausalLM, way)(tmp_path if way == "from_pretrained" else stock.config)
    assert events == ["init", "end", (type(stock), "reference")]


def test_other_models_are_left_alone():
    fla.patch_on_load()
    llama = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SHARED | {"layer_types": None}))
    for model in (llama, tiny_model("kda", "cpu"), stock_model("qwen3_5_text", layer_types=["full_attention"] * 2)):
        assert "patched" not in repr(model)


def test_a_refusal_is_raised_and_the_next_model_is_still_patched():
    fla.patch_on_load()
    with pytest.raises(ValueError, match="its convolution's activation is 'relu'"):
        stock_model("qwen3_5_text", hidden_act="relu")
    assert is_patched(stock_model("qwen3_5_text"))


def test_bad_arguments_change_nothing():
    with pytest.raises(ValueError, match="impl"):
        fla.patch_on_load(impl="fast")
    with pytest.raises(ValueError, match=r"fla\.patch takes a model"):
        fla.patch_on_load(torch.nn.Identity())
    assert not is_patched(stock_model("qwen3_5_text"))
