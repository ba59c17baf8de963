"""The examples of docs/fine-tuning.md, on tiny models in place of those that they name, and the toy family."""

import functools
import json
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import fla
from fla.data.tokenizer import byte_tokenizer
from tests.layers.common import assert_agree
from tests.models.common import VARIANTS, tiny_model
from tests.models.patching.common import MAIN, stock_model

ROOT = Path(__file__).parents[3]
WORDS = ["one", "three", "eleven", "a hundred"] * 2


def example(word, page="docs/fine-tuning.md"):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    (code,) = (block for block in blocks if word in block)
    return code


def test_the_recipe_for_a_new_family(tmp_path, monkeypatch):
    exec(example("test_toy_family", "CONTRIBUTING.md"), found := {})
    found["test_toy_family"](tmp_path, monkeypatch)


@pytest.fixture(params=[*MAIN, "kda", "gdn-hybrid"])
def names(request, tmp_path, monkeypatch):
    """What the page's first step leaves, in a folder with the data."""
    trl, ours = pytest.importorskip("trl"), request.param in VARIANTS
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    for name in ("SFTConfig", "DPOConfig", "GRPOConfig"):
        quick = {"num_train_epochs": 2, "use_cpu": not torch.cuda.is_available(), "bf16": False, "report_to": "none"}
        monkeypatch.setattr(trl, name, functools.partial(getattr(trl, name), **quick))
    chats = [[{"role": "user", "content": f"Say {x}"}, {"role": "assistant", "content": x}] for x in WORDS]
    Path("chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    pairs = [{"prompt": f"Say {x}: ", "chosen": x, "rejected": "no"} for x in WORDS]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    Path("prompts.jsonl").write_text("\n".join(json.dumps({"prompt": pair["prompt"]}) for pair in pairs[:2]))
    (tiny_model if ours else stock_model)(request.param, "cpu", vocab_size=257).save_pretrained("start")
    byte_tokenizer().save_pretrained("start")
    found = {}
    code = re.sub('name = ".*"', 'name = "start"', example("fla.patch("))
    code = code.replace("ImageTextToText", "CausalLM").replace("AutoProcessor", "AutoTokenizer")  # No vision tower
    exec(code.replace("fla.patch", "") if ours else code, found)
    yield found
    fla.patch_on_load(False)


@pytest.mark.slow
@pytest.mark.parametrize("word", ['SFTConfig("tuned"', "DPOTrainer", "LoraConfig", "GRPOTrainer"])
def test_training_leaves_a_folder_with_the_tuned_model(word, names, device):
    exec(example(word), names)
    model, trainer = names["model"].eval(), names["trainer"]
    ids = torch.tensor([names["processor"].encode("user: Say one")], device=device)
    start, tuned = (AutoModelForCausalLM.from_pretrained(name).to(device)(ids).logits for name in ("start", "tuned"))
    assert_agree(tuned, model(ids).logits)
    assert trainer.state.global_step >= 2 and not torch.equal(tuned, start)
    if word == "GRPOTrainer":
        assert ("patched by fla" in str(trainer.ref_model)) == ("patched by fla" in str(model))
    elif word != "DPOTrainer":
        batch = next(iter(trainer.get_train_dataloader()))
        del batch["labels"]
        documents = batch["input_ids"][0].split(batch["cu_seq_lens_q"].diff().tolist())
        expected = [model(document[None]).logits for document in documents if len(document)]
        assert len(expected) >= len(WORDS)
        assert_agree(model(**batch).logits, torch.cat(expected, 1))
