"""Decodes a file as a stream, however it was saved."""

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
}


def _mark(error: Any) -> tuple[str, int]:
    """A decoding error knows no line. So a bad byte becomes a lone surrogate, which no text holds, to find later."""
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error("fla.mark", _mark)
_NOT_TEXT = re.compile("[\0\udc00-\udcff]")


def decode(path: Path, by_line: bool = False) -> Iterator[str]:
    """The file's text in blocks or lines: decompressed, with no byte order mark and with line feeds as line ends."""
    with open(path, "rb") as file:
        start = file.read(8)
    opener = next((opener for signature, opener in _OPENER_OF_SIGNATURE.items() if re.match(signature, start)), open)
    if opener is open and start and path.suffix.lower() in COMPRESSED:
        raise ValueError(f"{path} is not compressed, as its name says; download it again, or rename it")
    line = 1
    try:
        with opener(path, "rb") as file:
            encoding = _detect_encoding(file.read(4096))
            file.seek(0)
            reader = io.TextIOWrapper(file, encoding, "fla.mark")
            for index, part in enumerate(reader if by_line else iter(lambda: reader.read(BLOCK), "")):
                if bad := _NOT_TEXT.search(part):
                    line += part.count("\n", 0, bad.start())
                    cause = f"byte 0x{ord(bad[0]) % 256:02x} is not valid {encoding}"
                    if bad[0] == "\0":
                        cause = "a NUL character, so this is not text"
                    raise ValueError(f"{path}, line {line}: {cause}; save the file as UTF-8, or leave it out")
                yield part if index else part.lstrip("\ufeff")
                line += part.count("\n")
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"{path}, from line {line} on: the file is cut short or damaged ({error})") from None


def plain_document(path: Path) -> Iterator[str]:
    """The file's text in blocks, less blank lines at either end, with a last newline. No blocks if that is nothing."""
    held = None  # Line feeds, which count only if more text follows.
    for block in decode(path):
        block = block.lstrip("\n") if held is None else held + block
        if text := block.rstrip("\n"):
            yield text
        if block:
            held = block[len(text) :]
    if held is not None:
        yield "\n"


def _detect_encoding(start: bytes) -> str:
    for mark, encoding in _ENCODING_OF_MARK.items():
        if start.startswith(mark):
            return encoding
    # Unmarked UTF-16 shows in its spaces and line feeds, whose zero byte always falls on the same side.
    units = [start[index : index + 2] for index in range(0, len(start), 2)] if b"\0" in start else []
    little = units.count(b" \0") + units.count(b"\n\0")
    big = units.count(b"\0 ") + units.count(b"\0\n")
    if bool(little) != bool(big) and b"\0\0" not in units:
        return "UTF-16-LE" if little else "UTF-16-BE"
    return "UTF-8"
