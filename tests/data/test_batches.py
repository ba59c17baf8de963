import numpy as np
import pytest

from fla.data import shards
from fla.data.batches import Sequences
from fla.data.held_out import ByPosition, Division
from fla.data.shards import load_corpus
from fla.data.sources import Source
from fla.data.tokenizer import byte_tokenizer
from tests.train.common import write_documents


def by_position(corpus, length, eval_tokens, rules=2):
    spans = ByPosition(rules, eval_tokens, length).spans(corpus)
    return Sequences(corpus, length, Division(spans, spans))


def of_step(sequences, step, batch_size, seed):
    return [sequences.drawn(turn, seed) for turn in range((step - 1) * batch_size, step * batch_size)]


def sequences_of(texts, length, eval_tokens=1, tokenizer=None):
    corpus = load_corpus(Source(write_documents("a.jsonl", texts)), tokenizer or byte_tokenizer())
    return by_position(corpus, length, eval_tokens)


def test_every_token_has_a_target_in_its_own_document(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 3)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    sequences = sequences_of(["abcde", "f", "g", "hi"], 4, tokenizer=tokenizer)
    batch = sequences.pack([1, 0, 2, *sequences.held_out])

    def spelled(ids):
        return "".join({256: "<", 257: ">"}.get(token, chr(token)) for token in ids[0].tolist())

    assert spelled(batch.input_ids) == "de<g" + "<abc" + "<hi<" + "<f"
    assert spelled(batch.targets) == "e>g>" + "abcd" + "hi>a" + "f>"
    assert batch.offsets.tolist() == [0, 2, 4, 8, 11, 12, 14]


class Positions:
    """A corpus of documents of given lengths, whose tokens are their own positions."""

    end_id = -1

    def __init__(self, lengths):
        self.size, self.starts = sum(lengths), np.cumsum([0, *lengths[:-1]])

    def read(self, start, count):
        positions = np.arange(start, start + count) % self.size
        return positions, np.isin(positions, self.starts)


def parts_of(corpus, length, eval_tokens):
    """The positions that an epoch trains on, and those held out."""
    sequences = by_position(corpus, length, eval_tokens)
    batches = [sequences.pack(numbers) for numbers in (range(sequences.train_count), sequences.held_out)]
    for ids, targets, offsets in batches:
        assert ((targets == ids + 1) | np.isin((ids + 1) % corpus.size, corpus.starts) & (targets == -1)).all()
        assert set(np.flatnonzero(np.diff(ids[0]) != 1) + 1) <= set(offsets)  # No state passes over a gap.
    return [batch.input_ids[0].tolist() for batch in batches]


LENGTHS = {"one": [1003], "short": [2 + n % 37 for n in range(300)], "mixed": [9, 30_000, 700, 2, 5000, 90] * 3}


@pytest.mark.parametrize("name", LENGTHS)
@pytest.mark.parametrize("eval_tokens", [1, 40, 10**6])
def test_every_token_is_trained_on_or_held_out_whatever_the_length(name, eval_tokens):
    corpus = Positions(LENGTHS[name])
    (trained, held), *others = (parts_of(corpus, length, eval_tokens) for length in (500, 64, 37))
    for each_trained, each_held in [(trained, held), *others]:
        assert each_held == held
        assert sorted(each_trained[: corpus.size - len(held)] + held) == list(range(corpus.size))
        assert not set(each_trained) & set(held)
    wanted = min(eval_tokens, corpus.size // 10)
    slack = {"one": 0, "short": 38, "mixed": 700}[name]  # The longest document that is never cut.
    assert wanted - slack <= len(held) <= max(wanted, slack)
    assert held and set(held) <= set(parts_of(corpus, 500, 2 * eval_tokens)[1])


def test_short_documents_are_held_out_whole_and_from_all_over():
    sequences = by_position(Positions([100] * 10_000), 64, 32_768)
    documents, counts = np.unique(sequences.pack(sequences.held_out).input_ids // 100, return_counts=True)
    assert counts.tolist() == [100] * 327
    assert np.histogram(documents, 4, (0, 10_000))[0].min() > 40


@pytest.mark.parametrize("count", [1, 2, 15, 16, 17, 64])
def test_each_epoch_has_every_sequence_once(count):
    sequences = sequences_of(["x"] * (count + 1), 2)
    numbers = [number for step in range(1, count + 1) for number in of_step(sequences, step, 3, 0)]
    for epoch in range(3):
        assert sorted(numbers[epoch * count : (epoch + 1) * count] + sequences.held_out) == list(range(count + 1))


def test_epochs_and_seeds_shuffle_differently_and_evenly():
    sequences = sequences_of(["x"] * 21, 2)
    orders = [tuple(of_step(sequences, epoch, 20, seed)) for epoch in range(1, 201) for seed in (0, 1)]
    assert len(set(orders)) == 400
    firsts = [order[0] for order in orders]
    assert all(6 < firsts.count(number) < 38 for number in orders[0])
