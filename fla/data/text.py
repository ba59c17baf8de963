"""Decodes a file as a stream."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

BLOCK = 2**18  # characters read at once
MOST = 2**28  # characters in a line, or in JSON that is loaded whole
COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".gzip": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
COMPRESSED |= dict.fromkeys((".zst", ".zstd"), lambda path, mode: io.BufferedReader(pa.input_stream(path, "zstd")))
_ENDING_OF_SIGNATURE = {rb"\x1f\x8b": ".gz", rb"BZh\d1AY": ".bz2", rb"\xfd7zXZ": ".xz", rb"\(\xb5/\xfd": ".zst"}

_MARKED = ("UTF-32-LE", "UTF-32-BE", "UTF-16-LE", "UTF-16-BE", "UTF-8")  # The first's mark begins with the third's.
_ADVICE = "save the file as UTF-8 or, if it is data, name its encoding with --encoding, such as utf-16-le or cp1252"
# A decoding error knows no line. So a bad byte becomes a lone surrogate, which no text holds, to find later.
codecs.register_error("fla.mark", lambda error: (chr(0xDC00 + error.object[error.start]), error.end))  # type: ignore
_NOT_TEXT = re.compile("[\0\udc00-\udcff]")


def decompressed(path: Path) -> Any:
    """A format's signature wins over the name's ending."""
    with open(path, "rb") as file:
        signed = [ending for signature, ending in _ENDING_OF_SIGNATURE.items() if re.match(signature, file.peek(8))]
    return COMPRESSED.get(signed[0] if signed else path.suffix.lower(), open)(path, "rb")


def decode(path: Path, by_line: bool = False, encoding: str | None = None) -> Iterator[str]:
    """The text in blocks or lines that end in line feeds. A byte order mark is dropped, and wins over `encoding`."""
    line, file = 1, decompressed(path)
    try:
        with file:
            marked = (name for name in _MARKED if file.peek(4).startswith("\ufeff".encode(name)))
            reader = io.TextIOWrapper(file, encoding := next(marked, encoding or "UTF-8"), "fla.mark")
            for index, part in enumerate(iter(lambda: reader.readline(MOST) if by_line else reader.read(BLOCK), "")):
                if len(part) == MOST:
                    raise ValueError(f"{path}, line {line}: a line must be under {MOST:,} characters; use JSON Lines")
                if bad := _NOT_TEXT.search(part):
                    line += part.count("\n", 0, bad.start())
                    cause = "a NUL character" if bad[0] == "\0" else f"byte 0x{ord(bad[0]) % 256:02x}"
                    raise ValueError(f"{path}, line {line}: {cause} is not valid {encoding} text; {_ADVICE}")
                yield part if index else part.lstrip("\ufeff")
                line += part.count("\n")
    except UnicodeError:  # Python's UTF-16 and UTF-32 do not guess either.
        raise ValueError(f"{path} has no byte order mark, which {encoding} needs; {_ADVICE}") from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        cause = "is cut short, damaged or not compressed as its name says"
        raise ValueError(f"{path}, from line {line} on: the file {cause} ({error})") from None


def plain_document(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The file's text in blocks, less blank lines at either end, with a last newline. No blocks if that is nothing."""
    held = None  # Line feeds, which count only if more text follows.
    for block in decode(path, encoding=encoding):
        block = block.lstrip("\n") if held is None else held + block
        if text := block.rstrip("\n"):
            yield text
        if block:
            held = block[len(text) :]
    if held is not None:
        yield "\n"
