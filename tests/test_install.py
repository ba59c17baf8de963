"""The package as a user gets it: installed in a clean environment, and run far from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]

USE = """
import importlib.metadata, importlib.resources, sys
import fla
from transformers import AutoModelForCausalLM, AutoTokenizer
assert fla.__file__.startswith(sys.prefix), fla.__file__
assert importlib.metadata.version("fla-delta") == fla.__version__
assert importlib.resources.files("fla").joinpath("py.typed").is_file()
assert "datasets" not in sys.modules
folder = "runs/kda-1/final"
inputs = AutoTokenizer.from_pretrained(folder)("def ", return_tensors="pt")
print(AutoModelForCausalLM.from_pretrained(folder).generate(**inputs, min_new_tokens=20, max_new_tokens=20).shape[1])
"""


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
    # Two threads, as in the README's figures, and not every core for each of pytest's workers.
    env.setdefault("OMP_NUM_THREADS", "2")
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_wheel_gets_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("fla/**/*.py")}
    assert found == {name for name in listed if not name.startswith("fla.train.configs")}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_runs_the_default_training(tmp_path, source):
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    if source == "wheel":
        # From a copy, so that the build neither writes to the checkout nor picks up what an older build left there.
        shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info"))
        run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", "./source", cwd=tmp_path)
        (package,) = (tmp_path / "dist").glob("fla_delta-*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("needs a git checkout")
    run(python, "-m", "pip", "install", f"torch=={torch.__version__.partition('+')[0]}", package, cwd=tmp_path)

    printed = run(python, "-m", "fla.train", cwd=tmp_path)
    last = json.loads((tmp_path / "runs/kda-1/metrics.jsonl").read_text().splitlines()[-1])
    assert last["eval_loss"] < 1.8, printed
    printed = run(python, "-m", "fla.train", "gated-deltanet-tiny", "--steps", "2", cwd=tmp_path)
    assert "model: gated_deltanet" in printed
    (tmp_path / "a.txt").write_text("import os")
    assert "bits_per_byte" in run(
        python, "-m", "fla.evals.perplexity", "runs/kda-1/final", "--data", "a.txt", cwd=tmp_path
    )
    assert run(python, "-c", USE, cwd=tmp_path) == "24\n"
    shutil.rmtree(tmp_path / "venv")
