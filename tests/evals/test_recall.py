import json
from pathlib import Path

import pytest
import torch

from fla.evals.recall import BLANK, MODELS, Recipe, Task, build_model, evaluate, main

SMALL = {"words": 64, "length": 48, "pairs": 4, "width": 64, "head_size": 32}


def flags(**options):
    return [text for name, value in options.items() for text in (f"--{name.replace('_', '-')}", str(value))]


@pytest.mark.parametrize("task", [Task(), Task(words=9, length=12, pairs=4)], ids=["default", "tightest"])
def test_each_key_is_asked_once_and_its_value_is_shown_only_in_the_listing(task):
    ids, queries, answers = task.draw(5, torch.Generator().manual_seed(0))
    assert ids.shape == (5, task.length) and ids.max() < task.words
    for row, places, values in zip(ids.tolist(), queries.tolist(), answers.tolist(), strict=True):
        listing, rest = row[: 2 * task.pairs], row[2 * task.pairs :]
        value_of = dict(zip(listing[::2], listing[1::2], strict=True))
        assert len(value_of) == task.pairs and BLANK not in listing
        assert sorted(word for word in rest if word != BLANK) == sorted(value_of)
        assert min(places) >= len(listing) and values == [value_of[row[place]] for place in places]


@pytest.mark.parametrize("task", [Task(), Task(9, 12, 4), Task(1000, 300, 100), Task(3, 3, 1)])
def test_the_stages_grow_to_the_task(task):
    stages = task.stages()
    assert stages[-1] == task and stages[0].pairs <= 2
    assert all(sizes == tuple(sorted(sizes)) for sizes in zip(*(vars(stage).values() for stage in stages), strict=True))


@pytest.mark.parametrize(
    ("name", "pair"),
    [
        ("kda-hybrid", ["KimiDeltaAttention", "Attention"]),
        ("gdn-hybrid", ["GatedDeltaNet", "Attention"]),
        ("softmax", ["Attention", "Attention"]),
    ],
)
def test_the_blocks_are_those_that_the_name_says(name, pair):
    model = build_model(name, Task(words=256), Recipe(layers=4))
    assert [type(block.attn).__name__ for block in model.model.layers] == pair * 2


@pytest.mark.parametrize("name", MODELS)
def test_only_the_control_sees_nothing_beyond_its_convolutions(name):
    model, ids = build_model(name, Task(words=256), Recipe()), torch.arange(20).repeat(2, 1)
    ids[1, 0] = 100
    with torch.no_grad():
        first, second = model(ids).logits[:, -1]
    assert torch.allclose(first, second, atol=1e-6) == (name == "control")


def test_the_command_reports_each_model(tmp_path, capsys):
    main(flags(**SMALL, steps=4, test_examples=20, output=tmp_path / "new/recall.json"))
    report = json.loads((tmp_path / "new/recall.json").read_text())
    assert (report["task"], report["recipe"]["width"]) == ({"words": 64, "length": 48, "pairs": 4}, 64)
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()[2:]]
    assert rows == [[name, f"{report['results'][name]['accuracy']:.2%}", "4"] for name in ("kda", "gdn", "control")]


def test_a_repeated_flag_drops_nothing(capsys):
    main([*flags(**SMALL, steps=1, test_examples=1), "--models", "gdn-hybrid", "--models", "softmax"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:]] == ["gdn-hybrid", "softmax"]
    with pytest.raises(SystemExit, match="--steps is given twice, as 1 and as 0"):
        main(["--steps", "1", "--steps", "0"])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_failed_write_names_its_path():
    with pytest.raises(SystemExit, match="No space left on device: '/dev/full'"):
        main(flags(**SMALL, steps=1, test_examples=1, models="gdn", output="/dev/full"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kda", "gdn", "kda-hybrid", "gdn-hybrid"])
def test_a_small_task_is_learnt(name, device):
    result = evaluate(name, Task(64, 48, 4), Recipe(width=64, head_size=32, batch_size=16), device)
    assert result["accuracy"] > 0.95 and result["steps"] < Recipe().steps


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", ["kda", "gdn", "control"])
def test_the_full_task(name, device):
    accuracy = evaluate(name, Task(), Recipe(), device)["accuracy"]
    assert accuracy < 0.05 if name == "control" else accuracy > 0.95


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 11}, "need a length of 12"),
        ({"words": 8}, "need 9 words"),
        ({"steps": 0}, "steps"),
        ({"learning_rate": "nan"}, "learning_rate"),
        ({"learning_rate": 1e30}, "lower the learning rate"),
        ({"models": "kda-hybrid", "layers": 1}, "needs --layers 2 or more"),
        ({"models": "softmax", "head_size": 16}, "--head-size 16 do not fit --width 64"),
        ({"output": "."}, "is a folder"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(SystemExit, match=message):
        main(flags(**SMALL | options))
