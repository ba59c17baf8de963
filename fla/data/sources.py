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
from fla.data.files import check_downloaded, choose_files, standard_library, suffix

logger = logging.getLogger(__name__)


class TokenIds(NamedTuple):
    """A record that is already tokenized."""

    ids: np.ndarray
    where: str


Document = Iterable[str | TokenIds]  # Its ids, or its text in blocks: a document may be larger than memory.

# A run keeps the rules that it began under. Under 1, it reads every file and holds out whole sequences.
RULES = 2

# The command-line flags that make a Source.
FLAGS = {
    "data": ("PATH", "a file, a folder, a glob in quotes, or a hub dataset's owner/name"),
    "column": ("NAME", "the column that holds the text or token ids (default: text, content or input_ids)"),
    "subset": ("NAME", "a hub dataset's subset"),
    "split": ("NAME", "the split of a hub dataset or of a folder in splits, or all (default: train)"),
    "revision": ("NAME", "a hub dataset's branch, tag or commit (default: the newest)"),
    "encoding": ("NAME", "that of files with no byte order mark, such as cp1252 or utf-16-le (default: UTF-8)"),
}

_TABLES = {".parquet": tables.read_parquet, ".pq": tables.read_parquet, ".arrow": tables.read_arrow}
_READERS = _TABLES | {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), records.read_json),
    **dict.fromkeys((".csv", ".tsv"), records.read_csv),
}
_UNREADABLE = (".7z", ".doc", ".docx", ".pdf", ".rtf", ".tar", ".tgz", ".xls", ".xlsx", ".zip")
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

    @functools.cached_property
    def files(self) -> list[Path]:
        """The local files, in the order of their paths."""
        if self.subset is not None or self.revision is not None or (self.split is not None and self.data is None):
            key = next(key for key in ("subset", "revision", "split") if getattr(self, key) is not None)
            raise ValueError(f"{key} chooses part of a hub dataset, and {self} is not one")
        if self.data is None:
            files = standard_library()
        else:
            files = choose_files(self.data, "all" if self.rules == 1 else self.split, _READERS)
        for path in files:
            if suffix(path) in _UNREADABLE:
                raise ValueError(f"{path}: {suffix(path)} files cannot be read; give text, JSON, CSV, Parquet or Arrow")
        if self.column is not None and not any(suffix(path) in _READERS for path in files):
            raise ValueError(f"the column {self.column!r} was asked for, but {self} is plain text")
        if self.encoding is not None and all(suffix(path) in _TABLES for path in files):
            raise ValueError(f"encoding does not apply to {self}: text in Arrow or Parquet is always UTF-8")
        return files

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
        if self.on_hub:
            rows = tables.read_hub(str(self), self.revision or self.version(), self.subset, self.split, self.column)
            yield from _checked(rows)
            return
        if 0 < len(plain := [path for path in self.files if suffix(path) not in _READERS]) < len(self.files):
            logger.warning("%d file(s) beside the records are read as plain text, such as %s", len(plain), plain[0])
        for path in self.files:
            if self.rules > 1:
                check_downloaded(path)
            if self.data is None:
                with tokenize.open(path) as file:  # Python source may name its own encoding.
                    yield str(path), iter([file.read()])
            elif reader := _READERS.get(suffix(path)):
                yield from _checked(reader(path, self.column, self.encoding))
            else:
                yield str(path), records.read_plain(path, self.column, self.encoding)


def _checked(values: records.Records) -> Iterator[tuple[str, Iterator[str | TokenIds]]]:
    for where, value in values:
        if isinstance(value, list | np.ndarray):
            if not (value.dtype.kind in "iu" if isinstance(value, np.ndarray) else set(map(type, value)) <= {int}):
                raise ValueError(f"{where}: the text is a list, and not of whole numbers, as token ids are")
            value = TokenIds(np.asarray(value), where) if len(value) else ""
        elif not isinstance(value, str | None):
            kind = _KIND_NAMES.get(type(value), f"of type {type(value).__name__}")
            raise ValueError(f"{where}: the text is {kind}, not a string or a list of token ids")
        elif value and not value.isascii() and (half := re.search("[\ud800-\udfff]", value)):
            raise ValueError(f"{where}: {half[0]!a} is half of a character")
        yield where, iter([value or ""])
