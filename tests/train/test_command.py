import contextlib
import io
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml

from fla.train import Trainer
from fla.train.__main__ import main
from fla.train.folder import RunFolder
from tests.data.test_shards import learned_tokenizer
from tests.train.common import column, file_size_limit, finish, read_metrics, small_config, start, write_config

GENERATE = """
import fla
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained("out/final"), AutoModelForCausalLM.from_pretrained("out/final")
print(tokenizer.decode(model.generate(**tokenizer("7 tim", return_tensors="pt"), max_new_tokens=3)[0]), end="|")
"""


def test_the_command_trains_a_model_that_a_new_process_loads(capsys):
    config = small_config(data="missing", output="unused", learning_rate=0.01)
    command = [write_config(config), "--data", "corpus.jsonl", "--steps", "60", "--output", "out"]
    main(command)
    printed, progress = capsys.readouterr()
    lines = read_metrics("out")
    assert len(lines) == 60
    assert printed.startswith("device: ")
    assert "impl: reference" in printed.splitlines()[0]
    assert f"held-out loss: {lines[-1]['eval_loss']:.3f}" in printed
    assert "times" in printed.partition("sample:\n")[2]
    assert f"loss {lines[-1]['loss']:.3f}" in progress
    assert "tokens/s" in progress
    assert "7 times |" in finish(start("-c", GENERATE))

    main(command)
    assert "which has 60 of 60 steps" in capsys.readouterr().out
    assert read_metrics("out") == lines


def test_keys_are_overridden_in_any_order():
    learned_tokenizer("gpt").save_pretrained("words")
    keys = ["model.hidden_size=16", "model.attn.layers=[1]", "model.attn.num_heads=2", "learning_rate=3e-4"]
    flags = ["--tokenizer", "words", "--max-tokens", "1e3", "--save-every", "1", "--output", "007"]
    main(["steps=2", "gated-deltanet-tiny", *flags, "data=corpus.jsonl", *keys, "max_grad_norm=null"])
    saved = yaml.safe_load(Path("007/config.yaml").read_text())
    expected = {"steps": 2, "learning_rate": 0.0003, "max_tokens": 1000, "max_grad_norm": None, "save_every": 1}
    assert saved.items() >= expected.items()
    assert saved["model"].items() >= {"model_type": "gated_deltanet", "hidden_size": 16, "head_dim": 32}.items()
    assert saved["model"]["attn"] == {"layers": [1], "num_heads": 2}
    assert '"vocab_size": 600' in Path("007/final/config.json").read_text()


def test_tokenize_only_needs_no_gpu_and_makes_no_run(capsys):
    main(["kda-1.3b", "--data", "corpus.jsonl", "--tokenize-only"])
    assert "tokens of 60 documents" in capsys.readouterr().out
    assert not Path("runs").exists()


def test_bf16_trains_as_float32_does(capsys):
    main([write_config(small_config(precision="bf16", steps=10))])
    assert "precision: bf16" in capsys.readouterr().out
    exact, rounded = column(Trainer(small_config(steps=10)).run(), "loss"), column(read_metrics("runs/kda-1"), "loss")
    assert rounded == pytest.approx(exact, rel=0.02)
    assert rounded != pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.yaml"], "no config file at missing.yaml; the shipped configs are .*kda-340m"),
        (["--data", "missing"], "no file found"),
        (["--data", "a.txt", "b.txt", "c.txt"], "glob for --data in quotes"),
        (["--data", "corpus.jsonl", "--column", "body"], "corpus.jsonl, line 1: no column"),
        (["--steps", "0"], "at least 1"),
        (["--steps", "5", "steps=6"], "steps is given twice"),
        (["--split", "a", "--split", "b"], "--split is given twice, as a and as b"),
        (["--steps=0", "kda-tiny", "--steps", "-1"], "--steps is given twice, as 0 and as -1"),
        (["--steps", "0", "--steps", "0"], "at least 1"),
        (["learning-rate=1"], "nearest valid one is 'learning_rate'"),
        (["model.hiden_size=8"], "nearest valid one is 'model.hidden_size'"),
        (["steps.max=8"], "steps must be a whole number"),
        (["model.attn={layers"], "model.attn={layers: "),
        (["trackers=tensorbord"], "tensorboard and wandb"),
        (["--init-from", "missing/final/"], "not a folder"),
        (["kda-340m"], "fused"),
    ],
)
def test_bad_input_ends_the_command_before_it_makes_a_folder(on_cpu, monkeypatch, arguments, message):
    monkeypatch.setattr("fla.ops.kernels.INTERPRETED", False)
    with pytest.raises(SystemExit, match=message):
        main(arguments)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("size", "steps", "path"),
    [
        (100, 1, "cache/tokens/"),
        (500, 1, "out/config.yaml"),
        (1000, 9, "out/metrics.jsonl"),
        (2000, 1, "out/checkpoints/step-00000001"),  # The tokenizer,
        (9000, 1, "out/checkpoints/step-00000001"),  # and then the optimizer's state.
        (16000, 1, "out/loss.png"),
    ],
)
def test_a_failed_write_names_its_path(on_cpu, monkeypatch, capsys, size, steps, path):
    monkeypatch.setenv("FLA_CACHE", "cache")
    sizes = {"hidden_size": 2, "num_heads": 1, "head_dim": 2, "intermediate_size": 2, "tie_word_embeddings": True}
    command = [write_config(small_config(sizes, steps=steps, max_tokens=100, output="out"))]
    if path.startswith("out/"):
        main([*command, "--tokenize-only"])
    with file_size_limit(size), pytest.raises(SystemExit, match="File too large") as error:
        main(command)
    assert path in str(error.value)
    assert not list(Path().rglob("*.partial"))


def test_running_out_of_memory_ends_the_command_with_advice(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(torch.Tensor, "backward", fail)
    with pytest.raises(SystemExit, match="error: out of memory in step 1: lower micro_batch_size from 4"):
        main([write_config(small_config())])
    with pytest.raises(SystemExit, match=r"out of memory before the first step: .*FSDP2"):
        main([write_config(small_config({"vocab_size": 2**50}))])


@pytest.mark.parametrize("nohup", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_hang_up_saves_although_nothing_can_be_printed(monkeypatch, nohup):
    class Gone(io.StringIO):
        def write(self, text):
            if hung_up and not nohup:
                raise BrokenPipeError
            return super().write(text)

    def hang_up(folder, metrics, append=RunFolder.append_metrics):
        append(folder, metrics)
        if metrics["step"] == 1:
            hung_up.append(True)
            signal.raise_signal(signal.SIGHUP)

    hung_up, command = [], [write_config(small_config(steps=3, output="out"))]
    monkeypatch.setattr(RunFolder, "append_metrics", hang_up)
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, Gone())
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else lambda *_: None)
    try:
        with contextlib.nullcontext() if nohup else pytest.raises(SystemExit, match=str(128 + signal.SIGHUP)):
            main(command)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert os.listdir("out/checkpoints") == [f"step-{3 if nohup else 2:08}"]


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_a_schedulers_warning_saves_a_checkpoint(monkeypatch, name):
    number, append = getattr(signal, name), RunFolder.append_metrics
    monkeypatch.setattr(RunFolder, "append_metrics", lambda *args: append(*args) or signal.raise_signal(number))
    before = signal.signal(number, lambda *_: None)
    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            main([write_config(small_config(steps=9, output="out"))])
    finally:
        signal.signal(number, before)
    assert os.listdir("out/checkpoints") == ["step-00000002"]


def test_a_run_without_a_held_out_loss_ends_well(monkeypatch, capsys):
    monkeypatch.setattr("fla.data.mix.Mix.evaluate", lambda *_: {})
    main([write_config(small_config(steps=1, output="out"))])
    printed = capsys.readouterr().out
    assert "held-out loss: none" in printed and "sample:" in printed and Path("out/loss.png").exists()


def wait_for_steps(process, count):
    metrics = Path("out/metrics.jsonl")
    while not metrics.exists() or metrics.read_text().count("\n") < count:
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)


def test_sigterm_saves_and_a_kill_in_a_save_loses_nothing(on_cpu):
    command = ["-m", "fla.train", write_config(small_config(steps=60, save_every=20)), "--output", "out"]
    wait_for_steps(process := start(*command), 2)
    process.terminate()
    printed, done = finish(process, 128 + signal.SIGTERM), len(read_metrics("out"))
    assert f"stopped after step {done} " in printed
    assert Path(f"out/checkpoints/step-{done:08}/training.json").exists()

    die = "import os, fla.train.saver as s, fla.train.__main__ as m; s.write_progress = lambda *_: os._exit(9)"
    finish(start("-c", f"{die}; m.main()", *command[2:]), 9)
    assert len(list(Path("out/checkpoints").glob("*.partial/**/*.safetensors"))) == 2
    main(command[2:])
    main(["run.yaml", "--output", "unbroken"])
    for line, expected in zip(read_metrics("out"), read_metrics("unbroken"), strict=True):
        assert line == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [["--num_processes", 1], ["--multi_gpu", "--num_processes", 2]], ids=["1", "2"])
def test_sigterm_to_the_launcher_saves_too(launcher):
    command = ["-m", "fla.train", write_config(small_config(steps=10**6, save_every=None)), "--output", "out"]
    wait_for_steps(process := start("-m", "accelerate.commands.launch", *launcher, *command), 2)
    os.kill(process.pid, signal.SIGTERM)
    assert "stopped after step" in process.communicate(timeout=120)[0]
    assert Path(f"out/checkpoints/step-{len(read_metrics('out')):08}/training.json").exists()
