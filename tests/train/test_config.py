import dataclasses
import tomllib

import pytest
import torch
from transformers import AutoModelForCausalLM

from fla.train import TrainConfig, load_config
from fla.train.config import shipped_configs
from tests.train.common import ROOT, model_config


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **overrides):
        (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
        config = load_config(tmp_path / "run.yaml", **overrides)
        model_config(config.model)
        return config

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_exponents_are_numbers(load, encoding):
    config = load("learning_rate: 3e-4\r\nsteps: 1.5E3\r\nmodel: {model_type: kda, norm_eps: 1e-5}", encoding)
    assert (config.learning_rate, config.steps, config.model["norm_eps"]) == (0.0003, 1500, 0.00001)


def test_whole_numbers_are_decimal(load):
    config = load("max_tokens: 1.5e+9\nsteps: 0100\nseed: 1_000")
    assert (config.max_tokens, config.steps, config.seed) == (1_500_000_000, 100, 1000)


def test_an_override_wins_over_its_key(load):
    config = load("steps: 5\nseed: 3", steps=7)
    assert (config.steps, config.seed) == (7, 3)


def test_an_override_of_a_section_keeps_one_of_its_entries():
    overrides = {"model.attn.window_size": 8, "model.attn": {"layers": [1], "num_heads": 2}}
    assert load_config(**overrides).model["attn"] == {"layers": [1], "num_heads": 2, "window_size": 8}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rte: 1", "'learning_rte'; the nearest valid one is 'learning_rate'"),
        ("model: {model_type: kda, hiden_size: 8}", "'model.hiden_size'; the nearest valid one is 'model.hidden_size'"),
        ("lr: 1", "valid one is 'learning_rate'"),
        ("hidden_size: 8", "valid one is 'model.hidden_size'"),
        ("model: {model_type: kda, hidden_ratio: 2, intermediate_size: 8}", "hidden_ratio has no effect"),
        ("model: {model_type: kda, use_gate: false}", "unknown key 'model.use_gate'"),
        ("model: {model_type: gdn}", "'gdn' is not known to transformers; the nearest one is 'gated_deltanet'"),
        ("model: {model_type: retnet}", "'retnet', which fla-delta lacks"),
        ("model: {model_type: lama}", "the nearest one is 'llama'"),
        ("model: {model_type: t5}", "'t5' has no causal language model"),
        ("model: {model_type: llama, hiden_size: 8}", "the nearest valid one is 'model.hidden_size'"),
        ("model: {model_type: llama, dtype: float16}", "unknown key 'model.dtype'"),
        ("model: {model_type: gpt2, rope_theta: 5}", "unknown key 'model.rope_theta'"),
        ("model: {model_type: llama, hidden_size: big}", "LlamaConfig refuses .*hidden_size"),
        ("model: {model_type: llama, impl: auto}", "model.impl"),
        ("model: {model_type: llama, vocab_size: 100}", "vocab_size is 100"),
        ("optimizer: sgd", "adamw or muon"),
        ("timeout_minutes: 0", "timeout_minutes must be above 0"),
        ("model: {hidden_size: 8}", "model_type must be"),
        ("model: {model_type: kda, hidden_size: big}", "hidden_size"),
        ("model: {model_type: kda, use_short_conv: flase}", "model.use_short_conv must be true or false"),
        ("model: {model_type: kda, impl: auto}", "impl"),
        ("model: {model_type: kda, vocab_size: 100}", "vocab_size is 100"),
        ("model: {model_type: kda, eos_token_id: 2}", "eos_token_id follows from the tokenizer"),
        ("model: kda", "model must be a mapping"),
        ("steps: 1.5", "steps must be a whole number"),
        ("steps: yes", "steps must be a whole number"),
        ("steps:", "steps must be a whole number"),
        ("steps: 0", "steps must be at least 1"),
        ("learning_rate: 0,001", "learning_rate must be a number"),
        ("learning_rate: .nan", "learning_rate must be above 0"),
        ("schedule: linear", "cosine or wsd"),
        ("decay_steps: 5", "belongs to the schedule wsd"),
        ("warmup_steps: 301", r"warmup_steps \(301\) must fit in steps \(300\)"),
        ("precision: fp16", "bf16, fp8 or float32"),
        ("steps: 1\nseed: 1\nsteps: 2", "run.yaml, line 3: the key 'steps' is given twice"),
        ("model:\n\tmodel_type: kda", "run.yaml, line 2"),
        ("seed: 1\nsteps:\xa05", "run.yaml, line 2: a no-break space"),
        ("Once upon a time", "--data"),
    ],
)
def test_bad_configs_are_refused(load, text, message):
    with pytest.raises(ValueError, match=message):
        load(text)


def test_the_defaults_are_kda_tiny():
    assert load_config(ROOT / "configs/kda-tiny.yaml") == TrainConfig()


SIZES = {"tiny": (1e5, 1e6, None), "340m": (330e6, 345e6, "fused"), "1.3b": (1.28e9, 1.35e9, "fused")}


@pytest.mark.parametrize(
    "name", [f"{rule}-{size}" for rule in ("kda", "gated-deltanet") for size in SIZES] + ["kda-hybrid-340m"]
)
def test_shipped_configs(name):
    config = model_config(load_config(name).model)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    low, high, impl = SIZES[name.rpartition("-")[2]]
    assert name.startswith(config.model_type.replace("_", "-"))
    assert low < model.num_parameters() < high
    assert config.impl == impl
    assert len(config.softmax_layers()) == (config.num_hidden_layers / 4 if "hybrid" in name else 0)
    assert f"`{name}`" in (ROOT / "docs/training.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("size", ["tiny", "340m"])
@pytest.mark.parametrize(("name", "model_type"), [("llama", "llama"), ("qwen3.5", "qwen3_5_text")])
def test_the_shipped_baselines_differ_from_kda_only_in_the_model(name, model_type, size):
    ours, other = load_config(f"kda-{size}"), load_config(f"{name}-{size}")
    assert dataclasses.replace(other, model=ours.model, compile=False) == ours  # Compiling changes only the speed.
    with torch.device("meta"):
        kda, model = (AutoModelForCausalLM.from_config(model_config(x.model)) for x in (ours, other))
    assert model.config.model_type == model_type
    assert model.num_parameters() == pytest.approx(kda.num_parameters(), rel=0.015)
    assert f"`{name}-{size}`" in (ROOT / "docs/training.md").read_text(encoding="utf-8")


def test_another_model_type_takes_none_of_the_tiny_kdas_keys():
    assert load_config(**{"model.model_type": "llama"}).model == {"model_type": "llama"}
    assert load_config(**{"model.model_type": "gated_deltanet"}).model["num_heads"] == 2


def test_the_distribution_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("fla/**/*.py")}
    assert set(listed) == found | {"fla.train.configs", "fla.train.configs.accelerate"}
    assert len(shipped_configs()) == 15


def test_every_key_is_documented():
    page = (ROOT / "docs/training.md").read_text(encoding="utf-8")
    assert [field.name for field in dataclasses.fields(TrainConfig) if f"`{field.name}`" not in page] == []
