"""Turns what `--data` names into a stream of documents."""

import dataclasses
import functools
import itertools
import logging
import re
import tokenize
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fla.data import records, tables, text
from fla.data.files import Chosen, check_downloaded, choose_files, standard_library, suffix

logger = logging.getLogger(__name__)


class TokenIds(NamedTuple):
    """A record that is already tokenized."""

    ids: np.ndarray
    where: str
    numbers: np.ndarray | None = None  # Each token's document, or 0 for padding, if other columns tell


Document = Iterable[str | TokenIds]  # Its ids, or its text in blocks: a document may be larger than memory.

# A run keeps the rules that it began under. Under 1 (version 0.7) it reads the files of every split. Under 1 and 2
# (version 0.8) it holds out by position, cuts token ids at every end token, and reads what 3 refuses as damaged.
RULES = 3

# The command-line flags that make a Source.
FLAGS = {
    "data": ("PATH", "a file, a folder, a glob in quotes, or a hub dataset's owner/name"),
    "column": ("NAME", "the column that holds the text or token ids (default: text, content or input_ids)"),
    "subset": ("NAME", "a hub dataset's subset"),
    "split": (
        "NAME",
        "the split of a hub dataset or of a folder in splits, or all (default: train; to score, validation)",
    ),
    "revision": ("NAME", "a hub dataset's branch, tag or commit (default: the newest)"),
    "encoding": ("NAME", "the text encoding of files that have no byte order mark, such as cp1252 (default: UTF-8)"),
}

_TABLES = (".parquet", ".pq", ".arrow")
_READERS = {
    **dict.fromkeys(_TABLES, tables.read_table),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), records.read_json),
    **dict.fromkeys((".csv", ".tsv"), records.read_csv),
}
_UNREADABLE = (".7z", ".doc", ".docx", ".pdf", ".rtf", ".tar", ".tgz", ".xls", ".xlsx", ".zip")
_IDS_AS_TEXT = re.compile(r"(?is)input_ids=.*|\w*(ids|tokens)=\[?\s*\d+[,\s][\d,\s]*]?")  # column=value
_KIND_NAMES = {tuple: "an object", dict: "an object", int: "a number", float: "a number"}


@dataclasses.dataclass(frozen=True)
class Source:
    """A file, a folder, a glob or a hub dataset. With no `data`, the running Python's standard library."""

    data: str | None = None
    column: str | None = None
    subset: str | None = None
    split: str | None = None
    encoding: str | None = None
    revision: str | None = None
    rules: int = RULES
    is_trained: bool = False  # Otherwise it is scored, and with no `split` a held-out one is read.

    def __post_init__(self) -> None:
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
            except LookupError:
                raise ValueError(f"encoding must be one such as cp1252 or utf-16-le, not {self.encoding!r}") from None
            if self.data is None or self.on_hub:
                raise ValueError(f"encoding is for files of your own, and {self} has none")

    def __str__(self) -> str:
        return self.data or "the Python standard library"

    @property
    def on_hub(self) -> bool:
        """Whether `data` has the form owner/name and cannot be meant as a path."""
        path = Path(self.data or "")
        has_form = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.data or "") is not None
        return has_form and not path.exists() and path.suffix.lower() not in (".txt", *_READERS, *text.COMPRESSED)

    @property
    def _is_scored(self) -> bool:
        return self.rules > 2 and not self.is_trained

    @property
    def files(self) -> list[Path]:
        """The local files, in the order of their paths."""
        return self._chosen[0]

    @property
    def chosen_split(self) -> str | None:
        return self.split if self.on_hub else self._chosen[1]

    @functools.cached_property
    def _chosen(self) -> Chosen:
        if self.subset is not None or self.revision is not None or (self.split is not None and self.data is None):
            key = next(key for key in ("subset", "revision", "split") if getattr(self, key) is not None)
            raise ValueError(f"{key} chooses part of a hub dataset, and {self} is not one")
        if self.data is None:
            files, split = standard_library(), None
        else:
            split = "all" if self.rules == 1 else self.split
            files, split = choose_files(self.data, split, _READERS, self.rules > 2, self._is_scored)
        for path in files:
            if suffix(path) in _UNREADABLE:
                raise ValueError(f"{path}: {suffix(path)} files cannot be read; give text, JSON, CSV, Parquet or Arrow")
        if self.column is not None and not any(suffix(path) in _READERS for path in files):
            raise ValueError(f"the column {self.column!r} was asked for, but {self} is plain text")
        if self.encoding is not None and all(suffix(path) in _TABLES for path in files):
            raise ValueError(f"encoding does not apply to {self}: text in Arrow or Parquet is always UTF-8")
        return files, split

    def version(self) -> Any:
        """Plain data that changes whenever the documents may have."""
        if self.on_hub:
            return tables.hub_revision(str(self), self.revision)
        # ctime, because copying can put back an old mtime.
        stats = ((path, path.stat()) for path in self.files)
        return [(str(path.absolute()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]

    def documents(self) -> Iterator[Document]:
        """Each is to be read before the next is asked for. Empty ones are left out, with one warning."""
        found, empty, first_empty = False, 0, None
        try:
            for where, blocks in self._read():
                if first := next(blocks, ""):
                    found = True
                    yield itertools.chain([first], blocks)
                else:
                    empty, first_empty = empty + 1, first_empty or where
        finally:  # The reader may stop early.
            if found and empty:
                logger.warning("left out %d empty document(s), the first at %s", empty, first_empty)
        if not found:
            raise ValueError(f"{self} holds no text")

    def _read(self) -> Iterator[tuple[str, Iterator[str | TokenIds]]]:
        options = records.Options(self.column, self.encoding, strict=self.rules > 2)
        if self.on_hub:
            split = self.split or (None if self._is_scored else "train")
            rows = tables.read_hub(str(self), self.revision or self.version(), self.subset, split, options)
            yield from _checked(rows, options.strict)
            return
        if 0 < len(plain := [path for path in self.files if suffix(path) not in _READERS]) < len(self.files):
            logger.warning("%d file(s) beside the records are read as plain text, such as %s", len(plain), plain[0])
        # Among other files, such as a repository's, an empty text file is no shard.
        shards = {*_READERS, *text.COMPRESSED, *([".txt"] if set(map(suffix, self.files)) == {".txt"} else [])}
        for path in self.files if self.rules > 1 else ():  # First, since hours of tokenizing may come before it.
            check_downloaded(path, may_be_empty=not options.strict or path.suffix.lower() not in shards)
        for path in self.files:
            if self.data is None:
                with tokenize.open(path) as file:  # Python source may name its own encoding.
                    yield str(path), iter([file.read()])
            elif reader := _READERS.get(suffix(path)):
                yield from _checked(reader(path, options), options.strict)
            else:
                yield str(path), records.read_plain(path, options)


def _checked(rows: records.Records, strict: bool) -> Iterator[tuple[str, Iterator[str | TokenIds]]]:
    for where, fields in rows:
        name, value = next(iter(fields.items()))
        if isinstance(value, list | np.ndarray):
            if not (value.dtype.kind in "iu" if isinstance(value, np.ndarray) else set(map(type, value)) <= {int}):
                raise ValueError(f"{where}: the text is a list, and not of whole numbers, as token ids are")
            value = TokenIds(np.asarray(value), where, _numbers(fields, len(value), where)) if len(value) else ""
        elif not isinstance(value, str | None):
            kind = _KIND_NAMES.get(type(value), f"of type {type(value).__name__}")
            raise ValueError(f"{where}: the text is {kind}, not a string or a list of token ids")
        elif strict and value and _IDS_AS_TEXT.fullmatch(f"{name.strip()}={value[:64]}"):
            raise ValueError(f"{where}: {name} is a string; save token ids as lists, in JSON Lines, Parquet or Arrow")
        elif value and not value.isascii() and (half := re.search("[\ud800-\udfff]", value)):
            raise ValueError(f"{where}: {half[0]!a} is half of a character")
        yield where, iter([value or ""])


def _numbers(fields: dict[str, Any], size: int, where: str) -> np.ndarray | None:
    """A document starts where the mask's value changes, the positions do not rise, or one of the lengths ends."""
    given = {name: np.asarray(fields[name]) for name in records.LAYOUT if fields.get(name) is not None}
    for name, own in given.items():
        is_whole = own.dtype.kind in "biuf" and np.isfinite(own).all() and (own == own.astype(int)).all()
        if own.ndim != 1 or not is_whole or size != (own.sum() if name == "seq_lengths" else len(own)):
            raise ValueError(f"{where}: {name} must be a list of whole numbers that fits the row's {size} token ids")
    if not given:
        return None
    mask, positions = given.get("attention_mask", np.ones(size)), given.get("position_ids", np.arange(size))
    starts = np.append(True, (mask[1:] != mask[:-1]) | (positions[1:] <= positions[:-1]))
    starts |= np.isin(np.arange(size), np.cumsum(given.get("seq_lengths", [])))
    return starts.cumsum() * (mask != 0)
