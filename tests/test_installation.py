"""The folder `fla` after pip has installed flash-linear-attention into it too. Its files here are stand-ins."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fla import check, installation
from tests.test_requirements import pretend

OURS = {
    f"fla/{name}": (installation.FOLDER / name).read_text()
    for name in ("__init__.py", "check/__init__.py", "check/__main__.py", "installation.py", "requirements.py")
}
OURS["fla/ops/__init__.py"] = ""
THEIRS = {"fla/__init__.py": "", "fla/ops/__init__.py": "", "fla/utils/__init__.py": ""}
MIXED = "mixes the files of fla-delta with those of fla-core 0.5.2. Run: pip uninstall"


def install(site, name, release, files):
    (pretend(site, name.replace("-", "_"), release) / "RECORD").write_text("".join(f"{path},,\n" for path in files))
    for path, text in files.items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_text(text)


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(installation, "FOLDER", tmp_path.resolve() / "fla")
    monkeypatch.syspath_prepend(tmp_path)
    install(tmp_path, "fla-delta", "0.8.0", OURS)
    return tmp_path


def test_alone_or_with_a_placeholder_all_is_well(site):
    install(site, "flash-linear-attention", "0.5.2", {})
    assert installation.fault() is None and installation.others() == {}
    with pytest.raises(KeyError), installation.explained():
        raise KeyError


def test_a_failed_import_names_the_mixture(site):
    install(site, "fla-core", "0.5.2", THEIRS)
    with pytest.raises(ImportError, match=MIXED), installation.explained():
        raise KeyError


def test_in_another_folder_it_is_only_mentioned(site, monkeypatch):
    (elsewhere := site / "elsewhere").mkdir()
    install(elsewhere, "fla-core", "0.5.2", THEIRS)
    monkeypatch.syspath_prepend(elsewhere)
    assert installation.fault() is None
    assert f"fla-core 0.5.2 is in {elsewhere.resolve() / 'fla'}." in " ".join(check.describe(torch.device("cpu")))


def test_what_uninstalling_it_removed_is_missed(site):
    (site / "fla/ops/__init__.py").unlink()
    assert "lacks 1 of fla-delta's files, such as fla/ops/__init__.py" in installation.fault()


@pytest.mark.slow
@pytest.mark.parametrize("history", ["ours first", "theirs first", "theirs uninstalled"])
def test_the_command_stops_with_the_remedy(history, tmp_path):
    steps = [("fla-delta", "0.8.0", OURS), ("fla-core", "0.5.2", THEIRS)]
    for step in steps[::-1] if history == "theirs first" else steps:
        install(tmp_path, *step)
    if history == "theirs uninstalled":
        shutil.rmtree(tmp_path / "fla_core-0.5.2.dist-info")
        for path in THEIRS:
            (tmp_path / path).unlink()
    # Without `site`, no editable install of this checkout is found.
    path = [tmp_path, *(x for x in sys.path if not Path(x, "fla").exists())]
    script = f"import runpy, sys; sys.path = {list(map(str, path))}; runpy.run_module('fla.check', run_name='__main__')"
    done = subprocess.run([sys.executable, "-S", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    last = done.stderr.splitlines()[-1]
    assert done.returncode == 1 and ("lacks 2 of" if history == "theirs uninstalled" else MIXED) in last, done.stderr
    assert "pip install --force-reinstall --no-deps ." in last
