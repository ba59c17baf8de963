import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from fla.evals.perplexity import evaluate, main
from fla.train.model_config import build_model_config
from fla.train.tokenizer import byte_tokenizer

DOCUMENTS = ["The state carries over from piece to piece.\n" * 2, "né\n"]


def build(model_type):
    torch.manual_seed(0)
    # Large weights, so that a dropped state shows in the loss.
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_heads": 2, "head_dim": 16, "initializer_range": 0.3}
    tokenizer = byte_tokenizer()
    config = build_model_config({"model_type": model_type, "impl": "reference"} | sizes, tokenizer)
    return AutoModelForCausalLM.from_config(config).eval(), tokenizer


@pytest.mark.parametrize("model_type", ["kda", "gated_deltanet"])
@pytest.mark.parametrize("piece_size", [1, 29, 2048])
def test_pieces_give_the_loss_of_one_pass(model_type, piece_size):
    model, tokenizer = build(model_type)
    rows = [torch.tensor([[256, *text.encode()]]) for text in DOCUMENTS]
    nats = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
    assert evaluate(model, tokenizer, DOCUMENTS, piece_size)["loss"] == pytest.approx(nats / 92, rel=1e-5)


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
    assert (result.pop("model"), result.pop("data")) == ("final", "*.txt")
    assert result == pytest.approx(counts | scores, rel=1e-5)
    assert capsys.readouterr().out.split()[-2:] == ["bits_per_byte", "8.0056"]

    with pytest.raises(SystemExit, match="subfolder final"):
        main([".", "--data", "*.txt"])
    with pytest.raises(SystemExit, match="not a folder"):
        main(["./runs/missing/final", "--data", "*.txt"])
    with pytest.raises(SystemExit, match="piece size"):
        main(["final", "--data", "*.txt", "--piece-size", "0"])
