"""Beside the releases of transformers and accelerate that training frameworks pin."""

import re
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from fla import requirements
from tests.test_import import run

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]

OPS_WORK_AND_THE_REST_SAYS_WHY_NOT = """
import re, sys, pytest, torch, fla
from fla.layers.utils import index_first_axis, pad_input

assert "transformers" not in sys.modules and not hasattr(fla, "chunk_kda") and not hasattr(fla.layers, "Mamba")
x = torch.randn(1, 5, 8, requires_grad=True)
y = fla.modules.ShortConvolution(8, 4)(x)[0].view(1, 5, 2, 4)
o, _ = fla.ops.chunk_kda(y, y, y, -y.abs(), y[..., 0].sigmoid())
fla.modules.FusedRMSNormGated(4)(o, y).sum().backward()
assert x.grad.isfinite().all() and x.grad.all()

for statement in (
    "from fla import KDAConfig",
    "fla.models",
    "from fla import models",
    "from fla.models.utils import Cache",
    "from fla.layers import GatedDeltaNet",
    "from fla.layers.kda import KimiDeltaAttention",
    "import fla.train.config",
    "import fla.evals.harness",
):
    with pytest.raises(ImportError, match=re.escape(f"needs transformers 5.17 or newer (found {RELEASE})")):
        exec(statement)

from fla import check
assert "fla.models needs transformers 5.17" in " ".join(check.describe(torch.device("cpu")))
from fla.check.__main__ import Decoding
assert "fla.models needs transformers 5.17" in Decoding().obstacle(torch.device("cpu"), "fused")
"""


def pretend(folder, name, release):
    """Earlier on the path, this hides the installed release's number."""
    (info := folder / f"{name}-{release}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {release}\n")
    return info


def test_beside_an_old_transformers(tmp_path):
    """`make test-all` runs this with the oldest that pip accepts really there."""
    if requirements.is_recent("transformers"):
        pretend(tmp_path, "transformers", release := "5.16.9")
    else:
        release = metadata.version("transformers")
    run(f"RELEASE = {release!r}\n{OPS_WORK_AND_THE_REST_SAYS_WHY_NOT}", tmp_path)


def test_one_error_names_all_that_is_too_old(tmp_path, monkeypatch):
    pretend(tmp_path, "transformers", "5.6.0")
    pretend(tmp_path, "accelerate", "1.11.0")
    monkeypatch.syspath_prepend(tmp_path)
    message = (
        "fla.train needs transformers 5.17 or newer (found 5.6.0) and accelerate 1.15 or newer (found 1.11.0). "
        'Run: pip install "transformers>=5.17" "accelerate>=1.15".'
    )
    with pytest.raises(ImportError, match=re.escape(message)):
        requirements.require("fla.train", "transformers", "accelerate")


def test_a_package_without_a_release(tmp_path, monkeypatch):
    monkeypatch.setitem(requirements.OLDEST, "bare", "1.0")
    with pytest.raises(ImportError, match="found none"):
        requirements.require("fla.train", "bare")
    (tmp_path / "bare.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert requirements.is_recent("bare")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["fla.train", "fla.evals.perplexity"])
def test_a_command_beside_an_old_accelerate_says_so_in_one_line(command, tmp_path):
    pretend(tmp_path, "accelerate", "1.11.0")
    script = f"""
import subprocess, sys
done = subprocess.run([sys.executable, "-m", "{command}"], capture_output=True, text=True)
(line,) = done.stderr.splitlines()
assert done.returncode == 1 and "accelerate 1.15 or newer (found 1.11.0)" in line, line
"""
    run(script, tmp_path)


def test_pip_accepts_the_frameworks_pins():
    accepted = {x.name: x.specifier for x in map(Requirement, PROJECT["dependencies"])}
    pins = [("transformers", "4.57.1"), ("transformers", "5.6.0"), ("accelerate", "1.11.0"), ("datasets", "4.0.0")]
    assert [(name, release) for name, release in pins if release not in accepted[name]] == []


def test_the_extra_brings_what_is_checked_for():
    assert PROJECT["optional-dependencies"]["train"] == [f"{name}>={x}" for name, x in requirements.OLDEST.items()]
