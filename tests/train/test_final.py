"""What final/ gives its next user."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

from fla.train import Trainer
from tests.train.common import FOREIGN, HYBRID, foreign_config, read_metrics, run, small_config

pytestmark = pytest.mark.usefixtures("on_cpu")


def continued(parent, model=(), **keys):
    return dataclasses.replace(small_config(tokenizer="bytes", **keys), model=dict(model), init_from=parent)


def add_weights(folder, tensors):
    """In a shard of their own, as published models have them."""
    own = Path(folder, "model.safetensors").rename(f"{folder}/a.safetensors")
    save_file(tensors, f"{folder}/b.safetensors", {"format": "pt"})
    places = dict.fromkeys(load_file(own), "a.safetensors") | dict.fromkeys(tensors, "b.safetensors")
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


@pytest.mark.parametrize("tied", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_what_was_not_trained_is_carried_over_even_if_the_parent_is_gone(tied):
    text = {key: value for key, value in FOREIGN["qwen3_5_text"].items() if key != "impl"}
    text |= {"vocab_size": 257, "tie_word_embeddings": tied}
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision, tie_word_embeddings=tied)
    (parent := AutoModelForImageTextToText.from_config(config)).save_pretrained("parent")
    names = {*load_file("parent/model.safetensors"), "mtp.fc.weight"}
    add_weights("parent", {"mtp.fc.weight": (mtp := torch.randn(3, 5).bfloat16())})
    Path("parent/preprocessor_config.json").write_text('{"patch_size": 16}')

    trainer = Trainer(config := continued("parent", {"rope_theta": 7.0}, save_every=2, output="unbroken"))
    torch.testing.assert_close(trainer.model.model.state_dict(), parent.model.language_model.state_dict())
    list(trainer.run())
    run(config := dataclasses.replace(config, output="out"), until=3)
    shutil.rmtree("parent")
    assert run(config) == [3, 4] and read_metrics("out") == read_metrics("unbroken")
    assert run(config) == []
    run(continued("out/final", steps=1, learning_rate=1e-30, output="second"))

    for folder in ("unbroken/final", "out/final", "second/final"):
        stored = load_file(f"{folder}/model.safetensors")
        assert stored.keys() == names and torch.equal(stored["mtp.fc.weight"], mtp)
        assert Path(folder, "preprocessor_config.json").read_text() == '{"patch_size": 16}'
        whole = AutoModelForImageTextToText.from_pretrained(folder)
        assert whole.config.architectures == ["Qwen3_5ForConditionalGeneration"]
        assert whole.config.text_config.rope_parameters["rope_theta"] == 7
        torch.testing.assert_close(whole.model.visual.state_dict(), parent.model.visual.state_dict())
        torch.testing.assert_close(whole.model.language_model.state_dict(), trainer.model.model.state_dict())
        torch.testing.assert_close(
            AutoModelForCausalLM.from_pretrained(folder).state_dict(), trainer.model.state_dict()
        )


def test_a_text_model_keeps_its_mtp_layers():
    run(foreign_config("qwen3_next", steps=1, output="parent"))
    Path("parent/final/training.json").unlink()
    names = load_file("parent/final/model.safetensors").keys()
    add_weights("parent/final", {"mtp.fc.weight": torch.ones(2)})
    run(continued("parent/final", steps=1, output="out"))
    assert load_file("out/final/model.safetensors").keys() == {*names, "mtp.fc.weight"}


def test_no_trained_weight_is_carried_over_under_an_older_name():
    """GPT-2 lets attn.bias pass as a leftover mask, and that pattern also matches c_attn.bias."""
    config = AutoConfig.for_model("gpt2", vocab_size=257, **FOREIGN["gpt2"])
    AutoModelForCausalLM.from_config(config).transformer.save_pretrained("parent")
    list((trainer := Trainer(continued("parent", steps=1, output="out"))).run())
    saved = AutoModelForCausalLM.from_pretrained("out/final")
    torch.testing.assert_close(saved.state_dict(), trainer.model.state_dict())


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 9.0}, "max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("config", "first", "second"),
    [
        (foreign_config("llama"), 32, 48),
        (foreign_config("llama", {"max_position_embeddings": 40}), 40, 48),
        (foreign_config("llama", DYNAMIC), 16, 16),
        (small_config(HYBRID), 32, 48),
        (small_config(), 2048, 2048),
        (small_config({"max_position_embeddings": 16}), 32, 48),
    ],
    ids=["llama", "stated", "dynamic", "hybrid", "kda", "kda stated"],
)
def test_the_config_states_the_trained_length(config, first, second):
    run(dataclasses.replace(config, steps=1, output="first"))
    run(continued("first/final", steps=1, seq_len=48, output="second"))
    folders = ("first/checkpoints/step-00000001", "first/final", "second/final")
    assert [AutoConfig.from_pretrained(x).max_position_embeddings for x in folders] == [first, first, second]


@pytest.mark.parametrize("config", [foreign_config("llama"), small_config()], ids=["llama", "kda"])
def test_the_padding_token_serves_a_classifier_and_still_trains_in_a_second_phase(config):
    run(dataclasses.replace(config, steps=1, output="first"))
    classifier = AutoModelForSequenceClassification.from_pretrained("first/final")
    padded, alone = classifier(torch.tensor([[5, 6, 256], [5, 6, 7]])), classifier(torch.tensor([[5, 6]]))
    torch.testing.assert_close(padded.logits[:1], alone.logits)
    trainer = Trainer(continued("first/final", steps=1, weight_decay=0))
    before = (embedding := trainer.model.get_input_embeddings().weight).clone()
    list(trainer.run())
    assert (embedding[256] != before[256]).all() and torch.equal(embedding[200], before[200])


def test_the_fused_losses_are_saved_as_flash_linear_attention_takes_them():
    run(small_config({"model_type": "gated_deltanet"}, steps=1, output="out"))
    saved = json.loads(Path("out/final/config.json").read_text())
    assert saved["fuse_linear_cross_entropy"] and not saved["fuse_cross_entropy"]
    assert Trainer(continued("out/final")).model.config.fuse_cross_entropy


@pytest.mark.parametrize("as_list", [False, True])
def test_only_a_stored_run_may_have_the_key_that_never_gave_a_norm(as_list):
    def hybrid(**keys):
        attn = HYBRID["attn"] | keys
        return small_config(HYBRID | {"attn": [attn] if as_list else attn}, save_every=2, output="out")

    with pytest.raises(ValueError, match="norm_qk"):
        Trainer(hybrid(qk_norm=True))
    run(dataclasses.replace(hybrid(), output="unbroken"))
    run(hybrid(), until=2)
    stored = Path("out/config.yaml")
    heading = stored.read_text().partition("\n")[0]
    stored.write_text(f"{heading}\n{json.dumps(dataclasses.asdict(hybrid(qk_norm=True)))}")
    assert run(hybrid(qk_norm=True)) == [3, 4] and read_metrics("out") == read_metrics("unbroken")
