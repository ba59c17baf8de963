"""Reads one column of text, JSON and CSV files. Each reader yields where a record is, and its fields."""

import contextlib
import csv
import functools
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fla.data import text

Records = Iterator[tuple[str, dict[str, Any]]]  # The text or the token ids come first.

LAYOUT = ("attention_mask", "position_ids", "seq_lengths")  # These say where a row of token ids has its documents.
QUOTED = 2**24  # characters in the further lines of a row of CSV

_DELIMITERS = ",;\t|"
_QUOTING = 'put quotes around a field that has one and write " as "" within it, or save the data as JSON Lines'
# Objects become tuples of pairs: a dict would drop the first of two equal keys.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)
_VALUE = re.compile(r"[^ \t\n\ufeff]")  # Files that were joined have a byte order mark each.
_ELEMENT = re.compile(r"[^ \t\n,]")


class Options(NamedTuple):
    column: str | None
    encoding: str | None
    strict: bool  # False for a stored run, which must get the tokens that it had, even from a file that was misread.


@functools.lru_cache(maxsize=64)
def _matches(names: tuple[str, ...], column: str | None) -> list[int]:
    def named(*wanted: str) -> list[int]:
        return [index for index, name in enumerate(names) if name.strip().casefold() in wanted]

    if column is None:
        return named("text", "content") or named("input_ids")
    return [index for index, name in enumerate(names) if name == column] or named(column.strip().casefold())


def find_column(names: tuple[str, ...], column: str | None, where: str = "") -> int:
    """The index of `column` or, if that is None, of the one column with a usual name. Case does not matter."""
    if len(matches := _matches(names, column)) == 1:
        return matches[0]
    wanted = "'text', 'content' or 'input_ids'" if column is None else repr(column)
    cause = f"no column is named {wanted} among {[name[:40] for name in names[:20]]}"
    if matches:
        cause = f"{' and '.join(repr(names[index]) for index in matches)} could each be the text"
    raise ValueError(f"{where}{where and ': '}{cause}; name the right one with --column")


def wanted_columns(names: tuple[str, ...], options: Options, where: str = "") -> list[str]:
    name = names[find_column(names, options.column, where)]
    has_layout = options.strict and name.strip().casefold() not in ("text", "content")
    return [name, *(other for other in LAYOUT if has_layout and other in names and other != name)]


def read_plain(path: Path, options: Options) -> Iterator[str]:
    blocks, record = text.plain_document(path, options.encoding, options.strict), None
    first = next(blocks, "")
    with contextlib.suppress(ValueError, RecursionError):
        record = _DECODER.decode(first.partition("\n")[0])
    if isinstance(record, tuple) and _matches(tuple(name for name, _ in record), options.column):
        raise ValueError(f"{path}, line 1: this looks like JSON Lines; if it is, end the file's name in .jsonl")
    return itertools.chain([first], blocks)


def read_json(path: Path, options: Options) -> Records:
    """JSON Lines and JSON alike: a run of records or of arrays of records. A record is an object or a string."""
    strings = False  # Whether an array has held one.
    for start, written, value in _json_values(path, options):
        if (is_array := isinstance(value, list)) and strings:
            raise ValueError(f'{path}, line {start}: a second array of strings; write each document as {{"text": ...}}')
        for line, _, record in _scan(path, start, written[1:-1], _ELEMENT) if is_array else [(start, written, value)]:
            where, strings = f"{path}, line {line}", strings or (is_array and isinstance(record, str))
            if isinstance(record, tuple):
                fields, names = dict(record), tuple(name for name, _ in record)
                yield where, {name: fields[name] for name in wanted_columns(names, options, where)}
            elif options.column is not None:
                raise ValueError(f"{where}: the record is not an object, so it has no column {options.column!r}")
            else:
                yield where, {"": record}


def _json_values(path: Path, options: Options) -> Iterator[tuple[int, str, Any]]:
    """Line by line, for as long as the lines are whole values. The rest is loaded at once."""
    lines = text.lines(path, options.encoding, options.strict)
    for number, line in lines:
        try:
            yield from list(_scan(path, number, line))
        except ValueError:
            rest, size = [line], len(line)
            while size < text.MOST and (line := next(lines, (0, ""))[1]):
                rest.append(line)
                size += len(line)
            if size >= text.MOST:
                raise ValueError(
                    f"{path}, line {number}: not a whole JSON record. If the records span lines, write one to a line: "
                    f"such a file is loaded whole, and must be under {text.MOST:,} characters"
                ) from None
            yield from _scan(path, number, "".join(rest))


def _scan(path: Path, line: int, written: str, starts: re.Pattern[str] = _VALUE) -> Iterator[tuple[int, str, Any]]:
    """The line, the text and the value of each JSON value in a text that begins on `line`."""
    start = end = 0
    while found := starts.search(written, end):
        line, start = line + written.count("\n", start, found.start()), found.start()
        try:
            value, end = _DECODER.raw_decode(written, start)
        except json.JSONDecodeError as error:
            cause, last = re.sub("( starting)? at$", "", error.msg), line + written.count("\n", start, error.pos)
            cause = f"{cause.lower()} at {written[error.pos : error.pos + 20]!r}"
            cause += "" if last == line else f" (found on line {last})"
            raise ValueError(f"{path}, line {line}: not valid JSON: {cause}") from None
        except RecursionError:
            raise ValueError(f"{path}, line {line}: the JSON is nested too deeply") from None
        yield line, written[start:end], value


def read_csv(path: Path, options: Options) -> Records:
    """A header and rows. The delimiter is the one under which the header names the text column."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**30))
    lines = text.lines(path, options.encoding, options.strict)
    # Excel's own first line, "sep=;", says no more than the header does.
    filled = ((n, line) for n, line in lines if line.strip(_DELIMITERS + " \n") and line[:4] != "sep=")
    offset, first = next(filled, (0, "text"))
    header, dialect = _read_header(first, options.column)
    index = find_column(header, options.column, f"{path}, line {offset}, taken as the header")
    where, further = "", 0  # The row under way, and its characters after its first line

    def feed() -> Iterator[str]:
        nonlocal where, further
        for number, line in lines:
            where, further = (where, further + len(line)) if where else (f"{path}, line {number}", 0)
            if options.strict and further > QUOTED:
                raise ValueError(f"{where}: a quote is still open after {QUOTED:,} characters; {_QUOTING}")
            yield line

    delimiter, is_quoted = dialect["delimiter"], not options.strict
    try:
        for row in csv.reader(feed(), strict=True, **dialect):
            place, where = where, ""
            if not "".join(row).strip():
                continue
            # Files that were joined repeat their header. With one column, only a byte order mark tells it from a text.
            names = (row[0].lstrip("\ufeff"), *row[1:])
            if (len(row) > 1 or names[0] != row[0]) and sorted(names) == sorted(header):
                if names != header:
                    raise ValueError(f"{place}: a second header with the columns in another order")
                continue
            if len(row) != len(header):
                advice = f"a field that holds {delimiter!r} or a line break needs quotes"
                raise ValueError(f"{place}: {len(row)} fields where the header has {len(header)}; {advice}")
            if not is_quoted and any("\n" in field or delimiter in field for field in row):
                if _looks_like_rows(row, delimiter):
                    advice = "if they are, put quotes around the field that has one; if not, use JSON Lines"
                    raise ValueError(f"{place}: a quote joins lines that look like rows; {advice}")
                is_quoted = True  # The file's writer quotes, so its quotes are meant.
            yield place, {header[index]: row[index]}
    except csv.Error as error:
        cause = "a quote is never closed" if "end of data" in str(error) else "text follows a closing quote"
        raise ValueError(f"{where}: {cause}; {_QUOTING}") from None


def _looks_like_rows(row: list[str], delimiter: str) -> bool:
    """In a file that does not quote, a text that opens with a quote swallows the rows up to one that ends in one."""
    lines = [line.split(delimiter) for line in delimiter.join(row).split("\n") if line]
    if len(lines) < 2 or len(row) < 2 or any(len(line) != len(row) for line in lines):
        return False
    if delimiter == "\t":  # Tabs in a text mostly indent its lines.
        return len({not line[0] for line in lines}) == 1
    return any(all(field.strip().isdigit() for field in column) for column in zip(*lines, strict=True))


def _read_header(line: str, column: str | None) -> tuple[tuple[str, ...], dict[str, Any]]:
    # With one column there is no telling the delimiter. NUL, which no file holds, keeps its lines whole.
    candidates = []
    for delimiter in "\0" + _DELIMITERS:
        plain, header = (tuple(*csv.reader([line], delimiter=delimiter, skipinitialspace=s)) for s in (False, True))
        candidates.append((plain, {"delimiter": delimiter, "skipinitialspace": False}))
        if header != plain and delimiter + " " in line:
            candidates.append((header, {"delimiter": delimiter, "skipinitialspace": True}))
    return max(candidates, key=lambda c: (bool(_matches(c[0], column)), len(c[0]), c[1]["skipinitialspace"]))
