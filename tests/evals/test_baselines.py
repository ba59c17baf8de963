"""The perplexity of transformers' own models, alone and beside ours."""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, ByT5Tokenizer

from fla.data import encoding
from fla.data.tokenizer import byte_tokenizer
from fla.evals import perplexity
from fla.evals.perplexity import evaluate, main
from tests.evals.test_perplexity import DOCUMENTS, build
from tests.models.patching.common import MODELS, families, stock_model

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
GROUPED = {"num_key_value_heads": 1}
IN_PIECES = {"llama": GROUPED, "mistral": GROUPED | {"sliding_window": 8}, "gpt2": {}}
WHOLE = {
    "mamba": {},
    "openai-gpt": {},
    "jamba": GROUPED | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "use_mamba_kernels": False},
}


def baseline(model_type, kind=AutoModelForCausalLM, **keys):
    torch.manual_seed(0)
    keys = SIZES | {"vocab_size": 384, "initializer_range": 0.3} | (IN_PIECES | WHOLE).get(model_type, {}) | keys
    return kind.from_config(AutoConfig.for_model(model_type, **keys))


@torch.no_grad()
def loss_of_one_pass(model, context=1000):
    """A call for each window, with no cache."""
    rows = [torch.tensor([256, *text.encode()]) for text in DOCUMENTS]
    windows = [pair for ids in rows for pair in zip(ids[:-1].split(context), ids[1:].split(context), strict=True)]
    logits = torch.cat([model.eval()(inputs[None], use_cache=False).logits[0] for inputs, _ in windows])
    return pytest.approx(F.cross_entropy(logits, torch.cat([targets for _, targets in windows])).item(), rel=1e-5)


def save(name, model, tokenizer=None):
    model.save_pretrained(name)
    (tokenizer or byte_tokenizer()).save_pretrained(name)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(encoding, "PIECE", 50)
    Path("a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS))


@pytest.mark.parametrize("model_type", IN_PIECES | WHOLE)
def test_each_kind_of_cache_gives_the_loss_of_one_pass(model_type, caplog):
    model, lengths = baseline(model_type).train(), []  # GPT-2 has dropout.
    model.lm_head.register_forward_pre_hook(lambda module, args: lengths.append(args[0].shape[1]))
    result = evaluate(model, byte_tokenizer(), DOCUMENTS, piece_size=13)
    assert max(lengths) == (88 if model_type in WHOLE else 13) and model.training
    assert ("only --context bounds its calls" in caplog.text) == (model_type in WHOLE)
    assert result["loss"] == loss_of_one_pass(model)


@families(quick=["qwen3_5_text"], among=[name for name in MODELS if name != "glm5_next_text"])
def test_transformers_delta_rule_models_give_the_loss_of_one_pass(family):
    model = stock_model(family, vocab_size=257)
    assert evaluate(model, byte_tokenizer(), DOCUMENTS, piece_size=29)["loss"] == loss_of_one_pass(model)


@families(quick=["qwen3_5_text"], among=[name for name in MODELS if name != "glm5_next_text"])
def test_the_command_patches_them(family, monkeypatch):
    def watched(model, *arguments):
        assert any(hasattr(module, "fla_patch") for module in model.modules())
        return evaluate(model, *arguments)

    monkeypatch.setattr(perplexity, "evaluate", watched)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # The tolerance is float32's on a CPU.
    save("model", model := stock_model(family, vocab_size=257))
    main(["model", "--data", "a.jsonl", "--piece-size", "29"])
    assert json.loads(Path("perplexity.json").read_text())["loss"] == loss_of_one_pass(model)


def test_a_hybrid_with_no_softmax_layer_is_scored():
    model = stock_model("qwen3_5_text", vocab_size=257, num_hidden_layers=1, layer_types=["linear_attention"])
    assert evaluate(model, byte_tokenizer(), DOCUMENTS, piece_size=29)["loss"] == loss_of_one_pass(model)


@pytest.mark.parametrize("model_type", ["kda", "llama", "mamba"])
@pytest.mark.parametrize(("context", "piece_size"), [(22, 2048), (31, 7)])
def test_a_context_starts_the_state_afresh(model_type, context, piece_size):
    model = build("kda")[0] if model_type == "kda" else baseline(model_type)
    result = evaluate(model, byte_tokenizer(), DOCUMENTS, piece_size, context)
    assert result["loss"] == loss_of_one_pass(model, context)
    assert (result["documents"], result["tokens"], result["by_position"][-1]["first"]) == (2, 92, 16)


def test_only_rotary_positions_go_past_their_limit_and_only_if_asked(caplog):
    table, rotary = (baseline(name, max_position_embeddings=16) for name in ("gpt2", "llama"))
    with pytest.raises(ValueError, match="--context 16 keeps to them"):
        evaluate(table, byte_tokenizer(), DOCUMENTS, context=17)
    for model in (table, rotary):
        result = evaluate(model, byte_tokenizer(), DOCUMENTS)
        assert (result["context"], result["loss"]) == (16, loss_of_one_pass(model, 16))
    assert "positions" not in caplog.text
    assert evaluate(rotary, byte_tokenizer(), DOCUMENTS, piece_size=20, context=1000)["loss"] == loss_of_one_pass(
        rotary
    )
    assert caplog.text.count("longer than the 16 positions") == 1


def test_angles_that_depend_on_the_length_give_the_loss_of_one_pass():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model, same = (baseline("llama", max_position_embeddings=16, rope_parameters=dict(rope)) for _ in range(2))
    assert evaluate(model, byte_tokenizer(), DOCUMENTS, piece_size=20, context=1000)["loss"] == loss_of_one_pass(same)


def test_an_encoder_is_refused():
    with pytest.raises(ValueError, match="is not causal"):
        evaluate(baseline("bert"), byte_tokenizer(), DOCUMENTS)


def test_the_command_scores_several_models(capsys):
    kda, llama, uniform = build("kda")[0], baseline("llama"), baseline("llama")
    uniform.lm_head.weight.data.zero_()
    save("kda", kda)
    save("llama", llama)
    save("uniform", uniform, ByT5Tokenizer())
    main(["kda", "--data", "a.jsonl", "llama", "--context", "40"])
    results = json.loads(Path("perplexity.json").read_text())
    assert [(result["model"], result["context"], result["loss"]) for result in results] == [
        ("kda", 40, loss_of_one_pass(kda, 40)),
        ("llama", 40, loss_of_one_pass(llama, 40)),
    ]
    printed = " ".join(capsys.readouterr().out.split())
    assert f"| llama | 2 | 92 | 92 | {results[1]['loss']:.4f} |" in printed and "note" not in printed
    assert "| 2 to 3 | {:.4f} | {:.4f} |".format(*(result["by_position"][1]["loss"] for result in results)) in printed

    main(["kda", "uniform", "--data", "a.jsonl"])
    assert json.loads(Path("perplexity.json").read_text())[1]["bits_per_byte"] == pytest.approx(math.log2(384))
    assert "only bits_per_byte compares" in capsys.readouterr().out


def test_a_bad_model_costs_no_other_its_result():
    save("llama", baseline("llama"))
    save("headless", baseline("llama", AutoModel))
    for other, message in {"./missing/run/final": "not a folder", "llama": "given twice"}.items():
        with pytest.raises(SystemExit, match=message):
            main(["llama", other, "--data", "a.jsonl"])
    assert not Path("perplexity.json").exists()
    with pytest.raises(SystemExit, match=r"headless: .* lm_head\.weight is missing"):
        main(["llama", "headless", "--data", "a.jsonl"])
    assert [result["model"] for result in json.loads(Path("perplexity.json").read_text())] == ["llama"]


def test_token_ids_are_not_scored_under_two_tokenizers():
    save("bytes", baseline("llama"))
    save("shifted", baseline("llama"), ByT5Tokenizer())
    Path("ids.jsonl").write_text('{"input_ids": [104, 105]}')
    with pytest.raises(SystemExit, match=r"ids\.jsonl, line 1: token ids belong to one tokenizer"):
        main(["bytes", "shifted", "--data", "ids.jsonl"])
