"""Decompresses and decodes a file as a stream."""

import bz2
import codecs
import functools
import io
import itertools
import lzma
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import webencodings
from xopen import xopen

BLOCK = 2**18  # bytes read at once
MOST = 2**28  # characters in a line, or in JSON that is loaded whole
COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")

_ADVICE = "save the file as UTF-8 or, if it is data, name its encoding with --encoding, such as utf-16-le or cp1252"
# A decoding error knows no line. So a bad byte becomes a lone surrogate, which no text holds, to find later.
codecs.register_error("fla.mark", lambda error: (chr(0xDC00 + error.object[error.start]), error.end))  # type: ignore
_NOT_TEXT = re.compile("[\0\udc00-\udcff]")
_LINE_FEEDS = re.compile("\n\n*")


def decompressed(file: Any, strict: bool = True) -> Any:
    stream: Any = xopen(file, "rb", threads=0)
    # Python takes a damaged later stream for trailing garbage and stops in silence. It has no public switch for that.
    if strict and isinstance(stream, bz2.BZ2File | lzma.LZMAFile):
        stream._buffer.raw._trailing_error = ()  # type: ignore[union-attr]
    return stream


def decode(path: Path, encoding: str | None = None, strict: bool = True) -> Iterator[str]:
    """The text in blocks, with line feeds as its line ends. A byte order mark is dropped, and wins over `encoding`."""
    named = webencodings.Encoding(encoding or "utf-8", codecs.lookup(encoding or "utf-8"))
    decoder = webencodings.IncrementalDecoder(named, "fla.mark")
    reader, line, begun = io.IncrementalNewlineDecoder(decoder, translate=True), 1, False
    with decompressed(path, strict) as file:
        for raw in itertools.chain(iter(functools.partial(_read, file, path), b""), [b""]):
            try:
                block = reader.decode(raw, final=not raw)
            except UnicodeError:  # Python's UTF-16 and UTF-32 do not guess either.
                raise ValueError(f"{path} has no byte order mark, which {encoding} needs; {_ADVICE}") from None
            if bad := _NOT_TEXT.search(block):
                line += block.count("\n", 0, bad.start())
                cause = "a NUL character" if bad[0] == "\0" else f"byte 0x{ord(bad[0]) % 256:02x}"
                name = decoder.encoding.name.upper()
                raise ValueError(f"{path}, line {line}: {cause} is not valid {name} text; {_ADVICE}")
            if block := block if begun else block.lstrip("\ufeff"):
                line, begun = line + block.count("\n"), True
                yield block


def _read(file: Any, path: Path) -> bytes:
    try:
        return file.read(BLOCK)
    except Exception as error:  # Each decompressor has its own.
        raise ValueError(f"{path} is cut short, damaged or not compressed as its name says ({error})") from None


def lines(path: Path, encoding: str | None = None, strict: bool = True) -> Iterator[tuple[int, str]]:
    """Each line's number and text. Empty lines come with the line before them, so that millions cost no time."""
    number, parts, size = 1, [], 0
    for block in decode(path, encoding, strict):
        start = 0
        while start < len(block):
            end = found.end() if (found := _LINE_FEEDS.search(block, start)) else len(block)
            parts.append(block[start:end])
            if (size := size + end - start) >= MOST:
                raise ValueError(f"{path}, line {number}: a line must be under {MOST:,} characters; use JSON Lines")
            if found:
                yield number, "".join(parts)
                number, parts, size = number + end - found.start(), [], 0
            start = end
    if parts:
        yield number, "".join(parts)


def plain_document(path: Path, encoding: str | None = None, strict: bool = True) -> Iterator[str]:
    """The file's text in blocks, less blank lines at either end, with a last newline. No blocks if that is nothing."""
    held = None  # The number of line feeds that count only if more text follows.
    for block in decode(path, encoding, strict):
        block = block.lstrip("\n") if held is None else block
        if text := block.rstrip("\n"):
            yield from ("\n" * min(BLOCK, left) for left in range(held or 0, 0, -BLOCK))
            yield text
            held = 0
        if held is not None:
            held += len(block) - len(text)
    if held is not None:
        yield "\n"
