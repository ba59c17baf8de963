"""Whether the folder `fla` is all ours. flash-linear-attention installs into the same one, and pip does not object.

This imports nothing else of the package, since any other file may have been replaced.
"""

import contextlib
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
OTHERS = ("flash-linear-attention", "fla-core")
REINSTALL = "in a clone of fla-delta, run: pip install --force-reinstall --no-deps ."


def copies(name: str) -> Iterator[tuple[metadata.Distribution, Path]]:
    """Each installed copy of that distribution, and its `fla`."""
    for copy in metadata.distributions(name=name):
        yield copy, Path(str(copy.locate_file("fla"))).resolve()


def sources(copy: metadata.Distribution) -> list[str]:
    """What pip wrote into `fla`. `copy.files` would leave out those that are gone."""
    paths = (line.partition(",")[0] for line in (copy.read_text("RECORD") or "").splitlines())
    return [path for path in paths if path.startswith("fla/") and path.endswith(".py")]


def others() -> dict[str, Path]:
    """The other project's distributions that have files in a `fla`, and that folder."""
    return {f"{name} {copy.version}": folder for name in OTHERS for copy, folder in copies(name) if sources(copy)}


def fault() -> str | None:
    """What is wrong with our folder, and how to mend it."""
    if mixed := [name for name, folder in others().items() if folder == FOLDER]:
        return (
            f"{FOLDER} mixes the files of fla-delta with those of {' and '.join(mixed)}. "
            f"Run: pip uninstall {' '.join(OTHERS)}. Then, {REINSTALL}"
        )
    ours = [path for copy, folder in copies("fla-delta") if folder == FOLDER for path in sources(copy)]
    if gone := [path for path in ours if not (FOLDER.parent / path).exists()]:
        return (
            f"{FOLDER} lacks {len(gone)} of fla-delta's files, such as {gone[0]}. Uninstalling flash-linear-attention "
            f"removes those that both have. To get them back, {REINSTALL}"
        )
    return None


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """If imports fail in a folder that has a fault, name that."""
    try:
        yield
    except Exception as error:
        if found := fault():
            raise ImportError(found, name="fla") from error
        raise
