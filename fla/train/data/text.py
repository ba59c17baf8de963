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

BLOCK = 2**18  # characters read at once
COMPRESSED = (".gz", ".bz2", ".xz")

_OPENER_OF_SIGNATURE: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh\d1AY": bz2.open, rb"\xfd7zXZ": lzma.open}

# UTF-32 comes first, since its little-endian mark begins with that of UTF-16.
_ENCODING_OF_MARK = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
    codecs.BOM_UTF8: "UTF-8",
}
_ADVICE = "save the file as UTF-8 or, if it is data, name its encoding with --encoding, such as utf-16-le or cp1252"


def _mark(error: Any) -> tuple[str, int]:
    """A decoding error knows no line. So a bad byte becomes a lone surrogate, which no text holds, to find later."""
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error("fla.mark", _mark)
_NOT_TEXT = re.compile("[\0\udc00-\udcff]")


def decode(path: Path, by_line: bool = False, encoding: str | None = None) -> Iterator[str]:
    """The file's text in blocks or lines: decompressed, with no byte order mark and with line feeds as line ends.

    The encoding is that of the mark, or else `encoding`, or else UTF-8.
    """
    with open(path, "rb") as file:
        start = file.read(8)
    opener = next((opener for signature, opener in _OPENER_OF_SIGNATURE.items() if re.match(signature, start)), open)
    if opener is open and start and path.suffix.lower() in COMPRESSED:
        raise ValueError(f"{path} is not compressed, as its name says; download it again, or rename it")
    line = 1
    try:
        with opener(path, "rb") as file:
            start = file.read(4)
            marked = (name for mark, name in _ENCODING_OF_MARK.items() if start.startswith(mark))
            encoding = next(marked, encoding or "UTF-8")
            file.seek(0)
            reader = io.TextIOWrapper(file, encoding, "fla.mark")
            for index, part in enumerate(reader if by_line else iter(lambda: reader.read(BLOCK), "")):
                if bad := _NOT_TEXT.search(part):
                    line += part.count("\n", 0, bad.start())
                    cause = f"byte 0x{ord(bad[0]) % 256:02x} is not valid {encoding}"
                    if bad[0] == "\0":
                        cause = f"a NUL character, so this is not {encoding} text"
                    raise ValueError(f"{path}, line {line}: {cause}; {_ADVICE}")
                yield part if index else part.lstrip("\ufeff")
                line += part.count("\n")
    except UnicodeError:  # Python's UTF-16 and UTF-32 do not guess either.
        raise ValueError(f"{path} has no byte order mark, which {encoding} needs; {_ADVICE}") from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"{path}, from line {line} on: the file is cut short or damaged ({error})") from None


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
