"""Which local files `--data` names, and which of them belong to a split."""

import glob
import json
import logging
import os
import re
import sysconfig
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from fla.data.text import COMPRESSED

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


def choose_files(data: str, split: str | None, records: Collection[str]) -> list[Path]:
    """`records` are the suffixes of the formats that only datasets come in."""
    if split != "all" and (index := Path(data, "dataset_dict.json").expanduser()).is_file():
        splits, wanted = _listed(index, lambda saved: saved["splits"]), split or "train"
        if wanted not in splits:
            raise ValueError(f"{data} has no split {wanted!r}; it has {', '.join(['all', *splits])}")
        return _as_saved(_find_files(str(index.parent / wanted)))
    return _choose_split(_as_saved(_find_files(data)), split, records, data)


def _as_saved(files: list[Path]) -> list[Path]:
    """Of a folder from `save_to_disk`, the shards that it lists: not its metadata, nor what `map` has cached there."""
    folders = {path.parent for path in files if path.name == "state.json" and any(path.parent.glob("*.arrow"))}
    indexes = {folder.parent / "dataset_dict.json" for folder in folders}
    files = [path for path in files if path.parent not in folders and path not in indexes]
    for folder in folders:
        names = _listed(folder / "state.json", lambda saved: [shard["filename"] for shard in saved["_data_files"]])
        if missing := [name for name in names if not (folder / name).is_file()]:
            raise FileNotFoundError(f"{folder} lacks {missing[0]}, which its state.json lists; copy it again")
        files += [folder / name for name in names]
    return sorted(files)


def _listed(path: Path, names: Callable[[Any], list[str]]) -> list[str]:
    try:
        return names(json.loads(path.read_bytes()))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not as save_to_disk writes it ({error}); give the files by a glob") from None


def _find_files(data: str) -> list[Path]:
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


def _choose_split(files: list[Path], split: str | None, records: Collection[str], where: str) -> list[Path]:
    """The files of `split`. With none: those of train if the files are a dataset in splits, and otherwise all."""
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
