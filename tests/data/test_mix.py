import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

from fla.data.entries import parse_entries
from fla.data.mix import Data, Mix, whose_turn
from fla.data.shards import load_corpus
from fla.data.sources import Source
from fla.data.tokenizer import byte_tokenizer
from tests.data.test_batches import by_position, of_step
from tests.train import hub
from tests.train.common import write_documents

LENGTH = 4


@pytest.fixture(autouse=True)
def letters(workplace):
    """Each document is one sequence: a start token, its file's letter, and its number."""
    for letter, count in {"a": 30, "b": 90, "c": 10}.items():
        write_documents(f"{letter}.jsonl", [f"{letter}{n:02}" for n in range(count)])


def weighted(**weights):
    return [{"path": f"{letter}.jsonl", "name": letter, "weight": weight} for letter, weight in weights.items()]


def mix_of(data, eval_data=None, records=(), rules=3):
    entries = parse_entries({"data": data, "eval_data": eval_data})
    return Mix(Data(*entries, byte_tokenizer(), rules, records), LENGTH, 8)


def texts(mix, numbers):
    return [bytes(row[1:]).decode() for row in mix.pack(numbers).input_ids.reshape(-1, LENGTH).tolist()]


def trained_on(mix, steps, batch_size=10, seed=0):
    return [text for step in steps for text in texts(mix, mix.of_step(step, batch_size, seed))]


@pytest.mark.parametrize("weights", [[1, 1], [7, 3], [1, 999], [5, 3, 2], [1, 1, 1, 50], [*range(1, 23)], [1] * 9])
def test_every_stretch_from_the_start_has_each_source_s_share(weights):
    counts, total = np.zeros(len(weights), int), sum(weights)
    for turn in range(2 * total):
        index, before = whose_turn(turn, weights)
        assert before == counts[index]
        counts[index] += 1
        error = abs(counts * total - (turn + 1) * np.array(weights)).max() / total
        assert error <= (math.ceil(math.log2(len(weights))) / 2 if (turn + 1) % total else 0)
    assert whose_turn(10**18 * total, weights)[1] == 10**18 * weights[whose_turn(0, weights)[0]]


def test_the_order_that_stored_runs_depend_on():
    assert "".join("abc"[whose_turn(turn, [5, 3, 2])[0]] for turn in range(10)) == "abacabacab"


@pytest.mark.parametrize("rules", [1, 2])
@pytest.mark.parametrize("eval_data", [None, "c.jsonl"])
def test_one_source_gives_the_batches_and_the_digest_of_its_corpus(rules, eval_data):
    alone = by_position(load_corpus(Source("corpus.jsonl"), byte_tokenizer()), LENGTH, 8, rules)
    mix = mix_of({"path": "corpus.jsonl", "weight": 0.3}, eval_data, rules=rules)
    assert mix.data.digest == alone.corpus.digest
    for step in (1, 2, 500):
        np.testing.assert_equal(mix.pack(mix.of_step(step, 5, 3)), alone.pack(of_step(alone, step, 5, 3)))


def test_each_source_comes_in_the_order_that_it_has_alone():
    seen = trained_on(mix_of(weighted(a=0.7, b=0.1, c=0.2)), range(1, 11), seed=5)
    for letter, count in {"a": 70, "b": 10, "c": 20}.items():
        own = [text for text in seen if text[0] == letter]
        assert own == trained_on(mix_of(f"{letter}.jsonl"), [1], count, seed=5)


def test_the_order_depends_on_the_seed_and_on_no_earlier_step():
    data = weighted(a=2, b=1)
    seen = trained_on(mix_of(data), range(1, 7))
    assert trained_on(mix_of(data), [3], 20) == seen[40:] != trained_on(mix_of(data), [3], 20, seed=1)


def test_without_weights_the_shares_are_those_of_the_tokens():
    mix = mix_of(["a.jsonl", "b.jsonl"], {"other": "c.jsonl"})
    assert sorted(text[0] for text in trained_on(mix, [1], 8)) == [*"aabbbbbb"]
    assert mix.describe(112).splitlines() == [
        "data: a.jsonl, 30 documents, 120 tokens, 8 of them held out; 25% of the mix, 1.00 epochs",
        "data: b.jsonl, 90 documents, 360 tokens, 8 of them held out; 75% of the mix, 0.95 epochs",
        "eval_data: other, 10 documents, 40 tokens",
    ]


def test_each_source_is_scored_on_text_that_is_never_trained_on():
    scored = []

    def mean_loss(numbers, tokens):
        scored.extend(own := texts(mix, numbers))
        assert tokens == LENGTH * len(own)
        (letter,) = {text[0] for text in own}
        return {"a": 1.0, "b": 5.0, "c": 9.0}[letter]

    mix = mix_of(weighted(a=3, b=1), {"c": "c.jsonl"})
    assert mix.evaluate(mean_loss) == {"eval_loss": 2, "eval_loss/a": 1, "eval_loss/b": 5, "eval_loss/c": 9}
    seen = set(trained_on(mix, [1], 400))
    assert (len(scored), len(seen), len(seen | set(scored))) == (14, 116, 130)
    mix = mix_of("a.jsonl", "c.jsonl")
    assert mix.evaluate(mean_loss) == {"eval_loss": 1, "eval_loss/c.jsonl": 9}


def test_a_source_to_score_may_be_shorter_than_a_sequence():
    mix = mix_of("a.jsonl", write_documents("short.jsonl", ["x"]))
    assert mix.pack([1]).targets.tolist() == [[ord("x"), 256]]
    with pytest.raises(ValueError, match=r"short\.jsonl: the data has 2 tokens"):
        mix_of(["a.jsonl", "short.jsonl"])


def test_the_digest_follows_the_tokens_and_the_shares_alone():
    first = mix_of(weighted(a=3, b=1)).data
    shutil.move("a.jsonl", "moved.jsonl")
    same = mix_of(weighted(moved=0.75, b=0.25), "c.jsonl").data
    assert same.digest == first.digest and same.full_digest != first.full_digest
    others = [weighted(moved=2, b=1), weighted(b=1, moved=3), weighted(moved=3, c=1)]
    assert first.digest not in [mix_of(data).data.digest for data in others]


def test_text_that_is_trained_on_is_not_taken_as_held_out():
    shutil.copy("a.jsonl", "copy.jsonl")
    with pytest.raises(ValueError, match=r"copy.jsonl is not held out, since a.jsonl in data is the same text"):
        mix_of(["b.jsonl", "a.jsonl"], "copy.jsonl")
    with pytest.raises(ValueError, match=r"b.jsonl is not held out, since \?.jsonl in data also reads .*/b.jsonl"):
        mix_of("?.jsonl", "b.jsonl")
    mix_of("a.jsonl", ["[bc].jsonl", "b.jsonl"])


def test_the_advice_for_a_source_to_score_is_one_that_works():
    Path("d.csv").write_text("body\nd00\n")
    with pytest.raises(ValueError, match=r"^data: d.csv, line 1.*\{path: d.csv, column: \.\.\.\}"):
        mix_of(["a.jsonl", "d.csv"])
    with pytest.raises(ValueError, match=r"eval_data: d.csv, line 1.*\{path: d.csv, column: \.\.\.\}"):
        mix_of("a.jsonl", "d.csv")
    assert texts(mix_of("a.jsonl", {"path": "d.csv", "column": "body"}), [1]) == ["d00"]


def test_each_hub_source_stays_at_its_recorded_commit(monkeypatch):
    monkeypatch.setenv("FLA_CACHE", "cache")
    for commit, (train, test) in {"first": "ab", "second": "ba"}.items():
        Path(commit).mkdir()
        shutil.copy(f"{train}.jsonl", f"{commit}/train.jsonl")
        shutil.copy(f"{test}.jsonl", f"{commit}/test.jsonl")
    revisions = hub.serve(monkeypatch, main="first")
    sources = ["c.jsonl", "lab/books"], {"path": "lab/books", "split": "test"}
    before = mix_of(*sources)
    records = json.loads(json.dumps(before.records()))
    revisions["main"] = "second"
    shutil.rmtree("cache")
    assert mix_of(*sources, records).data.full_digest == before.data.full_digest
    named = mix_of(["c.jsonl", {"path": "lab/books", "revision": "second"}], records=records)
    assert named.data.digest == mix_of(*sources).data.digest != before.data.digest
