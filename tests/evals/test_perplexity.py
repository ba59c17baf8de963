import json
import math

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset, DatasetDict
from transformers import AutoModelForCausalLM, ByT5Tokenizer

from fla.data import encoding
from fla.data.tokenizer import byte_tokenizer
from fla.evals.perplexity import evaluate, main
from tests.train.common import model_config, write_documents

DOCUMENTS = ["The state carries over from piece to piece.\n" * 2, "né\n"]


def build(model_type):
    torch.manual_seed(0)
    # Large weights, so that a dropped state shows in the loss.
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_heads": 2, "head_dim": 16, "initializer_range": 0.3}
    tokenizer = byte_tokenizer()
    config = model_config({"model_type": model_type, "impl": "reference"} | sizes)
    return AutoModelForCausalLM.from_config(config).eval(), tokenizer


@pytest.mark.parametrize("model_type", ["kda", "gated_deltanet"])
@pytest.mark.parametrize("piece_size", [1, 29, 2048])
def test_pieces_give_the_loss_of_one_pass(model_type, piece_size, monkeypatch):
    monkeypatch.setattr(encoding, "PIECE", 50)
    model, tokenizer = build(model_type)
    rows = [torch.tensor([256, *text.encode()]) for text in DOCUMENTS]
    losses = [F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none") for ids in rows]
    lengths = []
    model.lm_head.register_forward_pre_hook(lambda module, args: lengths.append(args[0].shape[1]))
    result = evaluate(model, tokenizer, DOCUMENTS, piece_size)
    assert max(lengths) <= piece_size
    assert result["loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)
    for row in result["by_position"]:
        expected = torch.cat([loss[row["first"] - 1 : row["last"]] for loss in losses])
        assert (row["tokens"], row["loss"]) == (len(expected), pytest.approx(expected.mean().item(), rel=1e-4))


def test_the_command_scores_a_uniform_model(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, tokenizer = build("kda")
    model.lm_head.weight.data.zero_()
    model.save_pretrained("final")
    tokenizer.save_pretrained("final")
    for index, text in enumerate(DOCUMENTS):
        (tmp_path / f"{index}.txt").write_text(text, encoding="utf-16")
    main(["final", "--data", "*.txt", "--output", "scores/result.json"])
    counts = {"documents": 2, "bytes": 92, "tokens": 92}
    scores = {"loss": math.log(257), "perplexity": 257, "bits_per_byte": math.log2(257)}
    result = json.loads((tmp_path / "scores/result.json").read_text())
    rows = result.pop("by_position")
    assert [(row["first"], row["tokens"]) for row in rows] == [
        (1, 2),
        (2, 4),
        (4, 5),
        (8, 8),
        (16, 16),
        (32, 32),
        (64, 25),
    ]
    assert (tmp_path / "scores/result.png").read_bytes().startswith(b"\x89PNG")
    assert (result.pop("model"), result.pop("data")) == ("final", "*.txt")
    assert result == pytest.approx(counts | scores, rel=1e-5)
    assert "bits_per_byte 8.0056 positions tokens loss 1 to 1 2 5.5491" in " ".join(capsys.readouterr().out.split())

    (tmp_path / "a.csv").write_text("id;body\n1;one\n2;three\n3;five\n")
    main(["final", "--data", "a.csv", "--column", "body", "--max-documents", "2"])
    assert json.loads((tmp_path / "perplexity.json").read_text())["tokens"] == 8

    with pytest.raises(SystemExit, match="subfolder final"):
        main([".", "--data", "*.txt"])
    with pytest.raises(SystemExit, match="not a folder"):
        main(["./runs/missing/final", "--data", "*.txt"])
    ByT5Tokenizer().save_pretrained("other")
    with pytest.raises(SystemExit, match="not the one that final was trained with"):
        main(["final", "--data", "*.txt", "--tokenizer", "other"])
    with pytest.raises(SystemExit, match="piece_size"):
        main(["final", "--data", "*.txt", "--piece-size", "0"])


@pytest.mark.parametrize(
    ("arguments", "split", "tokens"),
    [(["saved"], "validation", 2), (["saved", "--split", "test"], "test", 3), (["*.jsonl"], "validation", 2)],
)
def test_the_result_names_the_split(arguments, split, tokens, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in build("kda"):
        part.save_pretrained("final")
    texts = {"train": ["a"], "validation": ["bb"], "test": ["ccc"]}
    DatasetDict({name: Dataset.from_dict({"text": own}) for name, own in texts.items()}).save_to_disk("saved")
    for name, own in texts.items():
        write_documents(f"{name}.jsonl", own)
    main(["final", "--data", *arguments])
    result = json.loads((tmp_path / "perplexity.json").read_text())
    assert (result["split"], result["tokens"]) == (split, tokens)


@pytest.mark.parametrize("flag", ["--data", "--max-documents"])
def test_a_repeated_flag_is_refused(flag):
    with pytest.raises(SystemExit, match=f"{flag} is given twice, as 1 and as 2"):
        main(["final", flag, "1", flag, "2"])
