import inspect
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from fla.data import encoding, shards
from fla.data.shards import load_corpus
from fla.data.sources import Source
from fla.data.tokenizer import byte_tokenizer, document_marks, fingerprint, load_tokenizer
from tests.train.common import ROOT, write_documents, zero_tail

PROSE = inspect.getsource(json.decoder)
UNSPACED = "它没有空格。只有句号。\n" * 40 + "字" * 500


def learned_tokenizer(style, size=600, **marks):
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    if style == "gpt":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first" if style == "metaspace" else "never")
    if style == "prepend":
        backend.normalizer = normalizers.Prepend("▁")
    special = ["<unk>", "<s>", "</s>"]
    backend.train_from_iterator([PROSE, UNSPACED], trainers.BpeTrainer(vocab_size=size, special_tokens=special))
    backend.enable_truncation(16)  # As some are saved.
    marks = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"} | marks
    return PreTrainedTokenizerFast(tokenizer_object=backend, **marks)


def documents_of(corpus):
    ids, is_start = corpus.read(0, corpus.size)
    return [part.tolist() for part in np.split(ids, np.flatnonzero(is_start)[1:])]


@pytest.mark.parametrize(
    "text",
    [" a , b .\r\n\t don't  ", "é日本語🙂", "a<|endoftext|>b", "".join(map(chr, range(300)))],
    ids=["spaces", "unicode", "separator", "all"],
)
def test_the_saved_byte_tokenizer_gives_bytes_and_round_trips(text):
    byte_tokenizer().save_pretrained("bytes")
    tokenizer = AutoTokenizer.from_pretrained("bytes")
    ids = list(text.encode())
    assert tokenizer(text).input_ids == ([97, 256, 98] if "endoftext" in text else ids)
    assert tokenizer.decode(ids) == text
    assert fingerprint(tokenizer) == fingerprint(byte_tokenizer())
    assert documents_of(load_corpus(Source(write_documents("a.jsonl", [text] * 2)), tokenizer)) == [[256, *ids]] * 2


@pytest.mark.parametrize("name", [None, str(ROOT / "tests/train/format-1/run/checkpoints/step-00000003")], ids=bool)
def test_a_saved_tokenizer_reads_its_end_token_and_a_corpus_does_not(name):
    load_tokenizer(name).save_pretrained("saved")
    tokenizer = AutoTokenizer.from_pretrained("saved")
    assert tokenizer(text := "hi" + tokenizer.eos_token).input_ids == [*b"hi", 256]
    assert documents_of(load_corpus(Source(write_documents("a.jsonl", [text])), tokenizer)) == [[256, *text.encode()]]


@pytest.mark.parametrize("style", ["gpt", "metaspace", "prepend", "python"])
def test_pieces_batches_and_shards_give_the_tokens_of_whole_documents(style, monkeypatch):
    monkeypatch.setattr(encoding, "PIECE", 200)
    monkeypatch.setattr(encoding, "_BATCH", 2000)
    monkeypatch.setattr(shards, "SHARD_TOKENS", 1000)
    (ByT5Tokenizer() if style == "python" else learned_tokenizer(style)).save_pretrained("tokenizer")
    tokenizer, texts = load_tokenizer("tokenizer"), ["one", PROSE, " two ", PROSE[:3000]]
    corpus = load_corpus(Source(write_documents("a.jsonl", texts)), tokenizer)
    start = document_marks(tokenizer)[0]
    assert documents_of(corpus) == [[start, *tokenizer.encode(text, add_special_tokens=False)] for text in texts]
    assert len(list(corpus.folder.glob("tokens-*"))) == -(-corpus.size // 1000) > 3


@pytest.mark.parametrize("style", ["gpt", "metaspace", "prepend"])
def test_text_with_no_space_to_cut_at_loses_and_gains_nothing(style, monkeypatch):
    monkeypatch.setattr(encoding, "PIECE", 200)
    tokenizer = learned_tokenizer(style)
    ((_, *ids),) = documents_of(load_corpus(Source(write_documents("a.jsonl", [UNSPACED])), tokenizer))
    assert "".join(tokenizer.convert_ids_to_tokens(ids)) == "".join(tokenizer.tokenize(UNSPACED))


def test_ids_past_16_bits_survive_and_unknown_words_are_reported(caplog):
    backend = Tokenizer(models.WordLevel({"<unk>": 0, "</s>": 1} | {f"w{n}": n for n in range(2, 70000)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")
    assert documents_of(load_corpus(Source(write_documents("a.jsonl", ["w69999 what"])), tokenizer)) == [[1, 69999, 0]]
    assert "1 tokens are <unk>" in caplog.text


def test_a_mark_inside_a_document_is_reported(caplog):
    corpus = load_corpus(Source(write_documents("a.jsonl", ["one</s>two"])), learned_tokenizer("gpt"))
    assert len(corpus.starts) == 1 and "spells a start or end token 1 time" in caplog.text


def test_a_tokenizer_that_cannot_serve_is_refused():
    Path("empty").mkdir()
    with pytest.raises(ValueError, match="'empty' is not a folder that holds one"):
        load_tokenizer("empty")
    with pytest.raises(ValueError, match="did not load as a hub name"):
        load_tokenizer("lab/missing")
    with pytest.raises(ValueError, match="no bos or eos"):
        document_marks(learned_tokenizer("gpt", bos_token=None, eos_token=None))


@pytest.mark.parametrize(("cap", "expected"), [(3, [[256, 97, 98]]), (5, [[256, 97, 98], [256, 99]]), (99, None)])
def test_the_cap_on_tokens(cap, expected):
    corpus = load_corpus(Source(write_documents("a.jsonl", ["ab", "cd"])), byte_tokenizer(), cap)
    assert documents_of(corpus) == (expected or [[256, 97, 98], [256, 99, 100]])


@pytest.fixture
def builds(monkeypatch):
    """A list that grows whenever text is tokenized."""
    calls, write = [], shards._write
    monkeypatch.setattr(shards, "_write", lambda *arguments: calls.append(1) or write(*arguments))
    return calls


def test_tokens_are_reused_until_the_data_or_the_tokenizer_changes(builds, tmp_path):
    Path("books").mkdir()
    Path("books/a.txt").write_text("one")
    source, tokenizer = Source("books"), byte_tokenizer()
    first = load_corpus(source, tokenizer)
    assert load_corpus(Source(str(tmp_path / "books")), byte_tokenizer()).digest == first.digest
    assert len(builds) == 1

    before = Path("books/a.txt").stat()
    Path("books/a.txt").write_text("two")
    os.utime("books/a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert documents_of(load_corpus(source, tokenizer)) == [[256, *b"two\n"]]
    assert documents_of(first) == [[256, *b"one\n"]]  # A run under way keeps its own.
    Path("books/b.txt").write_text("three")
    assert len(load_corpus(source, tokenizer).starts) == 2

    for size in (200, 600):
        learned_tokenizer("gpt", size).save_pretrained("tokenizer")
        load_corpus(source, load_tokenizer("tokenizer"))
    load_corpus(source, tokenizer)
    assert len(builds) == 5


def test_of_several_at_once_one_tokenizes(builds):
    with ThreadPoolExecutor(4) as pool:
        digests = set(pool.map(lambda _: load_corpus(Source("corpus.jsonl"), byte_tokenizer()).digest, range(4)))
    assert len(digests) == len(builds) == 1


@pytest.mark.parametrize("name", ["tokens-00000.bin", "starts.bin"])
@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 100), zero_tail], ids=["short", "zeros"])
def test_a_damaged_cache_is_made_again(caplog, damage, name):
    corpus = load_corpus(Source("corpus.jsonl"), byte_tokenizer())
    expected = documents_of(corpus)
    damage(corpus.folder / name)
    assert documents_of(load_corpus(Source("corpus.jsonl"), byte_tokenizer())) == expected
    assert "damaged" in caplog.text


def test_a_corpus_keeps_no_file_open():
    load_corpus(Source("corpus.jsonl"), byte_tokenizer())
    before = psutil.Process().num_fds()
    corpora = [load_corpus(Source("corpus.jsonl"), byte_tokenizer()) for _ in range(3)]
    assert psutil.Process().num_fds() <= before and len(documents_of(corpora[0])) == 60


def test_a_broken_file_leaves_no_tokens(monkeypatch):
    monkeypatch.setenv("FLA_CACHE", "cache")
    Path("a.jsonl").write_text('{"text": "a"}\n{')
    with pytest.raises(ValueError, match="line 2"):
        load_corpus(Source("a.jsonl"), byte_tokenizer())
    assert not any(path.is_dir() for path in Path("cache/tokens").iterdir())


def test_tokens_stay_until_their_replacement_is_whole():
    source = Source(write_documents("a.jsonl", ["one"]))
    folder = load_corpus(source, byte_tokenizer()).folder
    Path("a.jsonl").write_text("{")
    with pytest.raises(ValueError, match="line 1"):
        load_corpus(source, byte_tokenizer())
    assert documents_of(shards.Corpus(folder)) == [[256, *b"one"]]
