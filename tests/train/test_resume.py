import dataclasses
import importlib.util
import itertools
import json
import math
import os
import shutil
from pathlib import Path

import pytest
import torch

from fla.train import Trainer
from tests.train.common import HYBRID, column, read_metrics, run, small_config, write_documents, zero_tail

pytestmark = pytest.mark.usefixtures("on_cpu")  # Where a run repeats bit for bit.

MOMENTS = "optimizer/shard-00001-model-00001-of-00001.safetensors"


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def checkpoints(folder):
    return sorted(path.name for path in Path(folder, "checkpoints").iterdir())


def assert_same_run(folder, expected):
    assert read_metrics(folder) == read_metrics(expected)
    assert (
        Path(folder, "final/model.safetensors").read_bytes() == Path(expected, "final/model.safetensors").read_bytes()
    )


@pytest.mark.parametrize("model", [{}, HYBRID | {"model_type": "gated_deltanet", "tie_word_embeddings": True}])
def test_a_stopped_run_goes_on_as_an_unbroken_one(model):
    write_documents("samples.jsonl", [f"{number:07}" for number in range(21)])
    config = small_config(model, data="samples.jsonl", seq_len=8, batch_size=2, steps=25, eval_tokens=8, eval_every=6)

    def batches_until(stop, output):
        trainer, batches = Trainer(dataclasses.replace(config, output=output)), []
        assert trainer.mix.parts[0].train_count == 20

        def record(model, args, kwargs):
            batches.extend(kwargs["input_ids"].tolist() if model.training else [])

        trainer.model.register_forward_pre_hook(record, with_kwargs=True)
        for line in trainer.run():
            if line["step"] + 1 == stop:
                trainer.stop()
        return batches

    parts = [batches_until(stop, "out") for stop in (13, 17, None)]
    assert list(map(len, parts)) == [13, 4, 8]
    assert [batch for part in parts for batch in part] == batches_until(None, "unbroken")
    assert_same_run("out", "unbroken")


@pytest.mark.parametrize(("crash", "resumes_at"), [(2, 1), (3, 4), (8, 7)])
def test_a_crash_costs_the_steps_since_the_last_checkpoint(crash, resumes_at):
    config = small_config(steps=10, save_every=3, keep_checkpoints=2, output="out")
    run(config, crash)
    with open("out/metrics.jsonl", "a") as file:
        file.write('{"step": 1')
    assert run(config) == list(range(resumes_at, 11))
    assert checkpoints("out") == ["step-00000009", "step-00000010"]
    run(dataclasses.replace(config, output="unbroken"))
    assert_same_run("out", "unbroken")


def test_a_kill_at_any_write_loses_no_checkpoint(monkeypatch):
    """A copy of the folder, taken before each rename, sync or removal, is what a kill there would leave."""
    config, copies = small_config(steps=2, save_every=1, keep_checkpoints=1, output="out"), {}

    def copying(function):
        def call(*args, **kwargs):
            names = frozenset(Path("out").rglob("*"))
            if names and names not in copies:
                copies[names] = shutil.copytree("out", f"killed-{len(copies)}")
            return function(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "fsync", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        for _ in (trainer := Trainer(config)).run():
            trainer.wait_for_checkpoint()  # A copy, unlike a kill, must not overlap the next write.
    repeated = [len(run(dataclasses.replace(config, output=copy))) for copy in copies.values()]
    assert len(copies) > 8
    assert repeated == sorted(repeated, reverse=True)
    assert set(repeated) == {0, 1, 2}
    for copy in copies.values():
        assert_same_run(copy, "out")
        assert not list(Path(copy).rglob("*.partial"))


def test_more_steps_extend_a_finished_run():
    config = small_config(steps=20, schedule="wsd", decay_steps=0, output="out")
    run(config)
    before = snapshot("out")
    assert run(config) == []
    assert snapshot("out") == before
    assert run(dataclasses.replace(config, steps=300), until=22) == [21, 22]
    assert column(read_metrics("out"), "learning_rate")[2:] == [config.learning_rate] * 20  # No second warm-up.

    config = dataclasses.replace(config, warmup_steps=2, eval_every=5, output="short", steps=5)
    run(config)
    assert run(dataclasses.replace(config, steps=10)) == [6, 7, 8, 9, 10]
    run(dataclasses.replace(config, steps=10, output="unbroken"))
    assert_same_run("short", "unbroken")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"optimizer": "muon"}, 'optimizer was "adamw" and is now "muon"'),
        ({"steps": 3}, "steps was 4 and is now 3"),
        ({"steps": 9, "batch_size": 2}, "another run: batch_size was 4 and is now 2. "),
        ({"model": {"conv_size": 3}}, "model.conv_size was not set and is now 3"),
    ],
)
def test_any_other_change_is_refused_by_name(keys, message):
    run(small_config(save_every=2, output="out"), until=3)
    before = snapshot("out")
    with pytest.raises(FileExistsError, match=message):
        Trainer(small_config(save_every=2, output="out", **keys))
    assert snapshot("out") == before


def test_other_text_is_refused_and_the_same_text_saved_again_is_not():
    config, corpus = small_config(save_every=2, output="out"), Path("corpus.jsonl")
    run(config, until=3)
    before, text = snapshot("out"), corpus.read_text()
    corpus.write_text(text.replace("is 49", "is 48"))
    with pytest.raises(ValueError, match=r"corpus\.jsonl gives other tokens"):
        Trainer(config)
    assert snapshot("out") == before
    corpus.write_text(text, encoding="utf-16")
    assert run(config) == [3, 4]


def test_with_no_output_the_same_config_finds_its_unfinished_run():
    config = small_config(save_every=2)
    run(small_config(seed=1), until=1)
    run(config, until=3)
    resumed, beside = Trainer(config), Trainer(config)
    assert (resumed.folder, resumed.step) == (Path("runs/kda-2"), 2)
    assert (beside.folder, beside.step) == (Path("runs/kda-3"), 0)


def test_with_no_output_more_steps_resume_an_unfinished_run_and_leave_a_finished_one():
    run(small_config(save_every=2), until=3)
    assert run(small_config(save_every=2, steps=5)) == [3, 4, 5]
    assert Trainer(small_config(save_every=2, steps=6)).folder == Path("runs/kda-2")


def test_a_path_may_be_spelled_another_way_or_look_like_a_number():
    Path("2e5").mkdir()
    shutil.copy("corpus.jsonl", "2e5")
    run(small_config(data="2e5", save_every=2, output="out"), until=3)
    assert run(small_config(data="./2e5/", save_every=2, output="out")) == [3, 4]


def test_a_run_that_never_took_a_step_holds_no_folder():
    Trainer(small_config(output="out"))._folder.release()
    assert run(small_config(output="out", micro_batch_size=1)) == [1, 2, 3, 4]


@pytest.mark.parametrize("output", [None, "out"])
def test_a_run_resumes_after_the_model_it_started_from_is_gone(output):
    run(small_config(output="parent"))
    config = dataclasses.replace(small_config(save_every=2, output=output), model={}, init_from="parent/final")
    run(dataclasses.replace(config, output="unbroken"))
    run(config, until=3)
    shutil.rmtree("parent")
    assert run(config) == [3, 4]
    assert_same_run(output or "runs/kda-1", "unbroken")


def test_a_trainer_runs_once_and_saves_files_that_others_may_read():
    trainer = Trainer(small_config(steps=1))
    list(trainer.run())
    assert len({path.stat().st_mode for path in trainer.folder.glob("final/*")}) == 1
    with pytest.raises(RuntimeError, match="build a new one"):
        list(trainer.run())


def test_a_folder_that_is_not_this_runs_is_left_alone():
    Path("notes").mkdir()
    Path("notes/a.txt").write_text("mine")
    Path("other").mkdir()
    Path("other/config.yaml").write_text("epochs: 3")
    for output in ("notes", "notes/a.txt", "other"):
        with pytest.raises(FileExistsError, match="not a run's folder"):
            Trainer(small_config(output=output))
    assert list(Path("notes").iterdir()) == [Path("notes/a.txt")]
    with pytest.raises(ValueError, match="inside the data folder"):
        Trainer(small_config(data="notes", output="notes/out"))

    running = Trainer(small_config(output="out"))
    with pytest.raises(FileExistsError, match="another run is using out"):
        Trainer(small_config(output="out"))
    list(running.run())
    shutil.rmtree("out/checkpoints")
    assert run(small_config(output="out")) == []
    with pytest.raises(FileExistsError, match="--init-from out/final"):
        Trainer(small_config(output="out", steps=9))


@pytest.mark.parametrize("when", ["loss", "weights"])
def test_a_non_finite_step_leaves_the_last_checkpoint_intact(when):
    config = small_config(save_every=1, keep_checkpoints=1, output="out")
    trainer = Trainer(config)
    steps = trainer.run()
    next(steps)
    trainer.wait_for_checkpoint()
    before = snapshot("out/checkpoints")
    if when == "loss":
        trainer.model.lm_head.weight.data.fill_(math.nan)
    else:
        trainer._optimizers.adamw.register_step_post_hook(lambda *_: trainer.model.lm_head.weight.data.fill_(math.inf))
    with pytest.raises(FloatingPointError, match=r"(loss is nan at|lm_head.weight is not finite after) step 2"):
        next(steps)
    assert snapshot("out/checkpoints") == before
    assert not Path("out/final").exists()
    assert run(config) == [2, 3, 4]


def emptied(path):
    os.truncate(path, 0)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (MOMENTS, zero_tail),
        (MOMENTS, os.remove),
        pytest.param("model.safetensors", os.remove, marks=pytest.mark.slow),
        ("tokenizer.json", os.remove),
        pytest.param("training.json", emptied, marks=pytest.mark.slow),
        pytest.param("tokenizer.json", zero_tail, marks=pytest.mark.slow),
    ],
)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(name, damage, caplog):
    run(config := small_config(steps=3, save_every=1, output="out"), until=2)
    damage(f"out/checkpoints/step-00000002/{name}")
    before = list(snapshot("out/checkpoints/step-00000002").values())
    assert run(config) == [2, 3]
    assert "step-00000002 is damaged" in caplog.text
    assert list(snapshot("out/checkpoints/step-00000002.damaged-1").values()) == before
    run(dataclasses.replace(config, output="unbroken"))
    assert_same_run("out", "unbroken")


def test_all_that_is_damaged_is_set_aside_and_final_is_written_again():
    run(config := small_config(steps=3, save_every=1, output="out"))
    shutil.copytree("out", "unbroken")
    for turn in (1, 2):
        for folder in ("final", "checkpoints/step-00000003"):
            zero_tail(f"out/{folder}/model.safetensors")
        assert run(config) == [3]
        assert Path(f"out/final.damaged-{turn}").is_dir()
    emptied("out/final/training.json")
    assert run(config) == []
    assert_same_run("out", "unbroken")


def test_damaged_lines_of_the_metrics_cost_only_themselves(caplog):
    run(config := small_config(save_every=3, output="out"), until=3)
    first, second, third = (log := Path("out/metrics.jsonl")).read_bytes().splitlines(keepends=True)
    log.write_bytes(first + second[:9] + bytes(20) + second[29:] + third + b"\xff\x80")
    assert run(config) == [4]
    assert column(read_metrics("out"), "step") == [1, 3, 4]
    assert "has lost 1 of its 3 steps" in caplog.text


def test_a_newer_format_is_no_damage():
    run(config := small_config(save_every=1, output="out"), until=2)
    Path("out/checkpoints/step-00000002/training.json").write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match="format version 99"):
        Trainer(config)
    assert checkpoints("out") == ["step-00000001", "step-00000002"]


@pytest.mark.parametrize("name", ["model.safetensors", MOMENTS])
def test_a_run_whose_only_checkpoint_is_damaged_is_refused(name):
    run(config := small_config(save_every=2, output="out"), until=3)
    zero_tail(f"out/checkpoints/step-00000002/{name}")
    before = snapshot("out")
    with pytest.raises(ValueError, match=rf"step-00000002 is damaged \({name} does not match"):
        Trainer(config)
    assert snapshot("out") == before


@pytest.mark.parametrize("output", [None, pytest.param("out", marks=pytest.mark.slow)])
def test_keys_that_leave_the_result_alone_may_change(output, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # test_loop.py shows that it changes no loss.
    run(config := small_config(save_every=1, output=output), until=2)
    run(dataclasses.replace(config, output="unbroken"))
    os.rename("corpus.jsonl", "moved.jsonl")
    keys = {"micro_batch_size": 3, "gradient_checkpointing": True, "compile": True, "data": "moved.jsonl"}
    keys |= {"save_every": 9, "keep_checkpoints": 1, "eval_every": 4, "peak_tflops": 1, "timeout_minutes": 5}
    keys |= {"trackers": ["tensorboard"] if importlib.util.find_spec("tensorboard") else []}
    trainer = Trainer(dataclasses.replace(config, **keys))
    assert checkpoints(trainer.folder) == ["step-00000002"]  # There is room before the next one is written.
    assert column(trainer.run(), "step") == [3, 4]
    for line, expected in zip(read_metrics(trainer.folder), read_metrics("unbroken"), strict=True):
        assert line == pytest.approx(expected, rel=1e-5)


def test_other_text_by_another_path_is_another_run():
    write_documents("other.jsonl", ["other text " * 9] * 9)
    run(small_config(save_every=2), until=3)
    before = snapshot("runs/kda-1")
    with pytest.raises(ValueError, match=r"other\.jsonl gives other tokens"):
        Trainer(small_config(save_every=2, data="other.jsonl", output="runs/kda-1"))
    assert Trainer(small_config(save_every=2, data="other.jsonl")).folder == Path("runs/kda-2")
    assert snapshot("runs/kda-1") == before


def test_the_seconds_go_on_from_the_checkpoint():
    run(config := small_config(save_every=2, output="out"), until=3)
    run(config)
    lines = list(map(json.loads, Path("out/metrics.jsonl").read_text().splitlines()))
    each = [4 * 32 / line["tokens_per_second"] for line in lines]
    assert column(lines, "seconds") == pytest.approx(list(itertools.accumulate(each)))


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({}, "lower micro_batch_size from 4"),
        ({"micro_batch_size": 1}, "set gradient_checkpointing=true"),
        ({"micro_batch_size": 1, "gradient_checkpointing": True}, "lower seq_len"),
    ],
)
def test_running_out_of_memory_names_the_key_to_change(keys, advice):
    trainer = Trainer(config := small_config(steps=2, save_every=1, output="out", **keys))
    next(steps := trainer.run())
    trainer.model.register_forward_pre_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(torch.OutOfMemoryError, match=f"out of memory in step 2: .*{advice}"):
        next(steps)
    assert run(dataclasses.replace(config, micro_batch_size=2)) == [2]


@pytest.mark.slow
def test_muon_resumes_as_an_unbroken_run():
    run(config := small_config(optimizer="muon", save_every=2, output="out"), until=3)
    assert run(config) == [3, 4]
    run(dataclasses.replace(config, output="unbroken"))
    assert_same_run("out", "unbroken")


def test_metrics_that_were_lost_are_reported(caplog):
    run(config := small_config(save_every=2, output="out"), until=2)
    zero_tail("out/metrics.jsonl")
    assert run(config) == [3, 4]
    assert "metrics.jsonl has lost 1 of its 2 steps" in caplog.text
