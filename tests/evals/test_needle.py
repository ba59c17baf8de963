import json
import math
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from fla.data.tokenizer import byte_tokenizer
from fla.evals.needle import evaluate, main
from tests.evals.test_perplexity import build
from tests.train.common import foreign_config, model_config, write_documents

PROMPT = r"(?s)(.*) The pass key is (\d{5})\. Note that the pass key is \2\.(.*) Now give the pass key\."


def reader(window):
    """A model that reads the key off the last `window` bytes that it was given, and the texts that it was given."""
    model, tokenizer = build("kda")
    texts = []

    def answer(module, args, kwargs, output):
        ids = kwargs["input_ids"][0].tolist()
        texts.append(text := bytes(ids[1:]).decode())
        found = re.search(r"key is( \d{5})\.", text[-window:])
        output.logits.zero_()[0, -6:] = 50 * F.one_hot(torch.tensor(list(found[1].encode())), 257) if found else 0

    model.register_forward_hook(answer, with_kwargs=True)
    return model, tokenizer, texts


def test_a_model_with_a_window_finds_just_the_keys_in_it():
    model, tokenizer, texts = reader(window=300)
    cells = evaluate(model.train(), tokenizer, [800, 200, 400], [0, 0.5, 1], samples=2)
    assert [(cell["length"], cell["depth"]) for cell in cells[:4]] == [(200, 0), (200, 0.5), (200, 1), (400, 0)]
    assert [cell["accuracy"] for cell in cells] == [1, 1, 1, 0, 1, 1, 0, 0, 1]
    assert [cell["loss"] for cell in cells[2:4]] == pytest.approx([0, 6 * math.log(257)], abs=1e-4)
    assert model.training
    keys = []
    for text, cell in zip(texts, (cell for cell in cells for _ in range(2)), strict=True):
        before, key, after = re.match(PROMPT, text).groups()
        assert len(text) + 2 == cell["length"] and text.endswith(key[:4])
        assert abs(len(before) - cell["depth"] * len(before + after)) <= 13
        assert (before[-1:] or ".") == (after[-1:] or ".") == "."
        keys.append(key)
    assert keys == keys[:2] * 9 and keys[0] != keys[1]


def test_text_with_no_sentences_or_with_a_special_token_stays_text():
    model, tokenizer, texts = reader(window=10**6)
    evaluate(model, tokenizer, [1000], [0.5], samples=1, haystack="<|endoftext|>" * 999)
    before, _, after = re.match(PROMPT, texts[0]).groups()
    assert abs(len(before) - len(after)) <= 200 and "<|endoftext|>" in after


def foreign(model_type):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(model_config(foreign_config(model_type).model)).eval(), byte_tokenizer()


@pytest.mark.parametrize("make", [lambda: build("gated_deltanet"), lambda: foreign("llama")], ids=["ours", "llama"])
def test_pieces_give_the_loss_of_one_pass(make):
    (model, tokenizer), calls = make(), []
    model.lm_head.register_forward_pre_hook(lambda module, args: calls.append(args[0].shape[1]))
    pieces, whole = (evaluate(model, tokenizer, [130], [0.5], 1, piece_size=size)[0]["loss"] for size in (63, 2048))
    assert [size for size in calls if size > 2] == [63, 63, 3, 129]
    assert pieces == pytest.approx(whole, rel=1e-5)


def test_the_command_writes_a_table_and_a_plot_and_keeps_to_a_table_of_positions(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    gpt2 = AutoModelForCausalLM.from_config(model_config(foreign_config("gpt2", {"n_positions": 128}).model))
    for name, model in {"kda": build("kda")[0], "gpt2": gpt2}.items():
        model.lm_head.weight.data.zero_()
        for part in (model, byte_tokenizer()):
            part.save_pretrained(name)
    write_documents("text.jsonl", ["One sentence. And another!"])
    main(["kda", "gpt2", "--lengths", "128", "256", "--depths", "0", "1", "--samples", "1", "--data", "text.jsonl"])
    kda, gpt2 = json.loads(Path("needle.json").read_text())
    assert kda["cells"][3] == {"length": 256, "depth": 1, "accuracy": 0, "loss": pytest.approx(6 * math.log(257))}
    assert [cell["length"] for cell in gpt2["cells"]] == [128, 128]
    assert "| 100% | 0% (33.3) | 0% (33.3) |" in " ".join(capsys.readouterr().out.split())
    assert Path("needle.png").read_bytes().startswith(b"\x89PNG")

    Path("ids.jsonl").write_text('{"input_ids": [1, 2]}\n')
    for line, message in {
        "kda --depths 50": "depths must be from 0",
        "kda --lengths 64": "64 is too short: the needle and the question take 102",
        "kda --samples 0": "samples",
        "kda --column text": "--column belongs to --data",
        "kda --data ids.jsonl": "give text",
        "gpt2": "every length is past the model's 128 positions",
    }.items():
        with pytest.raises(SystemExit, match=message):
            main(line.split())
