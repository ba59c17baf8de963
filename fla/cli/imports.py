"""Imports the user's files and modules, which register model types."""

import argparse
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

IMPORTS_FLAG = ("FILE", "a Python file or a module that registers a model type; may be repeated")


def take_imports(argv: list[str]) -> list[str]:
    """Runs each `--imports`, and returns the other arguments, for another library's command."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--imports", action="append", default=[])
    args, rest = parser.parse_known_args(argv)
    import_all(args.imports)
    return rest


def import_all(names: Iterable[str]) -> None:
    """A name that ends in .py is a file, and any other a module. Each runs once in a process."""
    for name in names:
        path = _file(name) if name.endswith(".py") else None
        if path is None and not all(part.isidentifier() for part in name.split(".")):
            raise ValueError(f"imports: {name!r} is neither a file that ends in .py nor a module's name")
        try:
            if path is None:
                importlib.import_module(name)
            elif path.stem not in sys.modules:
                _run(path)
        except (Exception, SystemExit) as error:  # It is the user's code.
            frames = (frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>")
            where = next((f" at line {frame.lineno} of {frame.filename}" for frame in frames), "")
            raise ValueError(f"imports: {name} failed{where}: {type(error).__name__}: {error}") from error


def _file(name: str) -> Path:
    path = Path(name).expanduser().absolute()
    if not path.is_file():
        raise FileNotFoundError(f"imports: there is no file {path}")
    if "." in path.stem:
        raise ValueError(f"imports: {name} cannot be a module, with a dot in its name; rename it")
    if module := sys.modules.get(path.stem):
        other = getattr(module, "__file__", None)
        if other is None or Path(other).resolve() != path.resolve():
            raise ValueError(f"imports: {name} has the name of {module}, which is already imported; rename it")
    return path


def _run(path: Path) -> None:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # As a script may, it can import the files beside it.
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[path.stem]
        raise
