"""Which local files `--data` names, and which of them belong to a split."""

import glob
import json
import logging
import os
import re
import sysconfig
from collections.abc import Callable, Collection, Iterator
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
# A name that is a split's and nothing else, such as test-00000-of-00002, val_set or wiki.valid.
_SPLIT_NAME = re.compile(rf"(.*\.|(data|dataset)[-_])?({'|'.join(_SPLIT_OF_WORD)})([-._ \d]|of|data|set|split)*")
_ABOUT_A_DATASET = re.compile(
    r"(?i)(readme|licen[cs]e|\w*sums?)(\.md|\.txt)?|dataset_infos?\.json|_success|_\w*metadata"
)
_POINTERS = {b"version https://git-lfs.github.com/spec/": "git lfs pull", b"/annex/objects/": "git annex get"}

Chosen = tuple[list[Path], str | None]  # Files, and the split that they were chosen as, if any


def suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def choose_files(data: str, split: str | None, records: Collection[str], strict: bool, is_scored: bool) -> Chosen:
    """`records` are the suffixes of the formats that only datasets come in. `strict` is false for older runs."""
    if split != "all" and (index := Path(data, "dataset_dict.json").expanduser()).is_file():
        splits = _listed(index, lambda saved: saved["splits"])
        wanted = split or (_to_score(splits, data) if is_scored else "train")
        if wanted not in splits:
            raise ValueError(f"{data} has no split {wanted!r}; it has {', '.join(['all', *splits])}")
        return _as_saved(_find_files(str(index.parent / wanted))), wanted
    files = _as_saved(_find_files(data))
    if not strict:
        return _choose_split(files, split, records, data, strict, is_scored)
    if any(suffix(path) in records for path in files):
        files = [path for path in files if not _ABOUT_A_DATASET.fullmatch(path.name)] or files
    files, split = _choose_split(files, split, records, data, strict, is_scored)
    once: dict[Any, Path] = {}
    for path in files:
        status = path.stat()  # A link, hard or symbolic, has that of its file.
        once.setdefault((status.st_dev, status.st_ino or path.resolve()), path)
    return list(once.values()), split


def _to_score(splits: Collection[str], where: str) -> str:
    ranked = [name for kind in ("validation", "test") for name in splits if _SPLIT_OF_WORD.get(name.lower()) == kind]
    if not ranked and len(splits) > 1:
        raise ValueError(f"{where} has the splits {', '.join(splits)}; name the one to score with --split")
    chosen = [*ranked, *splits][0]
    logger.warning("%s is in splits: scoring its %s split; --split chooses another", where, chosen)
    return chosen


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
        names.update(_walk(folder))
    files = sorted({Path(name) for name in names if not os.path.isdir(name)})
    if not data or not files:
        raise FileNotFoundError(f"no file found at {data!r}; give a file, a folder, a glob or a hub's owner/name")
    for path in files:
        if not path.is_file():
            raise FileNotFoundError(f"{path} is a pipe, a device or a broken link; save the text to a file")
    return files


def _walk(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Follows links, but not in a circle. Unlike glob, it does not pass over a folder that may not be read."""
    if (real := os.path.realpath(folder)) not in above:
        for entry in list(os.scandir(folder)):
            if not entry.name.startswith("."):
                yield from _walk(entry.path, (*above, real)) if entry.is_dir() else [entry.path]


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


def _choose_split(
    files: list[Path], split: str | None, records: Collection[str], where: str, strict: bool, is_scored: bool
) -> Chosen:
    """The files of `split`. With none: those to train on or to score if the files are in splits, and otherwise all."""
    if split == "all":
        return files, split
    depth = len(Path(os.path.commonpath([path.parent for path in files])).parts)
    splits = {path: _split_of(path.parts[depth:]) for path in files}
    chosen = [path for path in files if splits[path] == _SPLIT_OF_WORD.get(split or "train", "")]
    if split is not None:
        if not chosen:
            found = ", ".join(sorted({"all", *filter(None, splits.values())}))
            raise ValueError(f"{where} is not a hub dataset, and no file of it is named for {split!r}; it has {found}")
        return chosen, split
    reserved = [path for path in files if splits[path] in ("validation", "test")]
    if not reserved or len(set(splits.values())) == 1:
        return files, None
    formats = set(map(suffix, chosen))
    others = [path for path in files if not splits[path] and suffix(path) in formats]
    advice = "give --split train, test or all, or name the files with a glob"
    # Among books or source files, train.py and test.py are just two of many.
    if not chosen or any(suffix(path) not in records for path in others):
        clear = {path for path in reserved if suffix(path) in (".txt", *records) and _is_split(path.parts[depth:])}
        if strict and (unclear := [path for path in reserved if suffix(path) in records and path not in clear]):
            raise ValueError(f"{unclear[0]} may be named for a held-out split; give --split all to read it, or a glob")
        if not strict or not clear:
            return files, None
        chosen, reserved = [path for path in files if path not in clear], sorted(clear)
    elif strict and others and not is_scored:
        raise ValueError(f"{where} is in splits, and {others[0]} belongs to none; {advice}")
    if is_scored:
        wanted = _to_score(sorted({str(splits[path]) for path in reserved}), where)
        return [path for path in reserved if splits[path] == wanted], wanted
    if not chosen:
        raise ValueError(f"{where} has only files that are named as held out, such as {reserved[0]}; {advice}")
    message = "%s is in splits: reading the %d train file(s) and leaving out %d, such as %s; --split chooses others"
    logger.warning(message, where, len(chosen), len(files) - len(chosen), reserved[0])
    return chosen, "train"


def _is_split(parts: tuple[str, ...]) -> bool:
    name = parts[-1].lower().rpartition(suffix(Path(parts[-1])))[0]
    return any(_SPLIT_NAME.fullmatch(part.lower()) for part in (*parts[:-1], name))


def _split_of(parts: tuple[str, ...]) -> str | None:
    """That of a folder with just a split's name, or else of the last such word in the path."""
    words = [*(part.lower() for part in parts[:-1]), *reversed(re.split(r"[-._ \d/]", "/".join(parts).lower()))]
    return next(filter(None, map(_SPLIT_OF_WORD.get, words)), None)


def check_downloaded(path: Path, may_be_empty: bool) -> None:
    """Refuse what a failed download leaves, and the few lines that git leaves in place of a large file."""
    with open(path, "rb") as file:
        start = file.read(1024)
    if not start and not may_be_empty:
        raise ValueError(f"{path} has 0 bytes, as after a failed download; fetch it again, or delete it")
    for mark, command in _POINTERS.items():
        if len(start) < 1024 and start.startswith(mark):
            raise ValueError(f"{path} is only a pointer to a file that was not downloaded; run `{command}` there")
