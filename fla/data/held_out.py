"""Which spans of a run's corpora are scored, and never trained on. Resumed runs depend on these exact choices.

A run scores the passages with the lowest keys, and trains on no copy of them in any source. It stores a `Lineage`,
from which a later phase knows passages that the model has never been trained on.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fla.data.shards import Corpus

Span = tuple[int, int]  # the first token, and the one after the last

REMEMBERED = 4096  # keys of the passages that were trained on
_ALL, _NONE = 2**63 - 1, -1
_BLOCK = 4096
_NO_KEYS = np.empty(0, np.int64)


class Division(NamedTuple):
    scored: list[Span]
    untrained: list[Span]  # Those, their copies, and what other sources and earlier phases score


class ByPosition(NamedTuple):
    """How a run of version 0.7 (rules 1) or 0.8 (rules 2) held out the text of one source."""

    rules: int
    eval_tokens: int
    length: int

    def spans(self, corpus: Corpus) -> list[Span]:
        if self.rules == 1:
            return _evenly_spaced_sequences(corpus, self.eval_tokens, self.length)
        return _spread_blocks(corpus, self.eval_tokens)


class Lineage(NamedTuple):
    """What is known of all the text that a model has been trained on. By default there is none.

    Of the keys up to `bound`, it has seen just those in `seen`. No phase trains on those in `held`. If the first phase
    held out by position, nothing is known but `positions`: by a corpus's digest, its spans or how to find them.
    """

    seen: np.ndarray = _NO_KEYS
    held: np.ndarray = _NO_KEYS
    bound: int = _ALL
    positions: Mapping[str, Any] = {}

    @classmethod
    def by_position(cls, positions: Mapping[str, ByPosition]) -> "Lineage":
        return cls(bound=_NONE, positions=positions)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Lineage":
        seen, held = (np.frombuffer(bytes.fromhex(record[name]), "<i8") for name in ("seen", "held"))
        return cls(seen, held, record["bound"], record["positions"])

    def record(self) -> dict[str, Any]:
        keys = {name: getattr(self, name).astype("<i8").tobytes().hex() for name in ("seen", "held")}
        return keys | {"bound": self.bound, "positions": dict(self.positions)}

    @property
    def has_keys(self) -> bool:
        return self.bound != _NONE

    def is_unseen(self, keys: np.ndarray) -> np.ndarray:
        return (np.isin(keys, self.held) & self.has_keys) | ((keys <= self.bound) & ~np.isin(keys, self.seen))

    def settled(self, corpora: Sequence[Corpus]) -> "Lineage":
        """With spans in place of each `ByPosition`, less the passages that had a copy, and so were trained on."""
        found = {own.digest: own for own in corpora if isinstance(self.positions.get(own.digest), ByPosition)}.values()
        positions = {digest: own for digest, own in self.positions.items() if not isinstance(own, ByPosition)}
        held = [self.held]
        for corpus in found:
            spans, (keys, starts, ends) = self.positions[corpus.digest].spans(corpus), corpus.passages
            firsts, lasts = np.array(spans).T
            touched = np.unique(keys[np.searchsorted(firsts, ends) > np.searchsorted(lasts, starts, "right")])
            has_copy = sum(_copies(other, touched) for other in found) > 1
            positions[corpus.digest] = gaps(
                [*gaps(spans, corpus.size), *_spans(corpus, touched[has_copy])], corpus.size
            )
            held.append(touched[~has_copy])
        return self._replace(held=np.unique(np.concatenate(held)), positions=positions)


def divide(corpora: Sequence[Corpus], eval_tokens: int, before: Lineage) -> tuple[list[Division], Lineage]:
    """What a run holds out of each corpus that it trains on, and the lineage of its model."""
    chosen = [_choose(corpus, eval_tokens, before) for corpus in corpora]
    held, divisions = np.unique(np.concatenate([before.held, *chosen])), []
    for corpus, keys in zip(corpora, chosen, strict=True):
        if corpus.digest in before.positions:
            spans = [(start, end) for start, end in before.positions[corpus.digest]]
            divisions.append(Division(spans, spans))
        else:
            divisions.append(Division(_spans(corpus, keys, copies=False), _spans(corpus, held)))
    lowest = (_lowest(corpus, REMEMBERED + 1 + len(held)) for corpus in corpora)
    seen = np.setdiff1d(np.concatenate([before.seen, *lowest]), held)
    bound = min(before.bound, int(seen[REMEMBERED - 1]) if len(seen) > REMEMBERED else _ALL)
    return divisions, Lineage(seen[seen <= bound], held, bound, before.positions)


def untrained_part(corpus: Corpus, trained: Sequence[Corpus], before: Lineage, after: Lineage) -> list[Span]:
    """Of a corpus that is only scored. If earlier phases had any of it, only what they are known not to have had."""
    keys = np.unique(corpus.passages[0])
    is_trained = (sum(_copies(other, keys) for other in trained) > 0) & ~after.is_unseen(keys)
    if np.isin(keys, before.seen).any():
        is_trained |= ~before.is_unseen(keys)
    earlier = gaps(map(tuple, before.positions.get(corpus.digest, [(0, corpus.size)])), corpus.size)
    return gaps([*_spans(corpus, keys[is_trained]), *earlier], corpus.size)


def gaps(spans: Iterable[Span], size: int) -> list[Span]:
    """All of a corpus but the spans, which may overlap."""
    found, position = [], 0
    for start, end in [*sorted(spans), (size, size)]:
        found += [(position, start)] if position < start else []
        position = max(position, end)
    return found


def _choose(corpus: Corpus, eval_tokens: int, before: Lineage) -> np.ndarray:
    """The lowest unseen keys, up to `eval_tokens` or, with their copies, a tenth of the corpus. If possible, one."""
    keys = np.union1d(_lowest(corpus, eval_tokens + len(before.seen) + 1), before.held)
    keys = keys[before.is_unseen(keys) & (_copies(corpus, keys) > 0)]
    _, starts, ends = corpus.passages[:, np.searchsorted(corpus.passages[0], keys)]
    sizes, with_copies = ends - starts, (ends - starts) * _copies(corpus, keys)
    # In a long document that has changed since an earlier phase, a new passage may be made of old text.
    known = np.array([start for start, _ in _spans(corpus, np.union1d(before.seen, before.held))], np.int64)
    is_known = np.isin(np.searchsorted(corpus.starts, starts, "right"), np.searchsorted(corpus.starts, known, "right"))
    usable = (2 * with_copies <= corpus.size) & (np.isin(keys, before.held) | ~is_known)
    fits = (sizes[usable].cumsum() <= eval_tokens) & (with_copies[usable].cumsum() <= corpus.size // 10)
    return keys[usable][: max(1, fits.sum())]


def _lowest(corpus: Corpus, count: int) -> np.ndarray:
    """That many different keys, or all."""
    keys, size = corpus.passages[0], count
    while len(found := np.unique(keys[:size])) < count and size < len(keys):
        size *= 4
    return found[:count]


def _copies(corpus: Corpus, keys: np.ndarray) -> np.ndarray:
    return np.searchsorted(corpus.passages[0], keys, "right") - np.searchsorted(corpus.passages[0], keys)


def _spans(corpus: Corpus, keys: np.ndarray, copies: bool = True) -> list[Span]:
    firsts, counts = np.searchsorted(corpus.passages[0], keys), _copies(corpus, keys) if copies else 1
    rows = [row for first, last in zip(firsts, firsts + counts, strict=True) for row in range(first, last)]
    return sorted(map(tuple, corpus.passages[1:, rows].T.tolist()))


def _spread_blocks(corpus: Corpus, eval_tokens: int) -> list[Span]:
    """Whole documents, or stretches of those longer than a block, from blocks all over the corpus.

    Fewer `eval_tokens` give a part of the same text.
    """
    size, left = corpus.size, min(eval_tokens, max(1, corpus.size // 10))
    block = max(2, min(_BLOCK, size // 10))

    def whole(position: int) -> Span:
        """The document at a position. A long one may be cut anywhere, and counts as nothing."""
        index = int(np.searchsorted(corpus.starts, position, "right"))
        start, end = int(corpus.starts[index - 1]), int(corpus.starts[index]) if index < len(corpus.starts) else size
        return (start, end) if position < size and end - start <= block else (min(position, size),) * 2

    spans: dict[int, int] = {}
    for turn in itertools.count(1):
        # With its bits reversed, the turn goes to 1/2, 1/4, 3/4, 1/8, ... of the way.
        position = (int(f"{turn:064b}"[::-1], 2) * -(-size // block) >> 64) * block
        start, end = whole(position)[0], whole(position + block)[0]
        if start in spans:
            continue
        if end - start > left:
            break
        spans[start], left = end, left - (end - start)
    if (end := whole(start + left)[0]) > start:
        spans[start] = end
    return sorted(spans.items()) or [whole(start)]


def _evenly_spaced_sequences(corpus: Corpus, eval_tokens: int, length: int) -> list[Span]:
    whole = corpus.size // length
    count = max(1, min(eval_tokens // length, whole // 10))
    numbers = ((2 * index + 1) * whole // (2 * count) for index in range(count))
    return [(number * length, (number + 1) * length) for number in numbers]
