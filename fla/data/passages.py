"""Divides documents into passages, the units that are held out, and gives each a key.

The cuts and the keys depend on the text alone: not on its file, its place, its neighbours or the tokenizer. Stored runs
depend on these exact choices.
"""

import collections
import hashlib
import re
from collections.abc import Callable, Iterator

import numpy as np

LONGEST, _SHORTEST = 4096, 256  # characters
_STARTS = (re.compile(r"(?s).*\n"), re.compile(r"(?s).*\s"))  # of a line, or else of a word


class Passages:
    """Takes the pieces of a corpus in order, and yields the key and the first token of each passage as it ends."""

    def __init__(self) -> None:
        self._text, self._start = "", 0  # The passage under way
        self._pieces: collections.deque[tuple[int, int, Callable[[int], int]]] = collections.deque()
        self._done = 0  # characters of the document before `_text`

    def add(self, text: str, position: int, locate: Callable[[int], int]) -> Iterator[tuple[int, int]]:
        """A piece whose tokens begin at `position`. `locate` gives the number of them before a character."""
        self._pieces.append((self._done + len(self._text), position, locate))
        text, start = self._text + text, 0
        while len(text) - start > LONGEST:
            end = _cut(text, start)
            yield _key(text[start:end]), self._start
            while len(self._pieces) > 1 and self._pieces[1][0] <= self._done + end:
                self._pieces.popleft()
            character, position, locate = self._pieces[0]
            start, self._start = end, position + locate(self._done + end - character)
        self._text, self._done = text[start:], self._done + start

    def end_document(self, position: int) -> Iterator[tuple[int, int]]:
        """The next one starts at `position`."""
        if self._pieces:
            yield _key(self._text), self._start
        self._text, self._start, self._done = "", position, 0
        self._pieces.clear()


def _cut(text: str, start: int) -> int:
    """Near the 16 characters with the lowest hash. So the cuts after an insertion soon fall where they did before."""
    first = start + _SHORTEST
    codes = np.frombuffer(text[first : start + LONGEST].encode("utf-32-le"), "<u4").astype(np.uint8)
    words: np.ndarray = np.ndarray(len(codes) - 7, "<u8", codes, strides=(1,)) * np.uint64(0x9E3779B97F4A7C15)
    hashes = (words[:-8] ^ words[8:] >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
    anchor = first + len(hashes) - 1 - int(hashes[::-1].argmin())  # The last, if text repeats
    matches = (pattern.match(text, anchor - _SHORTEST // 2, anchor) for pattern in _STARTS)
    return next((match.end() for match in matches if match), anchor)


def _key(text: str) -> int:
    """63 bits. White space does not count, since formats differ in it."""
    return int.from_bytes(hashlib.blake2b(text.encode().translate(None, b" \t\r\n"), digest_size=8).digest()) >> 1
