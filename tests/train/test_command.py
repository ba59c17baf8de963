import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from accelerate.state import AcceleratorState

from fla.train import Trainer
from fla.train.__main__ import main

ROOT = Path(__file__).parents[2]

GENERATE = """
import sys
import fla
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained("out/final"), AutoModelForCausalLM.from_pretrained("out/final")
print(tokenizer.decode(model.generate(**tokenizer("7 tim", return_tensors="pt"), max_new_tokens=3)[0]))
"""


def run_on_cpu(*arguments):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TRITON_INTERPRET": "0"}
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=600)


def write(config):
    Path("run.yaml").write_text(yaml.safe_dump(dataclasses.asdict(config)))
    return "run.yaml"


def read_metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def test_the_command_trains_a_model_that_a_new_process_loads(make_config, corpus, capsys):
    config = make_config(data="missing", output="unused", learning_rate=0.01)
    main([write(config), "--data", str(corpus), "--steps", "60", "--output", "out"])
    printed, progress = capsys.readouterr()
    lines = read_metrics("out")
    assert len(lines) == 60
    assert printed.startswith("device: ")
    assert "impl: reference" in printed.splitlines()[0]
    assert f"held-out loss: {lines[-1]['eval_loss']:.3f}" in printed
    assert "times" in printed.partition("sample:\n")[2][32:]
    assert f"loss {lines[-1]['loss']:.3f}" in progress
    assert "tokens/s" in progress

    result = run_on_cpu("-c", GENERATE)
    assert result.stdout == "7 times \n", result.stderr


def test_bf16_trains_as_float32_does(make_config, capsys):
    main([write(make_config(precision="bf16", steps=10))])
    assert "precision: bf16" in capsys.readouterr().out
    AcceleratorState._reset_state(reset_partial_state=True)
    exact = [line["loss"] for line in Trainer(make_config(steps=10)).run()]
    rounded = [line["loss"] for line in read_metrics("runs/kda-1")]
    assert rounded == pytest.approx(exact, rel=0.02)
    assert rounded != pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["missing.yaml"], "no config file"), (["--data", "missing"], "no file found"), (["--steps", "0"], "at least 1")],
)
def test_bad_input_ends_the_command_before_it_makes_a_folder(make_config, arguments, message):
    with pytest.raises(SystemExit, match=message):
        main([write(make_config()), *arguments] if len(arguments) > 1 else arguments)
    assert not Path("runs").exists()


def test_a_large_config_never_lands_on_the_reference(tmp_path):
    result = run_on_cpu("-m", "fla.train", str(ROOT / "configs/kda-340m.yaml"), "--output", str(tmp_path / "out"))
    assert result.returncode == 1
    assert "fused" in result.stderr.partition("error: ")[2]
    assert not (tmp_path / "out").exists()


def test_two_processes_match_one(make_config):
    # Three held-out sequences in batches of one: the processes evaluate different numbers of batches.
    config = make_config(steps=20, warmup_fraction=0.2, micro_batch_size=1, eval_tokens=96, eval_every=10)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = run_on_cpu(*launcher, *loopback, "-m", "fla.train", write(config))
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("processes: 2") == 1
    assert [path.name for path in Path("runs").glob("*/*") if path.is_dir()] == ["final"]

    # On the CPU as well: a GPU draws other weights from the same seed.
    result = run_on_cpu("-m", "fla.train", "run.yaml")
    assert "processes: 1" in result.stdout, result.stderr
    assert len(read_metrics("runs/kda-1")) == config.steps
    for two, one in zip(read_metrics("runs/kda-1"), read_metrics("runs/kda-2"), strict=True):
        del two["tokens_per_second"], one["tokens_per_second"]
        assert two == pytest.approx(one, rel=1e-3)
