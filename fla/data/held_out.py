"""Which spans of a corpus are never trained on. Resumed runs depend on these exact choices."""

import itertools

import numpy as np

from fla.data.shards import Corpus

Span = tuple[int, int]  # the first token, and the one after the last

_BLOCK = 4096


def held_out_spans(corpus: Corpus, eval_tokens: int) -> list[Span]:
    """Whole documents, or stretches of those longer than a block, from blocks all over the corpus.

    The corpus alone orders them, so any run is scored alike, and fewer `eval_tokens` give a part of the same text.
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


def evenly_spaced_sequences(corpus: Corpus, eval_tokens: int, length: int) -> list[Span]:
    """What the runs that began in format 1 hold out."""
    whole = corpus.size // length
    count = max(1, min(eval_tokens // length, whole // 10))
    numbers = ((2 * index + 1) * whole // (2 * count) for index in range(count))
    return [(number * length, (number + 1) * length) for number in numbers]
