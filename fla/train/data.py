"""Cuts tokens into sequences, holds some out, and deals the rest into batches."""

import functools

import numpy as np
import torch


def split_sequences(tokens: np.ndarray, seq_len: int, eval_tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """Training and held-out sequences, each `[count, seq_len]`.

    The held-out ones are evenly spaced and need no seed, so runs that differ in seed or model are scored alike.
    """
    count = len(tokens) // seq_len
    if count < 2:
        raise ValueError(
            f"the data has {len(tokens)} tokens, and one training and one held-out sequence need {2 * seq_len}; "
            "give more text or a smaller seq_len"
        )
    sequences = tokens[: count * seq_len].reshape(count, seq_len)
    held_count = max(1, min(eval_tokens // seq_len, count // 10))
    held = (2 * np.arange(held_count) + 1) * count // (2 * held_count)
    return np.delete(sequences, held, axis=0), sequences[held]


def batch_indices(step: int, batch_size: int, count: int, seed: int) -> np.ndarray:
    """Which of `count` sequences make up a step, counted from 1, over all processes.

    Each epoch is a new shuffle, and a batch may span epochs. Nothing depends on earlier calls or on the processes.
    """
    positions = range((step - 1) * batch_size, step * batch_size)
    return np.array([_shuffle(count, seed, position // count)[position % count] for position in positions])


@functools.lru_cache(maxsize=1)
def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def micro_batches(sequences: np.ndarray, size: int, device: torch.device) -> list[torch.Tensor]:
    """The sequences on the device, at most `size` at a time."""
    ids = torch.from_numpy(sequences.astype(np.int64)).to(device)
    return [ids[start : start + size] for start in range(0, len(ids), size)]
