import pytest

from fla.train.data import shards
from fla.train.data.batches import Sequences
from fla.train.data.shards import load_corpus
from fla.train.data.sources import Source
from fla.train.tokenizer import byte_tokenizer
from tests.train.common import write_documents


def sequences_of(texts, length, eval_tokens=1, tokenizer=None):
    corpus = load_corpus(Source(write_documents("a.jsonl", texts)), tokenizer or byte_tokenizer())
    return Sequences(corpus, length, eval_tokens)


def test_every_token_has_a_target_in_its_own_document(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 3)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    batch = sequences_of(["abcde", "f", "gh"], 4, tokenizer=tokenizer).pack([1, 0, 2])

    def spelled(ids):
        return "".join({256: "<", 257: ">"}.get(token, chr(token)) for token in ids[0].tolist())

    assert spelled(batch.input_ids) == "de<f" + "<abc" + "<gh<"
    assert spelled(batch.targets) == "e>f>" + "abcd" + "gh>a"
    assert batch.offsets.tolist() == [0, 2, 4, 8, 11, 12]


@pytest.mark.parametrize(("eval_tokens", "held_count"), [(1, 1), (40, 5), (10**6, 12)])
def test_every_sequence_is_trained_on_or_held_out(eval_tokens, held_count):
    sequences = sequences_of(["x" * 1002], 8, eval_tokens)
    assert len(sequences.held_out) == held_count
    assert sorted(sequences.of_step(1, sequences.train_count, 0) + sequences.held_out) == list(range(126))


def test_too_little_data_is_refused():
    with pytest.raises(ValueError, match=r"15 tokens.*seq_len"):
        sequences_of(["x" * 14], 8)


@pytest.mark.parametrize("count", [1, 2, 15, 16, 17, 64])
def test_each_epoch_has_every_sequence_once(count):
    sequences = sequences_of(["x"] * (count + 1), 2)
    numbers = [number for step in range(1, count + 1) for number in sequences.of_step(step, 3, 0)]
    for epoch in range(3):
        assert sorted(numbers[epoch * count : (epoch + 1) * count] + sequences.held_out) == list(range(count + 1))


def test_epochs_and_seeds_shuffle_differently_and_evenly():
    sequences = sequences_of(["x"] * 21, 2)
    orders = [tuple(sequences.of_step(epoch, 20, seed)) for epoch in range(1, 201) for seed in (0, 1)]
    assert len(set(orders)) == 400
    firsts = [order[0] for order in orders]
    assert all(6 < firsts.count(number) < 38 for number in orders[0])
