"""What a run takes from earlier ones: stored runs, their data, and the model in init_from."""

import dataclasses
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from fla.data.mix import Mix
from fla.data.shards import load_corpus
from fla.data.sources import Source
from fla.data.tokenizer import byte_tokenizer
from fla.train import Trainer, load_config
from fla.train.__main__ import main
from fla.train.origin import Origin
from tests.data.test_shards import learned_tokenizer
from tests.train import hub
from tests.train.common import read_metrics, run, small_config, write_config, write_documents, zero_tail

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FLA_CACHE", "cache")
    return tmp_path / "cache/tokens"


def copy_stored(version=1, data="corpus.jsonl"):
    """A run that a release wrote, and that is never to be written again."""
    shutil.copytree(Path(__file__).parent / f"format-{version}", ".", dirs_exist_ok=True)
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("corpus.jsonl", data))


def finish_stored(**keys):
    """In two parts, so that the second starts from a checkpoint of today's format."""
    config = load_config("run/config.yaml", output="run", **keys)
    trainer = Trainer(config)
    trainer.stop()
    assert [line["step"] for line in trainer.run()] + run(config) == [4, 5, 6]
    for line, expected in zip(read_metrics("run"), json.loads(Path("unbroken.json").read_text()), strict=True):
        assert line == pytest.approx(expected, rel=1e-4)


def commit(name, texts=None):
    Path(name).mkdir()
    write_documents(f"{name}/train.jsonl", texts) if texts else shutil.copy("corpus.jsonl", f"{name}/train.jsonl")
    return name


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_run_opens_whole(version):
    copy_stored(version)
    checkpoint = "run/checkpoints/step-00000003"
    weights = dict(AutoModelForCausalLM.from_pretrained(checkpoint).named_parameters())
    torch.testing.assert_close(weights, load_file(f"{checkpoint}/model.safetensors"), rtol=0, atol=0)
    finish_stored()


def test_a_fork_that_two_processes_stored_in_shards_opens_whole():
    copy_stored(4)
    checkpoint = Path("run/checkpoints/step-00000003")
    stored = {name: x for path in checkpoint.glob("model-*") for name, x in load_file(path).items()}
    weights = dict(AutoModelForCausalLM.from_pretrained(checkpoint).named_parameters())
    torch.testing.assert_close(weights, stored, rtol=0, atol=0)
    finish_stored()


def test_a_run_of_format_1_resumes_with_other_free_keys_and_counts_its_seconds():
    copy_stored()
    os.rename("corpus.jsonl", "moved.jsonl")
    finish_stored(data="moved.jsonl", micro_batch_size=1, gradient_checkpointing=True, keep_checkpoints=1)
    lines = list(map(json.loads, Path("run/metrics.jsonl").read_text().splitlines()))
    assert lines[-1]["seconds"] == pytest.approx(sum(lines[0]["tokens"] / x["tokens_per_second"] for x in lines))


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_from_before_mixes_takes_eval_data(version):
    copy_stored(version)
    write_documents("other.jsonl", ["other text"])
    run(load_config("run/config.yaml", output="run", data=[{"path": "corpus.jsonl"}], eval_data="other.jsonl"))
    last = read_metrics("run")[-1]
    assert last.pop("eval_loss/other.jsonl") > 0
    assert last == pytest.approx(json.loads(Path("unbroken.json").read_text())[-1], rel=1e-4)


def test_a_cut_checkpoint_of_format_1_is_set_aside():
    copy_stored()
    shutil.copytree("run/checkpoints/step-00000003", "run/checkpoints/step-00000005")
    os.truncate("run/checkpoints/step-00000005/exp_avg.safetensors", 5000)
    finish_stored()


@pytest.mark.slow
def test_a_run_on_a_hub_dataset_resumes_on_a_copy_of_it(cache, monkeypatch):
    hub.serve(monkeypatch, main=commit("first"))
    run(small_config(data="lab/books", save_every=2, output="out"), until=3)
    assert run(small_config(data="first", save_every=2, output="out")) == [3, 4]


def test_a_run_of_format_1_keeps_the_files_of_every_split():
    copy_stored(data="books")
    lines = Path("corpus.jsonl").read_text().splitlines(keepends=True)
    Path("books").mkdir()
    for index, name in enumerate(["test", "train", "validation"]):
        Path(f"books/{name}-0.jsonl").write_text("".join(lines[20 * index : 20 * index + 20]))
    finish_stored()
    shutil.rmtree("run/checkpoints")
    assert run(load_config("run/config.yaml", output="run")) == []
    assert len(Trainer(load_config("run/config.yaml")).mix.parts[0].corpus.starts) == 20


def test_a_run_of_format_1_takes_the_encoding_that_was_guessed_for_it():
    copy_stored()
    Path("corpus.jsonl").write_text(Path("corpus.jsonl").read_text(), encoding="utf-16-le")
    with pytest.raises(ValueError, match="--encoding"):
        finish_stored()
    finish_stored(encoding="utf-16-le")


def test_a_run_of_format_1_keeps_its_tokens_of_a_hub_dataset(cache, monkeypatch):
    copy_stored(data="lab/books")
    folder = load_corpus(Source("corpus.jsonl", rules=1), byte_tokenizer()).folder
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps({k: manifest[k] for k in manifest.keys() - {"commit", "tails"}}))
    folder.rename(cache / "1ea6aceb7f516f6d349d8d45")  # as version 0.7 named it
    hub.serve(monkeypatch, main=commit("second", ["other text"]))
    main(["--data", "lab/books", "--tokenize-only"])
    finish_stored()


def test_a_run_of_format_1_takes_the_revision_that_it_never_recorded(cache, monkeypatch):
    copy_stored(data="lab/books")
    hub.serve(monkeypatch, main=commit("second", ["other text " * 9]), old=commit("first"))
    with pytest.raises(ValueError, match=r"other tokens.*--revision"):
        finish_stored()
    finish_stored(revision="old")


@pytest.mark.parametrize("revision", [None, "main"])
@pytest.mark.parametrize("lost", ["the commit", "the cache"])
def test_a_run_resumes_after_its_hub_dataset_has_changed(cache, monkeypatch, lost, revision):
    revisions = hub.serve(monkeypatch, main=commit("first"))
    config = small_config(data="lab/books", save_every=2, output="out", **({"revision": revision} if revision else {}))
    run(config, until=3)
    revisions["main"] = commit("second", ["other text " * 9])
    main(["--data", "lab/books", "--tokenize-only"])
    shutil.rmtree("first" if lost == "the commit" else cache)
    assert run(config, until=3) == [3]
    (source,) = json.loads(Path("out/checkpoints/step-00000002/training.json").read_text())["sources"]
    assert source["commit"] == "first"
    with pytest.raises(ValueError, match="other tokens"):
        Trainer(dataclasses.replace(config, revision="second"))


def test_tokenize_only_prepares_what_a_stored_run_needs(cache, monkeypatch, capsys):
    revisions = hub.serve(monkeypatch, main=commit("first"))
    run(config := small_config(data="lab/books", save_every=2, output="out"), until=3)
    revisions["main"] = commit("second", ["other text"])
    shutil.rmtree(cache)
    main([write_config(config), "--tokenize-only"])
    assert "of 60 documents" in capsys.readouterr().out


def test_a_run_resumes_after_its_tokenizer_is_gone():
    learned_tokenizer("gpt").save_pretrained("words")
    run(config := small_config(tokenizer="words", save_every=2, output="out"), until=3)
    shutil.rmtree("words")
    assert run(config) == [3, 4]


def continued(parent, **keys):
    return dataclasses.replace(small_config(**keys), model={}, init_from=parent)


def test_a_new_run_takes_nothing_from_one_that_is_under_way():
    run(small_config(output="parent"))
    running = Trainer(config := continued("parent/final", save_every=1))
    steps = running.run()
    next(steps)
    running.wait_for_checkpoint()
    shutil.rmtree("parent")  # As if it were a hub name, for which a run that resumes takes its own checkpoint.
    with pytest.raises(FileNotFoundError, match="parent/final is not a folder"):
        Trainer(config)


def scored(trainer):
    return [part.division.scored for part in trainer.mix.parts]


def test_a_second_phase_takes_the_lineage_of_the_first_and_resumes_without_it():
    first = Trainer(small_config(steps=1, eval_tokens=100, output="parent"))
    list(first.run())
    config = continued("parent/final", seq_len=16, save_every=2, output="out")
    second = Trainer(config)
    assert scored(second) == scored(first) != scored(Trainer(small_config()))
    data = Origin(small_config(), loaded_from="parent/final").load_data(byte_tokenizer())
    assert [Mix(data, 32, 65536).parts[0].division.scored] == scored(first)
    second.stop()
    list(second.run())
    shutil.rmtree("parent")
    assert scored(Trainer(config)) == scored(first)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_second_phase_after_an_older_run_holds_out_what_that_did_or_nothing(version):
    copy_stored(version)
    config = load_config("run/config.yaml", output="run")
    before = Trainer(config)
    list(before.run())
    parent, keys = "run/final", {"data": config.data, "seq_len": 16, "eval_tokens": 7, "steps": 1}
    count = len(before.mix.data.shares)
    for output in ("second", "third"):
        trainer = Trainer(continued(parent, output=output, **keys))
        assert scored(trainer) == scored(before)[:count]
        assert "eval_loss" in list(trainer.run())[-1]
        parent = f"{output}/final"

    with open("corpus.jsonl", "a") as file:
        file.write('"grown"\n')
    trainer = Trainer(continued("run/final", **keys))
    assert "no held-out loss, since an earlier phase may have trained on any of it" in trainer.mix.describe(1)
    losses = [key for key in list(trainer.run())[-1] if key.startswith("eval_loss")]
    assert losses == (["eval_loss/words"] if version == 3 else [])


def test_an_older_run_that_was_itself_a_second_phase_vouches_for_no_more_than_the_first():
    copy_stored(2)
    shutil.copytree("run", "first")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("init_from: null", "init_from: first/checkpoints/step-00000003"))
    later = continued("run/checkpoints/step-00000003")
    assert scored(Trainer(later)) == scored(Trainer(continued("first/checkpoints/step-00000003"))) != [[]]
    shutil.rmtree("first")
    assert scored(Trainer(later)) == [[]]


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_run_that_is_found_by_its_tokens_keeps_its_held_out_text(version):
    copy_stored(version)
    Path("runs").mkdir()
    os.rename("run", "runs/kda-1")
    os.rename("corpus.jsonl", "moved.jsonl")
    assert run(load_config("runs/kda-1/config.yaml", data="moved.jsonl")) == [4, 5, 6]
    assert read_metrics("runs/kda-1")[-1] == pytest.approx(json.loads(Path("unbroken.json").read_text())[-1], rel=1e-4)


def test_init_from_checks_the_weights_of_a_run():
    run(small_config(steps=1, output="parent"))
    shutil.rmtree("parent/checkpoints/step-00000001/optimizer")
    Trainer(continued("parent/checkpoints/step-00000001"))
    zero_tail("parent/final/model.safetensors")
    with pytest.raises(ValueError, match=r"parent/final is damaged \(model.safetensors .* delete its training.json"):
        Trainer(continued("parent/final"))
    os.remove("parent/final/training.json")
    assert run(continued("parent/final", steps=1)) == [1]
