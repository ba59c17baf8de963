"""The releases that the layers, models, trainer and evals need.

The ops and modules need neither package, and training frameworks pin older releases of both. So pip is asked for less,
and each part checks for itself.
"""

import sys
from collections.abc import Callable, Collection
from importlib import metadata, util
from types import SimpleNamespace
from typing import NoReturn

from packaging.version import Version

OLDEST = {"transformers": "5.17", "accelerate": "1.15"}  # The extra `train` asks pip for these.


def release_of(package: str) -> str | None:
    """It is read without importing the package."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def is_recent(package: str) -> bool:
    if release := release_of(package):
        return Version(release) >= Version(OLDEST[package])
    return util.find_spec(package) is not None  # A bare source folder names no release.


def refusal(part: str, *packages: str) -> ImportError:
    needed = " and ".join(f"{name} {OLDEST[name]} or newer (found {release_of(name) or 'none'})" for name in packages)
    pins = " ".join(f'"{name}>={OLDEST[name]}"' for name in packages)
    message = f"{part} needs {needed}. Run: pip install {pins}. fla.ops and fla.modules work without that."
    return ImportError(message, name=part)  # With the name, `python -m` prints the message without a traceback.


def require(part: str, *packages: str) -> None:
    if old := [name for name in packages if not is_recent(name)]:
        raise refusal(part, *old)


def refuse_names(module: str, names: Collection[str], package: str) -> Callable[[str], NoReturn]:
    """The `__getattr__` of a module that lacks these names, because the package is too old."""

    def missing(name: str) -> NoReturn:
        if name in names:
            raise refusal(f"{module}.{name}", package)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return missing


def refuse_submodules(parent: str, package: str, but: str) -> None:
    """Their own imports would fail with a message that names no cause, or succeed and fail later."""

    def find_spec(name: str, path: object, target: object = None) -> None:
        if name.rpartition(".")[0] == parent and name != f"{parent}.{but}":
            raise refusal(name, package)

    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))
