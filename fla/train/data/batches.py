"""Cuts a corpus into sequences, holds some out, and packs the rest into batches."""

import bisect
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fla.train.data.shards import Corpus


class Batch(NamedTuple):
    """Sequences in one row. Every token has a target, and none is padding."""

    input_ids: np.ndarray
    targets: np.ndarray
    offsets: np.ndarray  # where a sequence or a document starts, and the end


class Sequences:
    """The corpus as numbered sequences of one length. The last is filled up from the corpus's start."""

    def __init__(self, corpus: Corpus, length: int, eval_tokens: int) -> None:
        self.corpus, self.length = corpus, length
        whole = corpus.size // length
        if whole < 2:
            raise ValueError(
                f"the data has {corpus.size} tokens, and one training and one held-out sequence need {2 * length}; "
                "give more text or a smaller seq_len"
            )
        # Evenly spaced and with no seed, so that runs that differ in seed or model are scored alike.
        count = max(1, min(eval_tokens // length, whole // 10))
        self.held_out = [(2 * index + 1) * whole // (2 * count) for index in range(count)]
        self.train_count = -(-corpus.size // length) - count
        self._trained_before = [number - index for index, number in enumerate(self.held_out)]

    def of_step(self, step: int, batch_size: int, seed: int) -> list[int]:
        """The sequences of a step, counted from 1, over all processes.

        Each epoch is a new shuffle, and a batch may span epochs. Nothing depends on earlier calls or on the processes.
        """
        places = (divmod(position, self.train_count) for position in range((step - 1) * batch_size, step * batch_size))
        ranks = (_shuffled(index, self.train_count, f"{seed} {epoch}") for epoch, index in places)
        return [rank + bisect.bisect_right(self._trained_before, rank) for rank in ranks]

    def pack(self, numbers: Sequence[int]) -> Batch:
        rows = (self.corpus.read(number * self.length, self.length + 1) for number in numbers)
        ids, is_start = map(np.stack, zip(*rows, strict=True))
        targets = np.where(is_start[:, 1:], self.corpus.end_id, ids[:, 1:])
        is_start[:, 0] = True
        offsets = np.append(np.flatnonzero(is_start[:, :-1]), targets.size).astype(np.int32)
        return Batch(ids[:, :-1].reshape(1, -1), targets.reshape(1, -1), offsets)


def _shuffled(index: int, count: int, key: str) -> int:
    """A permutation of range(count) that takes no memory and is the same under every release of every library.

    A Feistel network permutes the numbers of 2 * `bits` bits, and is applied until the result is in range.
    Resumed runs depend on this exact order.
    """
    bits = (count.bit_length() + 1) // 2
    while True:
        high, low = divmod(index, 2**bits)
        for turn in range(6):
            noise = int.from_bytes(hashlib.blake2s(f"{key} {turn} {low}".encode(), digest_size=8).digest())
            high, low = low, (high + noise) % 2**bits
        if (index := high * 2**bits + low) < count:
            return index
