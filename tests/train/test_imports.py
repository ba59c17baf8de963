"""Model types that a user's file registers."""

import json
import sys
from pathlib import Path

import pytest
from transformers import CONFIG_MAPPING

from fla.cli.imports import import_all
from fla.evals import perplexity
from fla.train import compare, load_config
from fla.train.__main__ import main
from tests.train.common import finish, free_port, read_metrics, run, small_config, start, write_config

pytestmark = pytest.mark.usefixtures("on_cpu")

SOURCE = """
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM

import fla

with open("imported.txt", "a") as file:
    file.write(__name__ + " ")


class Scaled(fla.KimiDeltaAttention):
    def __init__(self, gain, **options):
        super().__init__(**options)
        self.o_proj.register_forward_hook(lambda module, inputs, output: gain * output)


class ScaledConfig(fla.KDAConfig):
    model_type = "scaled"
    layer_class = Scaled
    own_layer_keys = (*fla.KDAConfig.own_layer_keys, "gain")

    gain: Any = 30


class ScaledForCausalLM(fla.KDAForCausalLM):
    config_class = ScaledConfig


AutoConfig.register("scaled", ScaledConfig, exist_ok=True)
AutoModelForCausalLM.register(ScaledConfig, ScaledForCausalLM, exist_ok=True)
ScaledConfig.register_for_auto_class()
ScaledForCausalLM.register_for_auto_class("AutoModelForCausalLM")
"""


def forget():
    """As in a new process."""
    for name in ("scaled", "broken", "beside"):
        sys.modules.pop(name, None)
    CONFIG_MAPPING._extra_content.pop("scaled", None)


@pytest.fixture(autouse=True)
def variant(workplace, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine").mkdir()
    Path("mine/scaled.py").write_text(SOURCE)
    yield
    forget()


def scaled_config(imports="mine/scaled.py", gain=30, **keys):
    return small_config({"model_type": "scaled", "gain": gain}, imports=imports, **keys)


def test_a_registered_type_trains_and_resumes_from_a_moved_file():
    run(scaled_config(steps=2, output="whole"))
    run(scaled_config(steps=2, save_every=1, output="out"), until=1)
    run(scaled_config(gain=1, steps=2, output="plain"))
    assert Path("imported.txt").read_text() == "scaled "
    forget()
    Path("mine").rename("moved")
    assert run(scaled_config(["json", "moved/scaled.py"], steps=2, output="out")) == [2]
    assert read_metrics("out") == read_metrics("whole") != read_metrics("plain")
    assert Path("out/final/scaled.py").read_text().endswith(SOURCE[SOURCE.index("\nclass ") :])
    auto_map = json.loads(Path("out/final/config.json").read_text())["auto_map"]
    assert auto_map == {"AutoConfig": "scaled.ScaledConfig", "AutoModelForCausalLM": "scaled.ScaledForCausalLM"}


def test_a_helper_file_is_saved_with_the_model():
    Path("mine/beside.py").write_text("GAIN = 30\n")
    Path("mine/scaled.py").write_text("from beside import GAIN\n" + SOURCE)
    run(scaled_config(steps=1, output="out"))
    assert Path("out/final/beside.py").read_text() == "GAIN = 30\n"


@pytest.mark.parametrize("config", [["kda-tiny"], []])
def test_a_subclass_of_ours_keeps_the_tiny_sizes(config):
    expected = load_config().model | {"model_type": "scaled"}
    assert load_config(*config, imports="mine/scaled.py", **{"model.model_type": "scaled"}).model == expected


def test_the_commands_import_only_what_they_are_told(capsys):
    main([write_config(small_config(steps=1)), "imports=[mine/scaled.py]", "model.model_type=scaled", "output=out"])
    assert "model: scaled" in capsys.readouterr().out
    forget()
    compare.main(["out"])
    assert load_config("out/config.yaml").imports == ["mine/scaled.py"]
    scoring = ["out/final", "--data", "corpus.jsonl", "--max-documents", "2"]
    for command, arguments in [(perplexity.main, scoring), (main, ["--init-from", "out/final", "--tokenize-only"])]:
        with pytest.raises(SystemExit, match=r"out/final has the model type 'scaled'.*--imports"):
            command(arguments)
    assert Path("imported.txt").read_text() == "scaled "

    perplexity.main([*scoring, "--imports", "mine/scaled.py"])
    assert json.loads(Path("perplexity.json").read_text())["documents"] == 2
    forget()
    main(["--init-from", "out/final", "--data", "corpus.jsonl", "--tokenize-only", "--imports", "mine/scaled.py"])
    assert "of 60 documents" in capsys.readouterr().out


def test_a_file_is_one_module_however_it_is_named_and_imports_those_beside_it():
    Path("mine/beside.py").write_text("import scaled")
    import_all(["mine/beside.py", "./mine/../mine/scaled.py", "scaled"])
    assert Path("imported.txt").read_text() == "scaled "
    assert CONFIG_MAPPING["scaled"] is sys.modules["scaled"].ScaledConfig


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("gone.py", None, r"there is no file .*gone\.py"),
        ("gone", None, "gone failed: ModuleNotFoundError: No module named 'gone'"),
        ("mine/scaled", None, "neither a file that ends in .py nor a module"),
        ("[3]", None, "imports must be a list of files and modules"),
        ("json", None, "'scaled' is not known to transformers.*--imports"),
        ("broken.py", "x = 1\nx / 0", r"broken\.py failed at line 2 of .*: ZeroDivisionError"),
        ("broken.py", "x = 1\ndef", r"SyntaxError: .*broken\.py, line 2"),
        ("broken.py", "raise SystemExit(0)", "failed at line 1 of .*: SystemExit"),
        ("json.py", "", "has the name of <module 'json'.*rename it"),
        ("a.v2.py", "", "a dot in its name"),
    ],
)
def test_a_bad_import_is_refused_before_anything_is_written(name, source, message):
    if source is not None:
        Path(name).write_text(source)
    with pytest.raises(SystemExit, match=message):
        main(["kda-tiny", f"imports={name}", "model.model_type=scaled"])
    assert "broken" not in sys.modules and not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize("sharded", ["false", "true"])
def test_every_process_imports_and_the_saved_model_loads_anywhere(sharded, monkeypatch):
    run(scaled_config(output="one"))
    run(config := scaled_config(save_every=2, output="out"), until=2)
    monkeypatch.setenv("ACCELERATE_USE_FSDP", sharded)
    monkeypatch.setenv("HF_MODULES_CACHE", str(Path("modules").absolute()))
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-port", free_port()]
    assert "has 2 of 4 steps" in finish(start(*launcher, "-m", "fla.train", write_config(config)))
    assert Path("imported.txt").read_text() == "scaled " * 3
    for line, expected in zip(read_metrics("out"), read_metrics("one"), strict=True):
        assert line == pytest.approx(expected, rel=1e-4)
    load = (
        "import transformers as t; print(t.AutoModelForCausalLM.from_pretrained('out/final', trust_remote_code=True))"
    )
    assert "(attn): Scaled(" in finish(start("-c", load))
