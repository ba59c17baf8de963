"""Programs written against 0.7.0 keep working. released.yaml records that version; later ones may only add to it."""

import importlib
import inspect
import json
import math
import re
import sys
import zlib
from inspect import Parameter
from pathlib import Path

import pytest
import torch
import yaml

import fla
from fla.data.tokenizer import byte_tokenizer

RELEASED = yaml.safe_load(Path(__file__).with_name("released.yaml").read_text())
HOMES = {name: module for module, names in RELEASED["modules"].items() for name in names.split()}
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
SIZES = {"hidden_size": 8, "head_dim": 4, "num_heads": 2, "intermediate_size": 16}
MODEL = SIZES | {"num_hidden_layers": 1, "vocab_size": 257}


def public(name):
    owner, _, method = name.partition(".")
    found = getattr(importlib.import_module(HOMES[owner]), owner)
    return getattr(found, method) if method else found


def released(name):
    return inspect.signature(eval(f"lambda {RELEASED['signatures'][name]}: None", {"torch": torch}))


@pytest.mark.parametrize("module", RELEASED["modules"])
def test_names_stay_in_their_modules(module):
    for name in RELEASED["modules"][module].split():
        found = getattr(importlib.import_module(module), name)
        assert callable(found) if name == "main" else found is public(name)


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_signatures_only_grow(name):
    old = released(name).parameters
    new = {key: x for key, x in inspect.signature(public(name)).parameters.items() if key != "self"}
    by_position = [x for x in new.values() if x.kind in POSITIONAL]
    for place, before in enumerate(old.values()):
        if before.kind == Parameter.VAR_KEYWORD:
            assert any(x.kind == before.kind for x in new.values())
            continue
        now = by_position[place] if before.kind in POSITIONAL else new[before.name]
        if before.kind != Parameter.POSITIONAL_ONLY:
            assert now.name == before.name and now.kind != Parameter.POSITIONAL_ONLY
        assert before.default is Parameter.empty or now.default == before.default, before.name
    required = [x for x in new.values() if x.default is x.empty and x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]
    assert {x.name for x in required} <= old.keys()


def wave(name, *shape):
    """Values that depend on no random generator."""
    return (
        (torch.arange(math.prod(shape)).double().square() + zlib.crc32(name.encode()) % 100).sin().float().view(shape)
    )


def fill(module):
    for name, parameter in module.named_parameters():
        parameter.data = wave(name, *parameter.shape) / 2
    return module.eval()


def arguments(name):
    """Values for the parameters of any call. Most differ from the defaults, so that one in the wrong place shows."""
    ids, channels = torch.tensor([[3, 1, 4, 1, 5]]), (4,) if "kda" in name else ()
    shapes = {"q": (1, 5, 2, 4), "k": (1, 5, 2, 4), "v": (1, 5, 2, 6), "initial_state": (1, 2, 4, 6), "A_log": (2,)}
    shapes |= {"dt_bias": (2 * math.prod(channels),), "weight": (8, 3), "bias": (8,), "cache": (1, 8, 3)}
    shapes |= dict.fromkeys(("x", "residual", "hidden_states"), (1, 5, 8))
    values = {key: wave(key, *shape) for key, shape in shapes.items()} | SIZES
    values |= {"g": -wave("g", 1, 5, 2, *channels).abs(), "beta": wave("beta", 1, 5, 2).abs(), "scale": 0.3}
    values |= dict.fromkeys(("output_final_state", "use_qk_l2norm_in_kernel", "use_gate_in_kernel", "prenorm"), True)
    values |= dict.fromkeys(("use_beta_sigmoid_in_kernel", "reverse", "output_hidden_states", "conv_bias"), True)
    values |= dict.fromkeys(("mask", "attention_mask"), torch.tensor([[1, 1, 0, 1, 1]]))
    values |= {"chunk_size": 16, "lower_bound": -3.0, "eps": 0.1, "norm_eps": 0.1, "kernel_size": 3, "conv_size": 2}
    values |= {"input_ids": ids, "labels": ids, "logits_to_keep": 2, "num_items_in_batch": 7, "num_v_heads": 4}
    values |= {"indices": torch.tensor([2, 0]), "batch_size": 2, "seq_len": 3}
    if name.endswith(("Model", "ForCausalLM")):
        return {"config": public(re.sub("Model|ForCausalLM", "Config", name))(**MODEL)}
    if name == "evaluate":
        return {
            "model": built("KDAForCausalLM"),
            "tokenizer": byte_tokenizer(),
            "documents": ["to be"],
            "piece_size": 2,
        }
    return values | {
        "RMSNorm": {"bias": True},
        "FusedRMSNormGated": {"activation": "sigmoid"},
        "FusedRMSNormGated.forward": {"g": wave("g", 1, 5, 8)},
        "ShortConvolution": {"bias": True},
        "causal_conv1d": {"initial_state": values["cache"], "activation": "silu"},
        "causal_conv1d_update": {"x": wave("x", 1, 8), "residual": wave("residual", 1, 8)},
        "fused_kda_gate": {"head_dim": None},
        "prepare_chunk_indices": {"cu_seqlens": torch.tensor([0, 20, 25])},
        "index_first_axis": {"x": wave("x", 3, 8)},
        "pad_input": {"hidden_states": wave("x", 2, 8)},
    }.get(name, {})


def call(function, name, style):
    """Every released parameter is given, in that style where 0.7.0 allowed it."""
    values, args, kwargs = arguments(name), [], {}
    for x in released(name).parameters.values():
        if x.kind in POSITIONAL and style == "position":
            args.append(values.get(x.name, x.default))
        elif x.kind != x.VAR_KEYWORD:
            kwargs[x.name] = values.get(x.name, x.default)
    return function(*args, **kwargs)


def built(name, style="keyword"):
    return fill(call(public(name), name, style))


def summary(result):
    """The shape, dtype and a weighted sum of each tensor, and each number, in their order."""
    if torch.is_tensor(result):
        total = (result * (wave("sum", *result.shape) + 2)).abs().sum().item()
        return [f"{str(result.dtype).removeprefix('torch.')}{list(result.shape)}".replace(", ", "x"), total]
    if isinstance(result, dict | tuple | list):
        return [x for part in (result.values() if isinstance(result, dict) else result) for x in summary(part)]
    return [result if isinstance(result, int | float | None) else type(result).__name__]


@torch.no_grad()
def outcome(name, style):
    if f"{name}.forward" in RELEASED["signatures"]:
        return summary(call(built(name, style), f"{name}.forward", style))
    return summary(call(public(name), name, style))


@pytest.mark.parametrize("style", ["position", "keyword"])
@pytest.mark.parametrize("name", RELEASED["results"])
def test_calls_give_the_released_results(name, style):
    expected = [pytest.approx(x, rel=1e-4) if isinstance(x, float) else x for x in RELEASED["results"][name]]
    assert outcome(name, style) == expected


def test_calls_that_no_signature_shows():
    gate, g, A_log, bias = public("fused_kda_gate"), wave("g", 5, 2, 4), wave("A_log", 2), wave("bias", 8)
    flat, expected = g.flatten(1), gate(g, A_log, bias)
    assert torch.equal(gate(flat, A_log, 4, bias), expected) and torch.equal(
        gate(flat, A_log, 4, g_bias=bias), expected
    )
    assert (public("Impl").FUSED, public("Impl").REFERENCE) == ("fused", "reference")
    for cached in (public("tensor_cache")(torch.neg), public("tensor_cache")(fn=torch.neg)):
        assert cached(g) is cached(g)

    layer, cache = fla.GatedDeltaNet(8, 2, 4, 2, layer_idx=0, impl="reference"), public("Cache")()
    cache.activate_past_recording()
    layer(wave("x", 1, 5, 8), past_key_values=cache)
    cache.crop(-2)
    assert cache.get_seq_length() == 3 and cache[0]["recurrent_state"].shape == (1, 2, 8, 4)
    assert len(cache[0]["conv_state"]) == 3 and cache[0]["attn_state"] is None


@pytest.mark.parametrize("name", RELEASED["keys"])
def test_config_keys_keep_their_defaults(name):
    keys = RELEASED["keys"][name]
    assert {key: getattr(public(name)(), key) for key in keys} == keys
    assert public(name)(**keys) == public(name)()


def test_shipped_configs_keep_their_names():
    for name in RELEASED["configs"].split():
        assert public("load_config")(name, seed=7).seed == 7


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_commands_keep_their_flags(command, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [command, "--help"])
    with pytest.raises(SystemExit, match="0"):
        importlib.import_module(command).main()
    assert set(RELEASED["flags"][command].split()) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


def test_training_and_evals_from_python_and_as_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data.jsonl").write_text("".join(json.dumps({"body": f"{n} squared is {n * n}"}) + "\n" for n in range(60)))
    model = {"model_type": "kda", "impl": "reference"} | MODEL
    config = public("load_config")("kda-tiny", model=model, data="data.jsonl", column="body", steps=2, seq_len=16)
    for trainer in (public("Trainer")(config), public("Trainer")(config=config)):
        assert [metrics["step"] for metrics in trainer.run()] == [1, 2]
        assert isinstance(trainer.model, fla.KDAForCausalLM) and trainer.tokenizer.eos_token_id == 256
        assert callable(trainer.stop)

    def run(command, line):
        importlib.import_module(command).main(line.split())

    data = "--data data.jsonl --column body --tokenizer bytes"
    run("fla.train.__main__", f"{data} --max-tokens 900 --tokenize-only")
    Path(trainer.folder, "final").rename("first")
    run(
        "fla.train.__main__",
        f"{data} --init-from first --steps 1 --save-every 1 --output tuned seq_len=16 model.impl=reference",
    )
    run("fla.evals.perplexity", f"tuned/final {data} --max-documents 2 --dtype float32 --piece-size 8 --output p.json")
    assert json.loads(Path("p.json").read_text())["tokens"] == 2 * len("0 squared is 0")
    task = "--words 16 --length 8 --pairs 2 --layers 1 --width 16 --heads 1 --head-size 16"
    recipe = "--steps 1 --batch-size 2 --learning-rate 1e-3 --test-examples 2 --seed 1"
    run("fla.evals.recall", f"--models gdn {task} {recipe} --output r.json")
    assert json.loads(Path("r.json").read_text())["results"]["gdn"]["steps"] == 1
