"""Runs on several sources."""

import dataclasses
from pathlib import Path

import pytest

from fla.train import Trainer, load_config
from fla.train.__main__ import main
from tests.train.common import finish, free_port, read_metrics, run, small_config, start, write_config, write_documents

pytestmark = pytest.mark.usefixtures("on_cpu")

DATA = {"sums": {"path": "corpus.jsonl", "weight": 0.7}, "words": {"path": "words.csv", "weight": 0.3, "column": "w"}}
MIX = small_config(data=DATA, eval_data={"other": "other.jsonl"}, batch_size=3, save_every=2, eval_every=2)


@pytest.fixture(autouse=True)
def sources(workplace):
    Path("words.csv").write_text("w\n" + "".join(f"word {n} of many\n" for n in range(40)))
    write_documents("other.jsonl", ["other text " * 9, "and more"])


def losses(folder):
    return {(line["step"], key): line[key] for line in read_metrics(folder) for key in line if "loss" in key}


def test_a_mix_resumes_and_reports_each_loss():
    run(dataclasses.replace(MIX, output="whole"))
    run(config := dataclasses.replace(MIX, output="out"), until=3)
    for other in (DATA | {"sums": DATA["sums"] | {"weight": 1}}, dict(reversed(DATA.items()))):
        with pytest.raises(ValueError, match="the mix has other tokens, shares or order than out had"):
            Trainer(dataclasses.replace(config, data=other))
    with pytest.raises(ValueError, match="the mix has other tokens"):
        Trainer(dataclasses.replace(config, max_tokens=500))
    assert run(load_config("out/config.yaml", output="out")) == [3, 4]
    assert (found := losses("out")) == losses("whole")
    assert found[4, "eval_loss"] == pytest.approx(0.7 * found[4, "eval_loss/sums"] + 0.3 * found[4, "eval_loss/words"])
    assert (2, "eval_loss/other") in found


def test_with_no_output_the_same_mix_written_otherwise_resumes_and_another_does_not():
    run(MIX, until=3)
    assert Trainer(dataclasses.replace(MIX, data=[x | {"weight": 1} for x in DATA.values()])).folder.name == "kda-2"
    Path("corpus.jsonl").rename("moved.jsonl")
    same = [{"path": "moved.jsonl", "weight": 7}, {"path": "words.csv", "weight": 3, "column": "w"}]
    trainer = Trainer(dataclasses.replace(MIX, data=same, max_tokens=10**6))
    assert (trainer.folder.name, trainer.step) == ("kda-1", 2)


def test_eval_data_changes_no_other_loss_and_may_be_added_on_resume():
    run(small_config(output="plain"))
    run(config := small_config(save_every=2, output="out"), until=3)
    assert run(dataclasses.replace(config, eval_data={"other": "other.jsonl"})) == [3, 4]
    found = losses("out")
    assert found.pop((4, "eval_loss/other")) > 0 and found == losses("plain")


def test_repeated_flags_are_a_mix(capsys):
    flags = ["--data", "corpus.jsonl", "--data", "{path: words.csv, column: w}", "--eval-data", "other.jsonl"]
    main([write_config(small_config(steps=1)), *flags, "--output", "out"])
    assert load_config("out/config.yaml").data == ["corpus.jsonl", {"path": "words.csv", "column": "w"}]
    assert f"  other.jsonl: {losses('out')[1, 'eval_loss/other.jsonl']:.3f}" in capsys.readouterr().out


@pytest.mark.slow
def test_two_processes_resume_a_mix_to_the_losses_of_one():
    run(dataclasses.replace(MIX, output="whole"))
    run(config := dataclasses.replace(MIX, output="out"), until=3)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-port", free_port()]
    assert "has 2 of 4 steps" in finish(start(*launcher, "-m", "fla.train", write_config(config)))
    assert losses("out") == pytest.approx(losses("whole"), rel=1e-4)
