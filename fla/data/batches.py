"""Cuts a corpus into sequences, and packs them into batches."""

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fla.data.held_out import Division, Span, gaps
from fla.data.order import Order, Phase
from fla.data.shards import Corpus


class Batch(NamedTuple):
    """Sequences in one row. Every token has a target, and none is padding."""

    input_ids: np.ndarray
    targets: np.ndarray
    offsets: np.ndarray  # where a sequence or a document starts, and the end


class _Row:
    """Spans of the corpus, laid end to end."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self._spans = [(start, end) for start, end in spans if start < end]
        self._ends = list(itertools.accumulate(end - start for start, end in self._spans))
        self.size = self._ends[-1] if self._ends else 0

    def locate(self, position: int, count: int) -> Iterator[tuple[int, int]]:
        """Where `count` tokens are in the corpus, as starts and counts. After the last comes the first again."""
        while count:
            position %= self.size
            index = bisect.bisect_right(self._ends, position)
            rest = self._ends[index] - position
            yield self._spans[index][1] - rest, (taken := min(rest, count))
            position, count = position + taken, count - taken


class Sequences:
    """The corpus as numbered sequences of one length: those to train on, and then those held out.

    The last to train on is filled up from the first. The last held out may be short.
    """

    def __init__(self, corpus: Corpus, length: int, division: Division, phases: Sequence[Phase] = ()) -> None:
        self.corpus, self.length, self.division = corpus, length, division
        self._trained, self._held = _Row(gaps(division.untrained, corpus.size)), _Row(division.scored)
        self.train_count, self.held_out_tokens = -(-self._trained.size // length), self._held.size
        self.held_out = [self.train_count + index for index in range(-(-self._held.size // length))]
        self._order = functools.cache(functools.partial(Order, self._trained.size, length, phases=phases))

    def drawn(self, turn: int, seed: int) -> int:
        """The sequence that this run trains on after `turn` others."""
        return self._order(seed).drawn(turn)

    def pack(self, numbers: Sequence[int]) -> Batch:
        return pack((self, number) for number in numbers)

    def read(self, number: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each span of a sequence: its tokens, their targets, and where the state restarts."""
        if number < self.train_count:
            spans = self._trained.locate(number * self.length, self.length)
        else:
            position = (number - self.train_count) * self.length
            spans = self._held.locate(position, min(self.length, self._held.size - position))
        for start, count in spans:
            ids, is_start = self.corpus.read(start, count + 1)
            is_start[0] = True
            yield ids[:-1], np.where(is_start[1:], self.corpus.end_id, ids[1:]), is_start[:-1]


def pack(chosen: Iterable[tuple[Sequences, int]]) -> Batch:
    """Sequences in one row, each given by its corpus and its number there."""
    parts = (part for own, number in chosen for part in own.read(number))
    ids, targets, is_start = map(np.concatenate, zip(*parts, strict=True))
    return Batch(ids[None], targets[None], np.append(np.flatnonzero(is_start), len(ids)).astype(np.int32))
