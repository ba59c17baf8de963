"""Finds text files and decodes them, however they were saved."""

import codecs
import glob
import os
import re
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path

_FORMAT_OF_SUFFIX = {
    ".arrow": "Arrow",
    ".bz2": "bzip2",
    ".csv": "CSV",
    ".gz": "gzip",
    ".json": "JSON",
    ".jsonl": "JSON Lines",
    ".ndjson": "JSON Lines",
    ".parquet": "Parquet",
    ".pdf": "PDF",
    ".tar": "tar",
    ".tsv": "TSV",
    ".xz": "xz",
    ".zip": "zip",
    ".zst": "Zstandard",
}
_FORMAT_OF_SIGNATURE = {b"\x1f\x8b": "gzip", b"PAR1\x15": "Parquet", b"PK\x03\x04": "zip", b"%PDF-": "PDF"}

# UTF-32 comes first, since its little-endian mark begins with that of UTF-16.
_ENCODING_OF_MARK = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
}

_NOT_STANDARD_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


def read_documents(source: str | None) -> Iterator[str]:
    """The text of each file in a file, folder or glob, in the order of their paths. None: the standard library."""
    if source is None:
        yield from _standard_library()
        return
    found = False
    for path in _find_files(source):
        if text := read_text(path):
            found = True
            yield text
    if not found:
        raise ValueError(f"{source} holds no text")


def read_text(path: Path) -> str:
    """The file's text with no byte order mark, with line feeds as line ends, and with exactly one at its end."""
    raw = path.read_bytes()
    signatures = (name for signature, name in _FORMAT_OF_SIGNATURE.items() if raw.startswith(signature))
    if name := next(signatures, _FORMAT_OF_SUFFIX.get(path.suffix.lower())):
        raise ValueError(f"{path} is a {name} file, and only plain text can be read")
    encoding = _detect_encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding).count("\n") + 1
        raise ValueError(
            f"{path}, line {line}: byte 0x{raw[error.start]:02x} is not valid {encoding}; save the file as UTF-8"
        ) from None
    text = re.sub(r"\r\n?", "\n", text.lstrip("\ufeff"))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line}: a NUL character; the file is binary, or should be saved as UTF-8")
    text = text.rstrip("\n")
    return text + "\n" if text else ""


def _detect_encoding(raw: bytes) -> str:
    for mark, encoding in _ENCODING_OF_MARK.items():
        if raw.startswith(mark):
            return encoding
    # Unmarked UTF-16 shows in its spaces and line feeds, whose zero byte always falls on the same side.
    if b"\0" in raw:
        units = [raw[start : start + 2] for start in range(0, min(len(raw), 4096), 2)]
        little = units.count(b" \0") + units.count(b"\n\0")
        big = units.count(b"\0 ") + units.count(b"\0\n")
        if bool(little) != bool(big) and b"\0\0" not in units:
            return "UTF-16-LE" if little else "UTF-16-BE"
    return "UTF-8"


def _find_files(source: str) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    pattern = os.path.join(glob.escape(str(path)), "**") if path.is_dir() else str(path)
    files = sorted(Path(name) for name in glob.glob(pattern, recursive=True) if not os.path.isdir(name))
    if not source or not files:
        raise FileNotFoundError(f"no file found at {source!r}; give a text file, a folder of them or a glob")
    return files


def _standard_library() -> Iterator[str]:
    root = Path(sysconfig.get_path("stdlib"))
    paths: list[Path] = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name not in _NOT_STANDARD_LIBRARY]
        paths += [Path(folder, name) for name in names if name.endswith(".py")]
    # A distribution may leave dangling links here, such as Debian's sitecustomize.py.
    paths = sorted(path for path in paths if path.is_file())
    if not paths:
        raise FileNotFoundError(f"this Python has no standard library source in {root}; give text with --data")
    for path in paths:
        with tokenize.open(path) as file:
            if text := file.read():
                yield text
