"""Which local files `--data` names, and which of them belong to a split."""

import glob
import logging
import os
import re
import sysconfig
from collections.abc import Collection
from pathlib import Path

from fla.train.data.text import COMPRESSED

logger = logging.getLogger(__name__)

_NOT_STANDARD_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
# The words by which the hub knows a split's files.
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_POINTERS = {b"version https://git-lfs.github.com/spec/": "git lfs pull", b"/annex/objects/": "git annex get"}


def suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def find_files(data: str) -> list[Path]:
    path = Path(data).expanduser()
    if path.is_file():
        return [path]
    names = {str(path)} if path.is_dir() else set(glob.glob(str(path), recursive=True))
    for folder in list(filter(os.path.isdir, names)):
        names.update(glob.glob(os.path.join(glob.escape(folder), "**"), recursive=True))
    files = sorted({Path(name) for name in names if not os.path.isdir(name)})
    if not data or not files:
        raise FileNotFoundError(f"no file found at {data!r}; give a file, a folder, a glob or a hub's owner/name")
    for path in files:
        if not path.is_file():
            raise FileNotFoundError(f"{path} is a pipe, a device or a broken link; save the text to a file")
    return files


def standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    paths: list[Path] = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name not in _NOT_STANDARD_LIBRARY]
        paths += [Path(folder, name) for name in names if name.endswith(".py")]
    # A distribution may leave dangling links here, such as Debian's sitecustomize.py.
    paths = sorted(path for path in paths if path.is_file() and path.stat().st_size)
    if not paths:
        raise FileNotFoundError(f"this Python has no standard library source in {root}; give text with --data")
    return paths


def choose_split(files: list[Path], split: str | None, records: Collection[str], where: str) -> list[Path]:
    """The files of `split`. With none: those of train if the files are a dataset in splits, and otherwise all.

    `records` are the suffixes of the formats that only datasets come in.
    """
    if split == "all":
        return files
    depth = len(Path(os.path.commonpath([path.parent for path in files])).parts)
    splits = {path: _split_of(path.parts[depth:]) for path in files}
    chosen = [path for path in files if splits[path] == _SPLIT_OF_WORD.get(split or "train", "")]
    if split is not None:
        if not chosen:
            found = ", ".join(sorted({"all", *filter(None, splits.values())}))
            raise ValueError(f"{where} is not a hub dataset, and no file of it is named for {split!r}; it has {found}")
        return chosen
    reserved = [path for path in files if splits[path] in ("validation", "test")]
    if not reserved or len(set(splits.values())) == 1:
        return files
    # Among books or source files, train.py and test.py are just two of many.
    if not chosen or {suffix(path) for path in chosen}.difference(records) & {
        suffix(p) for p in files if not splits[p]
    }:
        message = "%s: every file is read, even %s, which is named as if held out; --split or a glob chooses"
        logger.warning(message, where, reserved[0])
        return files
    message = "%s is in splits: reading the %d train file(s) and leaving out %d, such as %s; --split chooses others"
    logger.warning(message, where, len(chosen), len(files) - len(chosen), reserved[0])
    return chosen


def _split_of(parts: tuple[str, ...]) -> str | None:
    """That of a folder with just a split's name, or else of the last such word in the path."""
    words = [*(part.lower() for part in parts[:-1]), *reversed(re.split(r"[-._ \d/]", "/".join(parts).lower()))]
    return next(filter(None, map(_SPLIT_OF_WORD.get, words)), None)


def check_downloaded(path: Path) -> None:
    """Refuse the few lines that git leaves in place of a large file."""
    with open(path, "rb") as file:
        start = file.read(1024)
    for mark, command in _POINTERS.items():
        if len(start) < 1024 and start.startswith(mark):
            raise ValueError(f"{path} is only a pointer to a file that was not downloaded; run `{command}` there")
