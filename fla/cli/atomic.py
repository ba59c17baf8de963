"""Writes that a kill or a power cut leaves either whole or absent."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

PARTIAL = ".partial"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` in the error of a full disk or a limit, which names no file by itself."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = str(path)
        raise


@contextlib.contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, which then takes the place of `path`."""
    partial = _partial(path)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        with writing(path):
            yield partial
        for written in [*partial.rglob("*"), partial]:
            flush(written)
        if path.exists():
            remove_folder(path)
        partial.rename(path)
        flush(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextlib.contextmanager
def atomic_files(folder: Path, last: str) -> Iterator[Path]:
    """Yield a folder to fill, whose files then move to `folder`, with the one named `last` after the others.

    `folder` itself stays, since it may be a mount point or a shell's working directory.
    """
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with writing(folder), tempfile.TemporaryDirectory(PARTIAL, dir=folder) as partial:
            yield Path(partial)
            for written in sorted(Path(partial).iterdir(), key=lambda path: path.name == last):
                flush(written)
                written.rename(folder / written.name)
        flush(folder)
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def remove_folder(path: Path) -> None:
    """Rename it first, so that half a folder never has a whole one's name."""
    doomed = _partial(path.with_name(path.name + ".old"))
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(path.rename(doomed))


def write_file(path: Path, text: str) -> None:
    partial = _partial(path)
    try:
        with writing(path):
            partial.write_text(text, encoding="utf-8")
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        with writing(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _partial(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)
