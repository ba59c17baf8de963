"""The order in which a source's sequences are trained on. Resumed runs depend on this exact order."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

_ROUNDS = 6

Phase = Sequence[int]  # A stretch of training on one source: its seq_len, its seed, and how many sequences it took


class Place(NamedTuple):
    """How far a model has come in its data, over all the runs that trained it."""

    turn: int = 0  # The sequences taken from all sources
    phases: Mapping[str, Sequence[Phase]] = {}  # By a corpus's digest

    def after(self, taken: Mapping[str, int], length: int, seed: int) -> "Place":
        """When so many more sequences have been taken from each corpus."""
        phases = dict(self.phases)
        for digest, count in taken.items():
            earlier, start = _resumed(phases.get(digest, ()), length, seed)
            phases[digest] = [*earlier, [length, seed, start + count]]
        return Place(self.turn + sum(taken.values()), phases)


class Order:
    """Each epoch over `size` tokens is a new shuffle. A phase goes on with the order of the one before it.

    If its length or seed differs, it first takes the sequences of which the unfinished epoch has had no token.
    """

    def __init__(self, size: int, length: int, seed: int, phases: Sequence[Phase] = ()) -> None:
        earlier, self._start = _resumed(phases, length, seed)
        self._length, self._count = length, -(-size // length)
        self._key = f"{seed}/{len(earlier)}" if earlier else str(seed)
        self._seen, self._unseen = np.empty((2, 0), np.int64), np.empty(0, np.int64)
        if earlier:
            self._seen = Order(size, earlier[-1][0], earlier[-1][1], earlier)._spans_so_far()
            firsts, ends = self._seen[0] // length, np.minimum(-(-self._seen[1] // length), self._count)
            changes = np.bincount(firsts, minlength=self._count + 1) - np.bincount(ends, minlength=self._count + 1)
            self._unseen = np.flatnonzero(changes.cumsum()[:-1] == 0)

    def drawn(self, turn: int) -> int:
        """The sequence that this phase trains on after `turn` others."""
        if (turn := self._start + turn) < len(self._unseen):
            return int(self._unseen[_shuffled(turn, len(self._unseen), self._key)])
        epoch, index = divmod(turn - len(self._unseen), self._count)
        return _shuffled(index, self._count, f"{self._key} {epoch}")

    def _spans_so_far(self) -> np.ndarray:
        """The starts and ends of what the unfinished epoch has had, before `drawn(0)`."""
        if self._start < len(self._unseen):
            seen, numbers = self._seen, self._unseen[_first_shuffled(self._start, len(self._unseen), self._key)]
        else:
            epoch, index = divmod(self._start - len(self._unseen), self._count)
            seen, numbers = self._seen[:, :0], _first_shuffled(index, self._count, f"{self._key} {epoch}")
        return np.concatenate([seen, np.stack([numbers, numbers + 1]) * self._length], axis=1)


def _resumed(phases: Sequence[Phase], length: int, seed: int) -> tuple[Sequence[Phase], int]:
    """The phases before the one of this length and seed, and the sequences that this one has taken."""
    return (phases[:-1], phases[-1][2]) if phases and list(phases[-1][:2]) == [length, seed] else (phases, 0)


def _shuffled(index: int, count: int, key: str) -> int:
    """A permutation of range(count) that takes no memory and is the same under every release of every library.

    A Feistel network permutes the numbers of 2 * `bits` bits, and is applied until the result is in range.
    """
    bits = (count.bit_length() + 1) // 2
    while True:
        high, low = divmod(index, 2**bits)
        for turn in range(_ROUNDS):
            high, low = low, (high + _noise(key, turn, low)) % 2**bits
        if (index := high * 2**bits + low) < count:
            return index


def _first_shuffled(size: int, count: int, key: str) -> np.ndarray:
    """`_shuffled` of each of range(size), at once."""
    base = 2 ** ((count.bit_length() + 1) // 2)
    tables = np.array([[_noise(key, turn, low) % base for low in range(base)] for turn in range(_ROUNDS)], np.int64)
    found, pending = np.arange(size, dtype=np.int64), np.arange(size)
    while len(pending):
        high, low = np.divmod(found[pending], base)
        for table in tables:
            high, low = low, (high + table[low]) % base
        found[pending] = high * base + low
        pending = pending[found[pending] >= count]
    return found


def _noise(key: str, turn: int, low: int) -> int:
    return int.from_bytes(hashlib.blake2s(f"{key} {turn} {low}".encode(), digest_size=8).digest())
