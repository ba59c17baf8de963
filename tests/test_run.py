"""`python -m fla.run`. The quick tests give its processes small stand-ins for the packages that are slow to import."""

import os
import subprocess
import sys
import venv
from pathlib import Path
from unittest.mock import Mock

import pytest

from fla import requirements, run

OUR_FLA = "import transformers\ndef patch_on_load(): print('enabled')"


def python(script, folder, files, executable=sys.executable):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder))
        environment = run.environment()
    done = subprocess.run([executable, "-c", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split(), done.stderr


@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ("print('first'); import transformers", ["first", "enabled"]),
        ("import fla, transformers", ["enabled"]),
        ("import sys; print('fla' in sys.modules)", ["False"]),
        ("import subprocess, sys; subprocess.run([sys.executable, '-c', 'import transformers'])", ["enabled"]),
    ],
)
def test_patching_starts_with_the_import_of_transformers(script, printed, tmp_path):
    files = {"transformers.py": "", "fla/__init__.py": OUR_FLA, "fla/startup/x": ""}
    assert python(script, tmp_path, files) == (printed, "")


def test_the_users_own_sitecustomize_runs_once_and_can_be_imported(tmp_path):
    files = {"sitecustomize.py": "print('own'); NAME = 'mine'"}
    assert python("import sitecustomize; print(sitecustomize.NAME)", tmp_path, files) == (["own", "mine"], "")


def test_a_bare_python_is_not_disturbed(tmp_path):
    venv.create(tmp_path / "other")
    files = {"transformers.py": "print('imported')"}
    assert python("import transformers", tmp_path, files, tmp_path / "other/bin/python") == (["imported"], "")


def test_flash_linear_attention_is_not_taken_for_ours(tmp_path):
    files = {"transformers.py": "", "fla/__init__.py": "print('theirs')"}
    printed, errors = python("import transformers; print('first'); import fla", tmp_path, files)
    assert printed == ["first", "theirs"] and "which lacks fla-delta" in errors


def test_the_command_gets_its_arguments_as_they_were_typed(monkeypatch):
    words = ["trl", "--help", "--", "a b", "$HOME"]
    monkeypatch.setattr(sys, "argv", ["fla.run", *words])
    monkeypatch.setattr(os, "execvpe", start := Mock())
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run.main()
    command, arguments, environment = start.call_args.args
    assert (command, arguments, environment["PYTHONPATH"]) == ("trl", words, str(run.STARTUP))
    assert Path(environment["PATH"].split(os.pathsep)[0]) == Path(sys.executable).parent


def test_errors_name_their_cause(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["fla.run", "no-such-script.py"])
    with pytest.raises(SystemExit, match=r"cannot run no-such-script\.py.*fla\.run python no-such-script\.py"):
        run.main()
    monkeypatch.setattr(requirements, "release_of", lambda package: "5.6.0")
    with pytest.raises(SystemExit, match=r"needs transformers 5\.17 or newer \(found 5\.6\.0\)"):
        run.main()
