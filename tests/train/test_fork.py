"""Runs that go on from another: forks, and second phases."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from fla.reporting.history import read_history
from fla.train import Trainer, compare, load_config
from fla.train.__main__ import main
from tests.train.common import column, foreign_config, read_metrics, run, small_config, write_documents
from tests.train.test_origin import continued, copy_stored, scored

pytestmark = pytest.mark.usefixtures("on_cpu")

AT_3 = "parent/checkpoints/step-00000003"
WSD = {"schedule": "wsd", "warmup_steps": 1, "decay_steps": 2, "save_every": 3, "output": "parent"}


def weights(run):
    return Path(run, "final/model.safetensors").read_bytes()


def batches(trainer, steps):
    config = trainer.config
    return [n for step in range(1, steps + 1) for n in trainer.mix.of_step(step, config.batch_size, config.seed)]


def test_a_cooldown_equals_the_shorter_run_and_resumes_without_its_parent(caplog, capsys):
    write_documents("words.jsonl", [f"word {number}" for number in range(40)])
    mix = [{"path": "corpus.jsonl", "weight": 5}, {"path": "words.jsonl", "weight": 2}]
    config = small_config(data=mix, batch_size=3, steps=50, optimizer="muon", **WSD)
    run(config, until=3)
    run(dataclasses.replace(config, steps=6, output="short"))
    shutil.copytree(AT_3, "kept")
    assert run(load_config(fork_from="kept", steps=6, save_every=2, output="fork"), until=5) == [4, 5]
    shutil.rmtree("kept")
    main(["fork/config.yaml", "--output", "fork"])
    assert read_metrics("fork") == read_metrics("short")[3:]
    assert weights("fork") == weights("short")
    assert not [record for record in caplog.records if record.name.startswith("fla")]

    parent, fork = (read_history(Path(name, "metrics.jsonl")) for name in ("parent", "fork"))
    assert fork[0].seconds == pytest.approx(parent[-1].seconds + 96 / fork[0].tokens_per_second)
    assert list(compare.lay_out({"fork": fork})[0][0].curves["fork"]) == [384, 480, 576]
    capsys.readouterr()
    compare.main(["short", "fork"])
    assert "note" not in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "kimi_linear"])
def test_the_command_forks_any_model(model_type):
    run(config := foreign_config(model_type, steps=50, **WSD), until=3)
    run(dataclasses.replace(config, steps=5, output="short"))
    main(["--fork-from", AT_3, "steps=5"])
    assert weights(fork := f"runs/{model_type}-1") == weights("short")
    assert Path(fork, "final/config.json").read_text() == Path("short/final/config.json").read_text()


@pytest.mark.parametrize("version", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_a_stored_run_forks_to_its_own_losses(version):
    copy_stored(version)
    run(load_config(fork_from="run/checkpoints/step-00000003", output="fork"))
    for line, expected in zip(read_metrics("fork"), json.loads(Path("unbroken.json").read_text())[3:], strict=True):
        assert line == pytest.approx(expected, rel=1e-4)


def test_later_runs_go_on_with_unseen_batches_from_the_parents_tokens():
    first = Trainer(small_config(steps=3, **WSD))
    order = batches(first, 9)
    list(first.run())
    second = Trainer(config := continued("parent/final", batch_size=2, steps=2, save_every=1, output="second"))
    assert batches(second, 2) == order[12:16]
    second.stop()
    list(second.run())
    assert batches(resumed := Trainer(config), 2) == order[12:16]
    assert column(resumed.run(), "tokens") == [128]
    assert [step.tokens for step in read_history(Path("second/metrics.jsonl"))] == [448, 512]
    assert batches(Trainer(continued("second/final")), 2) == order[16:24]
    assert not set(batches(Trainer(continued("second/final", seed=1)), 5)) & set(order[:16])

    write_documents("new.jsonl", [f"word {number}" for number in range(40)])
    mix = [{"path": "corpus.jsonl", "weight": 1}, {"path": "new.jsonl", "weight": 1}]
    fork = Trainer(load_config(fork_from=AT_3, data=mix, batch_size=6, steps=5))
    assert [number // 2 for number in batches(fork, 2) if number % 2 == 0] == order[12:18]
    assert scored(fork)[0] == scored(first)[0]
    assert column(fork.run(), "tokens") == [576, 768]


def test_a_second_phase_after_an_older_run_goes_on_with_its_order():
    copy_stored(3)
    config, checkpoint = load_config("run/config.yaml", output="run"), "run/checkpoints/step-00000003"
    order = batches(Trainer(config), 5)
    later = dataclasses.replace(config, init_from=checkpoint, output=None)
    assert batches(Trainer(later), 2) == order[12:]
    shutil.copytree(checkpoint, "alone")
    assert batches(Trainer(dataclasses.replace(later, init_from="alone")), 2) != order[:8]
    with pytest.raises(ValueError, match=r"copy its run's config\.yaml into it"):
        Trainer(load_config(fork_from="alone"))
    shutil.copy("run/config.yaml", "alone")
    assert batches(Trainer(load_config(fork_from="alone")), 2) == order[12:]


def test_a_fork_that_cannot_be_is_refused_by_name(caplog):
    run(small_config(steps=3, imports="json", **WSD))
    assert load_config(fork_from=AT_3).imports == []
    for keys, message in [
        ({"fork_from": "parent/final"}, f"has no optimizer state; name a checkpoint, such as {AT_3}"),
        ({"fork_from": "parent"}, f"such as {AT_3}"),
        ({"fork_from": "parent/checkpoints/step-00000002"}, f"does not exist.*such as {AT_3}"),
        ({"steps": 3}, "must exceed 3"),
        ({"optimizer": "muon"}, "has the state of adamw"),
        ({"init_from": "parent/final"}, "both say where to start"),
        ({"model.hidden_size": 64}, "model.hidden_size is 64"),
        ({"output": "parent"}, "holds another run: fork_from was null"),
    ]:
        with pytest.raises((ValueError, FileExistsError), match=message):
            Trainer(load_config(**{"fork_from": AT_3, "steps": 5} | keys))
    assert "decay" not in caplog.text
    Trainer(load_config(fork_from=AT_3, steps=4))
    assert "decay_steps=1 starts it now" in caplog.text
