"""lm-evaluation-harness on our models, offline, with the tasks in evals/tasks."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import AutoModel, AutoModelForCausalLM, ByT5Tokenizer, PreTrainedTokenizerFast

from fla.data.tokenizer import SEPARATOR, byte_tokenizer
from fla.evals.harness import main
from tests.evals.test_baselines import baseline
from tests.models.common import VARIANTS, greedy_by_full_passes, tiny_model

ROOT = Path(__file__).parents[2]
SAMPLES = [json.loads(line) for line in (ROOT / "evals/tasks/sample.jsonl").read_text("utf-8").splitlines()]
PROMPTS = [sample["prompt"] for sample in SAMPLES]
PAIRS = [(sample["prompt"], choice) for sample in SAMPLES for choice in sample["choices"]]
START = 256


def save(variant, folder):
    """A folder like the trainer's. Most prompts are longer than a recurrent model's max_position_embeddings."""
    ids = {"vocab_size": 257, "bos_token_id": START, "eos_token_id": START}
    model = tiny_model(variant, "cpu", max_position_embeddings=128 if variant == "gdn-hybrid" else 16, **ids)
    with torch.no_grad():
        model.lm_head.weight[128:] = 0  # Bytes outside ASCII would all decode to the same replacement character.
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save("kda", tmp_path_factory.mktemp("model"))


@pytest.fixture
def load():
    pytest.importorskip("lm_eval")
    from fla.evals.harness_model import DeltaLM

    return lambda folder, **options: DeltaLM(str(folder), **options)


def ask(lm, kind, arguments):
    from lm_eval.api.instance import Instance

    return getattr(lm, kind)([Instance(kind, {}, args, index) for index, args in enumerate(arguments)])


@torch.no_grad()
def direct_score(model, context, text):
    """The log-likelihood of `text` after the ids `context`."""
    ids = torch.tensor([*context, *text.encode()], device=model.device)
    scores = model(ids[None, :-1]).logits[0].double().log_softmax(-1).gather(1, ids[1:, None])
    return scores[len(context) - 1 :].sum().item()


@pytest.mark.parametrize("variant", VARIANTS)
def test_batches_of_1_and_4_match_direct_passes(variant, load, tmp_path):
    assert [len(prompt.encode()) for prompt in PROMPTS] == [5, 19, 44, 70]
    save(variant, tmp_path)
    alone, batched = load(tmp_path, batch_size=1), load(tmp_path, batch_size=4)
    model = alone.model
    scores = [direct_score(model, prompt.encode(), choice) for prompt, choice in PAIRS]
    totals = [direct_score(model, [START], prompt) for prompt in PROMPTS]
    rows = [torch.tensor([list(prompt.encode())], device=model.device) for prompt in PROMPTS]
    texts = [bytes(greedy_by_full_passes(model, row, 8)[0, -8:].tolist()).decode() for row in rows]
    assert len(set(texts)) == 4

    for lm in (alone, batched):
        assert [score for score, _ in ask(lm, "loglikelihood", PAIRS)] == pytest.approx(scores, rel=1e-4)
        assert ask(lm, "loglikelihood_rolling", [(prompt,) for prompt in PROMPTS]) == pytest.approx(totals, rel=1e-4)
        assert ask(lm, "generate_until", [(prompt, {"until": [], "max_gen_toks": 8}) for prompt in PROMPTS]) == texts


def test_max_length_cuts_contexts_and_makes_windows(load, folder):
    lm, text = load(folder, max_length=22), PROMPTS[2]
    ((score, _),) = ask(lm, "loglikelihood", [(text, " x")])
    assert score == pytest.approx(direct_score(lm.model, text[-21:].encode(), " x"), rel=1e-4)
    windows = direct_score(lm.model, [START], text[:22]) + direct_score(lm.model, text[21].encode(), text[22:])
    assert ask(lm, "loglikelihood_rolling", [(text,)]) == pytest.approx([windows], rel=1e-4)


@pytest.mark.parametrize("name", ["llama", "gdn-hybrid"])
def test_softmax_attention_is_scored_within_the_length_that_it_was_trained_for(name, load, tmp_path):
    keys = {"vocab_size": 257, "max_position_embeddings": 22}
    (baseline(name, **keys) if name == "llama" else tiny_model(name, "cpu", **keys)).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    lm, text = load(tmp_path), PROMPTS[2]
    windows = direct_score(lm.model, [START], text[:22]) + direct_score(lm.model, text[21].encode(), text[22:])
    assert ask(lm, "loglikelihood_rolling", [(text,)]) == pytest.approx([windows], rel=1e-4)
    whole = ask(load(tmp_path, max_length=64), "loglikelihood_rolling", [(text,)])
    assert whole == pytest.approx([direct_score(lm.model, [START], text)], rel=1e-4) != [windows]


@pytest.mark.parametrize(
    ("arguments", "cause"), [(["bert"], "is not causal"), (["llama", AutoModel], r"lm_head\.weight is missing")]
)
def test_a_model_whose_scores_would_mean_nothing_is_refused(load, tmp_path, arguments, cause):
    baseline(*arguments).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=cause):
        load(tmp_path)


def marking(template, **marks):
    """The byte tokenizer, with another model's habits."""
    backend = byte_tokenizer().backend_tokenizer
    backend.post_processor = TemplateProcessing(template.replace("#", SEPARATOR), special_tokens=[(SEPARATOR, START)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=SEPARATOR, **marks)


@pytest.mark.parametrize(
    ("tokenizer", "add_bos_token"),
    [
        pytest.param(None, True, id="saved"),
        pytest.param(byte_tokenizer(), True, id="given"),
        pytest.param(marking("$A"), True, id="only an end token"),
        pytest.param(marking("# $A", bos_token=SEPARATOR), None, id="adds a start"),
        pytest.param(marking("# $A #", bos_token=SEPARATOR), None, id="adds both"),
    ],
)
def test_every_kind_of_request_follows_one_start_token(tokenizer, add_bos_token, load, folder):
    lm, text = load(folder, tokenizer=tokenizer, add_bos_token=add_bos_token), PROMPTS[0]
    total, prompt = direct_score(lm.model, [START], text), [START, *text.encode()]
    assert ask(lm, "loglikelihood_rolling", [(text,)]) == pytest.approx([total], rel=1e-4)
    scores = [score for score, _ in ask(lm, "loglikelihood", [("", text), (text, " 4")])]
    assert scores == pytest.approx([total, direct_score(lm.model, prompt, " 4")], rel=1e-4)
    continued = greedy_by_full_passes(lm.model, torch.tensor([prompt], device=lm.model.device), 4)[0, -4:]
    assert ask(lm, "generate_until", [(text, {"until": [], "max_gen_toks": 4})]) == [bytes(continued.tolist()).decode()]


def test_a_text_that_spells_the_start_token_gets_no_second(load, folder):
    lm, text = load(folder, tokenizer=marking("$A", split_special_tokens=False)), PROMPTS[0]
    expected = direct_score(lm.model, [START], text)
    assert ask(lm, "loglikelihood_rolling", [(SEPARATOR + text,)]) == pytest.approx([expected], rel=1e-4)


def test_a_tokenizer_that_can_only_append_an_end_token(load, folder):
    lm = load(folder, tokenizer=ByT5Tokenizer())
    assert len(lm.tok_encode("abc")) == 3 and lm.tok_batch_encode(["abc"])[0].shape == (1, 3)
    with pytest.raises(ValueError, match="add_bos_token=False"):
        load(folder, tokenizer=ByT5Tokenizer(), add_bos_token=True)


def test_a_bfloat16_model_is_summed_in_float32(load, folder):
    lm, text = load(folder, dtype="bfloat16"), PROMPTS[3]
    assert lm.model.dtype == torch.bfloat16
    assert ask(lm, "loglikelihood_rolling", [(text,)]) == pytest.approx([direct_score(lm.model, [START], text)], 1e-5)


def test_automatic_batch_size_needs_a_length_only_where_the_harness_knows_none(load, folder):
    options = {"batch_size": "auto", "max_batch_size": 2}
    lm, text = load(folder, **options), PROMPTS[0]
    assert ask(lm, "loglikelihood", [(text, " 4")])[0][0] == pytest.approx(
        direct_score(lm.model, text.encode(), " 4"), rel=1e-4
    )
    with pytest.raises(ValueError, match="add max_length"):
        ask(lm, "loglikelihood_rolling", [(text,)])
    assert ask(load(folder, max_length=8, **options), "loglikelihood_rolling", [(text,)]) == pytest.approx(
        [direct_score(lm.model, [START], text)], rel=1e-4
    )


def test_bad_model_arguments(load, folder, tmp_path):
    with pytest.raises(FileNotFoundError, match="subfolder final"):
        load(tmp_path)
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        load(tmp_path / "missing")
    with pytest.raises(ValueError, match="max_length must be a positive integer"):
        load(folder, max_length=0)
    with pytest.raises(ValueError, match="add_bos_token must be true or false"):
        load(folder, add_bos_token="no")
    with pytest.raises(ValueError, match="'cuda:99' is not among"):
        load(folder, device="cuda:99")


def test_defaults_yield_to_flags_and_to_the_config_file(load, tmp_path, monkeypatch, device):
    from lm_eval._cli import HarnessCLI
    from lm_eval.config.evaluate_config import EvaluatorConfig

    configs = []
    monkeypatch.setattr(HarnessCLI, "execute", lambda _, args: configs.append(EvaluatorConfig.from_cli(args)))
    monkeypatch.setattr("lm_eval.utils.setup_logging", lambda: None)
    (tmp_path / "run.yaml").write_text("model: hf\ndevice: cuda:1\n")
    main(["--tasks", "sample", "--imports", "json"])
    main(["run", "--tasks", "sample", "--model", "hf", "--device", "cuda:2"])
    main(["--tasks", "sample", "--config", str(tmp_path / "run.yaml")])
    assert [(c.model, c.device) for c in configs] == [("fla", device.type), ("hf", "cuda:2"), ("hf", "cuda:1")]
    with pytest.raises(SystemExit, match=r"there is no file .*gone\.py"):
        main(["--tasks", "sample", "--imports", "gone.py"])
    with pytest.raises(SystemExit, match="error: Config file not found"):
        main(["--config", str(tmp_path / "missing.yaml")])


def test_help_lists_the_flags_of_the_harness(load, capsys, monkeypatch):
    monkeypatch.setattr("lm_eval.utils.setup_logging", lambda: None)
    with pytest.raises(SystemExit, match="0"):
        main(["--help"])
    assert "--num_fewshot" in capsys.readouterr().out


def test_without_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(SystemExit, match=r'not installed.*pip install "\.\[harness\]"'):
        main(["--tasks", "sample"])
    main(["--help"])
    assert 'pip install ".[harness]"' in capsys.readouterr().out


@pytest.mark.slow
def test_command(folder, tmp_path):
    pytest.importorskip("lm_eval")
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
    command = [sys.executable, "evals/harness.py", "--model_args", f"pretrained={folder}", "--batch_size", "4"]
    command += ["--include_path", "evals/tasks", "--tasks", "sample", "--output_path", tmp_path / "results"]
    run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr

    (file,) = (tmp_path / "results").rglob("results_*.json")
    results = json.loads(file.read_text())["results"]
    assert results.keys() == {"sample_choice", "sample_generation", "sample_perplexity"}
    assert all(f"|{name}" in run.stdout for name in results)
    model = AutoModelForCausalLM.from_pretrained(folder)
    texts = [sample["prompt"] + sample["choices"][sample["answer"]] for sample in SAMPLES]
    nats = -sum(direct_score(model, [START], text) for text in texts) / len("".join(texts).encode())
    bits = results["sample_perplexity"]["bits_per_byte,none"]
    assert bits == pytest.approx(nats / math.log(2), rel=1e-4)
    assert f"{bits:.4f}" in run.stdout
