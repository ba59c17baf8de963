"""Streams the text column of JSON and CSV files. Each reader yields a record's first line and its value."""

import csv
import functools
import itertools
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fla.train.data.text import decode

logger = logging.getLogger(__name__)

_USUAL_COLUMNS = ("text", "content")
_DELIMITERS = ",;\t|"
# Objects become tuples of pairs: a dict would drop the first of two equal keys.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)
_NOT_SPACE = re.compile(r"[^ \t\n\ufeff]")  # Files that were joined have a byte order mark each.


@functools.lru_cache(maxsize=64)
def _matches(names: tuple[str, ...], column: str | None) -> list[int]:
    wanted = _USUAL_COLUMNS if column is None else [column.strip().casefold()]
    exact = [index for index, name in enumerate(names) if name == column]
    return exact or [index for index, name in enumerate(names) if name.strip().casefold() in wanted]


def find_column(names: tuple[str, ...], column: str | None, where: str) -> int:
    """The index of `column` or, if that is None, of the one column with a usual name. Case does not matter."""
    matches = _matches(names, column)
    if len(matches) == 1:
        return matches[0]
    if matches:
        cause = f"{' and '.join(repr(names[index]) for index in matches)} could each be the text"
    else:
        wanted = " or ".join(map(repr, _USUAL_COLUMNS if column is None else [column]))
        cause = f"no column is named {wanted} among {[name[:40] for name in names[:20]]}"
    raise ValueError(f"{where}: {cause}; name the right one with --column")


def is_json_record(line: str, column: str | None) -> bool:
    try:
        value = _DECODER.decode(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, tuple) and bool(_matches(tuple(name for name, _ in value), column))


def read_json(path: Path, column: str | None, encoding: str | None = None) -> Iterator[tuple[int, Any]]:
    """JSON Lines and JSON alike: a run of records or of arrays of records. A record is an object or a string."""
    for line, record in _JsonStream(path, encoding).records():
        if isinstance(record, tuple):
            record = record[find_column(tuple(name for name, _ in record), column, f"{path}, line {line}")][1]
        elif column is not None:
            raise ValueError(f"{path}, line {line}: the record is not an object, so it has no column {column!r}")
        yield line, record


class _JsonStream:
    """Holds one record of the file at a time, where `json.load` would hold them all."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self.blocks = path, decode(path, encoding=encoding)
        self.text, self.position, self.line = "", 0, 1

    def records(self) -> Iterator[tuple[int, Any]]:
        strings = False  # Whether an array has held one.
        while character := self._peek():
            if character != "[":
                yield self._value()
                continue
            if strings:
                raise ValueError(
                    f"{self.path}, line {self.line}: a second array of strings, which could be documents or the "
                    'fields of one; write each document as {"text": ...}'
                )
            self.position += 1
            first, opened = True, self.line
            while (character := self._peek()) != "]":
                if not character:
                    raise ValueError(f"{self.path}, line {self.line}: the array from line {opened} is never closed")
                if not first and character != ",":
                    raise ValueError(f"{self.path}, line {self.line}: not valid JSON: expecting ',' or ']'")
                self.position += not first
                first, strings = False, strings or self._peek() == '"'
                yield self._value()
            self.position += 1

    def _peek(self) -> str:
        """Move to the next character that is not white space, and return it; nothing at the end."""
        while not (found := _NOT_SPACE.search(self.text, self.position)):
            self._advance(len(self.text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _value(self) -> tuple[int, Any]:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                # What is cut off by the end of a block fails within a literal's length of it, or is a string.
                cut_off = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated string")
                line = self.line + self.text.count("\n", self.position, error.pos)
                if not (cut_off and self._read_more()):
                    cause = error.msg.removesuffix(" at").removesuffix(" starting").lower()
                    found = "" if line == self.line else f" (found on line {line})"
                    raise ValueError(f"{self.path}, line {self.line}: not valid JSON: {cause}{found}") from None
            else:
                line = self.line
                self._advance(end)
                return line, value

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        """At least double what is left, so that a long record is parsed only a few times."""
        parts, size = [self.text[self.position :]], 0
        for block in self.blocks:
            parts.append(block)
            if (size := size + len(block)) > len(parts[0]):
                break
        self.text, self.position = "".join(parts), 0
        return size > 0


def read_csv(path: Path, column: str | None, encoding: str | None = None) -> Iterator[tuple[int, Any]]:
    """A header and rows. The delimiter is the one under which the header names the text column."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**30))
    lines = decode(path, by_line=True, encoding=encoding)
    # Excel's own first line, "sep=;", says no more than the header does.
    filled = ((n, line) for n, line in enumerate(lines, 1) if line.strip(_DELIMITERS + " \n") and line[:4] != "sep=")
    offset, first = next(filled, (0, ""))
    if not first:
        return
    header, dialect = _read_header(first, column)
    index = find_column(header, column, f"{path}, line {offset}, taken as the header")
    rows, warned = csv.reader(lines, strict=True, **dialect), dialect["delimiter"] != "\t"
    while True:
        line = offset + rows.line_num + 1
        try:
            row = next(rows, None)
        except csv.Error as error:
            cause = "a quote is never closed" if "end of data" in str(error) else "text follows a closing quote"
            raise ValueError(f'{path}, line {line}: {cause}; within a quoted field, write " as ""') from None
        if row is None:
            return
        if not "".join(row).strip():
            continue
        # Files that were joined repeat their header. With one column, only a byte order mark tells it from a text.
        names = (row[0].lstrip("\ufeff"), *row[1:])
        if (len(row) > 1 or names[0] != row[0]) and sorted(names) == sorted(header):
            if names != header:
                raise ValueError(f"{path}, line {line}: a second header with the columns in another order")
            continue
        if len(row) != len(header):
            raise ValueError(
                f"{path}, line {line}: {len(row)} fields where the header has {len(header)}; "
                f"a field that holds {dialect['delimiter']!r} or a line break needs quotes"
            )
        # Many TSV files do not quote. In those, a text that opens with a quote would swallow the rows after it.
        if (
            not warned
            and "\n" in row[index]
            and all(part.count("\t") == len(row) - 1 for part in "\t".join(row).split("\n"))
        ):
            warned = True
            logger.warning(
                "%s, line %d: a quote joins lines that look like rows; if they are, quote each text", path, line
            )
        yield line, row[index]


def _read_header(line: str, column: str | None) -> tuple[tuple[str, ...], dict[str, Any]]:
    candidates: list[tuple[Any, tuple[str, ...], dict[str, Any]]] = []
    # With one column there is no telling the delimiter. NUL, which no file holds, keeps its lines whole.
    for delimiter, spaced in itertools.product("\0" + _DELIMITERS, (False, True)):
        if not spaced or delimiter + " " in line:
            dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced}
            header = tuple(next(csv.reader([line], **dialect)))
            if not spaced or header != candidates[-1][1]:  # The space may be inside a quoted name.
                candidates.append(((bool(_matches(header, column)), len(header), spaced), header, dialect))
    return max(candidates, key=lambda candidate: candidate[0])[1:]
