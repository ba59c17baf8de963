"""No text is both trained on and scored."""

import gzip
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from transformers import ByT5Tokenizer

from fla.data import encoding, held_out
from fla.data.entries import parse_entries
from fla.data.held_out import ByPosition, Lineage
from fla.data.mix import Data, Mix
from fla.data.shards import load_corpus
from fla.data.sources import Source
from fla.data.tokenizer import byte_tokenizer
from tests.data.test_shards import PROSE, UNSPACED, learned_tokenizer
from tests.train.common import write_documents


def words(count, seed=0):
    draw = random.Random(seed)
    return ["".join(draw.choices("abcdefghijklmnop", k=24)) for _ in range(count)]


class Phase:
    """A run's data, with the words that it trains on and scores."""

    def __init__(self, data, after=None, eval_tokens=1000, length=32, tokenizer=None, eval_data=None, rules=3):
        if isinstance(after, Phase):
            after = Lineage.from_record(json.loads(json.dumps(after.mix.records()))[0]["lineage"])
        self.tokenizer = tokenizer or byte_tokenizer()
        entries = parse_entries({"data": data, "eval_data": eval_data})
        self.mix = Mix(Data(*entries, self.tokenizer, rules, lineage=after), length, eval_tokens)
        self.trained = {word for part in self.mix.parts for word in self._words(part, range(part.train_count))}
        self.each = [self._words(part, part.held_out) for part in self.mix.parts]
        self.scored = set().union(*self.each)

    def _words(self, part, numbers):
        text = self.tokenizer.decode(part.pack(numbers).input_ids[0]) if numbers else ""
        return {word for word in text.replace(self.tokenizer.bos_token, " ").split() if len(word) == 24}


@pytest.fixture(autouse=True)
def corpus(workplace):
    Path("corpus").mkdir()
    write_documents("corpus/web.jsonl", words(600, 1))
    write_documents("corpus/code.jsonl", words(200, 2))


def test_a_copy_in_the_same_source_is_held_out_too():
    Path("corpus/web.jsonl.gz").write_bytes(gzip.compress(Path("corpus/web.jsonl").read_bytes()))
    phase = Phase("corpus")
    assert len(phase.scored) == 40 and not phase.scored & phase.trained
    assert len(phase.scored | phase.trained) == 800 and phase.mix.parts[0].held_out_tokens == 1000


def test_a_copy_in_another_source_and_format_is_held_out_too():
    Path("files").mkdir()
    for index, word in enumerate(words(100, 1)):
        Path(f"files/{index}.txt").write_text(word)
    phase = Phase(["corpus", "corpus/code.jsonl", "files"])
    assert [len(own) for own in phase.each] == [40, 20, 10] and not phase.scored & phase.trained


def test_the_choice_does_not_depend_on_the_order_or_the_length():
    write_documents("reversed.jsonl", words(600, 1)[::-1])
    assert Phase("reversed.jsonl", length=7).scored == Phase("corpus/web.jsonl").scored


@pytest.mark.parametrize("remembered", [4096, 100])
@pytest.mark.parametrize("eval_tokens", [100, 10**6])
def test_no_later_phase_scores_what_an_earlier_one_trained_on(eval_tokens, remembered, monkeypatch):
    monkeypatch.setattr(held_out, "REMEMBERED", remembered)
    phases = [Phase("corpus")]
    phases.append(Phase(["corpus/web.jsonl", "corpus/code.jsonl"], phases[-1], eval_tokens, length=50))
    phases.append(Phase(write_documents("new.jsonl", words(300, 3) + words(50, 1)), phases[-1], eval_tokens))
    write_documents("corpus/grown.jsonl", words(900, 3))
    phases.append(Phase("corpus", phases[-1], eval_tokens, tokenizer=learned_tokenizer("gpt")))
    trained = set().union(*(phase.trained for phase in phases))
    for phase in phases:
        assert all(phase.each) and not phase.scored & trained


def test_a_later_phase_on_new_text_holds_out_what_a_first_would():
    assert Phase("corpus/web.jsonl", Phase("corpus/code.jsonl")).scored == Phase("corpus/web.jsonl").scored


@pytest.mark.parametrize("change", ["appended", "prepended", "tokenizer", "cut short"])
@pytest.mark.parametrize("separator", ["\n", " "])
def test_one_long_file_that_changes_between_phases(change, separator):
    old, new = words(8000), words(1000, 5)
    Path("a.txt").write_text(separator.join(old))
    first = Phase("a.txt", eval_tokens=15000)
    Path("a.txt").write_text(separator.join({"appended": old + new, "prepended": new + old}.get(change, old)))
    data = {"path": "a.txt", "max_tokens": 150_000 if change == "cut short" else None}
    second = Phase(data, first, 10**6, tokenizer=learned_tokenizer("gpt") if change == "tokenizer" else None)
    assert len(first.scored) > 400 and not first.scored & (first.trained | second.trained)
    assert len(second.scored) > 200 and not second.scored & (first.trained | second.trained)


def test_token_ids_hold_out_what_their_text_does():
    tokenizer, texts = learned_tokenizer("gpt"), [" ".join(words(size, size)) for size in (1, 2, 9, 700, 3000)]
    rows = tokenizer(texts, add_special_tokens=False).input_ids
    Path("ids.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    text, ids = (load_corpus(Source(name), tokenizer) for name in (write_documents("a.jsonl", texts), "ids.jsonl"))
    assert text.passages.shape[1] > 30
    np.testing.assert_array_equal(ids.passages, text.passages)


@pytest.mark.parametrize("style", ["bytes", "python", "metaspace", "prepend"])
def test_passages_are_the_same_text_under_any_tokenizer_and_pieces(style, monkeypatch):
    source = Source(write_documents("a.jsonl", ["one", PROSE + UNSPACED * 9]))

    def passages(tokenizer):
        corpus = load_corpus(source, tokenizer)
        texts = {key: corpus.read(start, end - start)[0] for key, start, end in corpus.passages.T}
        tokens = {key: tokenizer.convert_ids_to_tokens(ids.tolist(), True) for key, ids in texts.items()}
        spell = (
            "".join
            if style in ("metaspace", "prepend") and len(tokenizer) > 257
            else tokenizer.convert_tokens_to_string
        )
        return {key: "".join(spell(own).replace("▁", " ").split()) for key, own in tokens.items()}

    expected = passages(byte_tokenizer())
    monkeypatch.setattr(encoding, "PIECE", 700)
    write_documents("a.jsonl", ["one", PROSE + UNSPACED * 9])
    found = passages({"bytes": byte_tokenizer, "python": ByT5Tokenizer}.get(style, lambda: learned_tokenizer(style))())
    assert found.keys() == expected.keys() and len(found) > 5
    for key, text in found.items():  # A learned token may reach across a cut.
        assert text == expected[key] if style in ("bytes", "python") else text[40:-40] in expected[key]


def test_keys_and_cuts_that_stored_runs_depend_on():
    corpus = load_corpus(Source(write_documents("a.jsonl", ["one", " ".join(words(400))])), byte_tokenizer())
    assert corpus.passages[0, :2].tolist() == [1643720285762133530, 1907677779445091044]
    assert corpus.passages[1].tolist() == [955, 0, 2655, 4, 1905, 5780, 9455]


def test_eval_data_is_scored_only_where_no_phase_trains_on_it():
    write_documents("test.jsonl", words(30, 1) + words(20, 7))
    for phase in (
        first := Phase("corpus/web.jsonl", eval_tokens=25, eval_data="test.jsonl"),
        Phase("corpus/code.jsonl", first, eval_data="test.jsonl"),
    ):
        assert phase.each[1] == set(words(30, 1) + words(20, 7)) - first.trained
        assert "are not scored, since the model is trained on the same text" in phase.mix.describe(1)
    with pytest.raises(ValueError, match=r"test\.jsonl is not held out"):
        Phase(
            "corpus/web.jsonl",
            eval_data=write_documents("test.jsonl", sorted(first.trained - Phase("corpus/web.jsonl").scored)[:9]),
        )


def test_a_source_of_one_text_has_no_held_out_loss():
    phase = Phase(["corpus", write_documents("same.jsonl", words(1) * 50)])
    assert phase.mix.evaluate(lambda numbers, tokens: 1.0) == {"eval_loss/corpus": 1.0}
    assert "no held-out loss, since it has too little different text" in phase.mix.describe(1)


def test_after_an_older_run_no_copy_is_scored_or_trained_on():
    write_documents("corpus/some.jsonl", words(600, 1)[::2])
    old = Phase("corpus", rules=2, eval_tokens=2000)
    assert old.scored & old.trained
    (record,) = old.mix.records()
    lineage = Lineage.by_position({record["digest"]: ByPosition(2, record["held_out_tokens"], 0)})
    shutil.copy("corpus/code.jsonl", "copy.jsonl")
    new = Phase(["corpus", "copy.jsonl", "corpus/web.jsonl"], lineage)
    assert new.each[1:] == [set(), set()] and set() < new.scored <= old.scored - old.trained
    assert not new.scored & new.trained
    assert Phase(write_documents("new.jsonl", words(99, 9)), lineage, eval_data="corpus").scored == new.scored
