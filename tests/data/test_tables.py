"""Arrow, compressed Parquet, and columns of token ids."""

import gzip
import os
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fla.data.encoding import encode
from fla.data.shards import load_corpus
from fla.data.sources import Source
from fla.data.tokenizer import byte_tokenizer
from tests.data.test_shards import documents_of, learned_tokenizer
from tests.data.test_sources import TEXTS, json_lines, read
from tests.train import hub
from tests.train.common import write_documents


def write_table(name, table):
    if ".parquet" in name:
        pq.write_table(table, name, compression="gzip", row_group_size=4)
    elif ".jsonl" in name:
        Path(name).write_text(json_lines(table.to_pylist()))
    else:
        with (pa.ipc.new_file if "feather" in name else pa.ipc.new_stream)(name, table.schema) as writer:
            writer.write_table(table, 4)
    if "wrapped" in name:
        Path(name).write_bytes(gzip.compress(Path(name).read_bytes()))
    return name


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())], ids=str)
@pytest.mark.parametrize(
    "name", ["a.parquet.gzip", "a.parquet.zst", "wrapped.parquet.gzip", "a.arrow", "feather.arrow", "wrapped.arrow.gz"]
)
def test_a_table_is_read_without_datasets(name, kind, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert read(write_table(name, pa.table({"id": range(7), "text": pa.array([None, *TEXTS], kind)}))) == TEXTS


def test_an_arrow_file_that_is_cut_short_is_refused():
    write_table("a.arrow", pa.table({"text": TEXTS}))
    os.truncate("a.arrow", os.path.getsize("a.arrow") - 20)
    with pytest.raises(ValueError, match=r"a\.arrow, from row 5 on, could not be read"):
        read("a.arrow")


def test_an_arrow_file_that_ends_in_zeros_is_refused():
    table = pa.table({"text": TEXTS})
    whole, first = (Path(write_table("a.arrow", part)).read_bytes() for part in (table, table[:4]))
    Path("a.arrow").write_bytes(first[:-8].ljust(len(whole), b"\0"))
    with pytest.raises(ValueError, match="its rows end before the file does"):
        read("a.arrow")


def test_a_folder_from_save_to_disk(monkeypatch, caplog):
    datasets = pytest.importorskip("datasets")
    splits = {"train": TEXTS, "extra": ["other"]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": texts}) for name, texts in splits.items()})
    saved.save_to_disk("books", num_shards={"train": 3, "extra": 1})
    datasets.load_from_disk("books").map(lambda row: {"text": "cached"})
    assert list(Path("books/train").glob("cache-*.arrow"))

    datasets.DatasetDict(train=saved["train"], test=saved["extra"]).save_to_disk("usual")

    monkeypatch.setitem(sys.modules, "datasets", None)
    assert read("books") == read("books/train") == read("books/train/*") == TEXTS
    assert read("books", split="extra") == ["other"]
    assert read("books", split="all") == ["other", *TEXTS]
    assert not caplog.messages
    with pytest.raises(ValueError, match="has the splits train, extra; name the one to score"):
        read("books", is_trained=False)
    assert read("usual", is_trained=False) == ["other"] and "scoring its test split" in caplog.text
    assert read("usual", is_trained=False, rules=2) == TEXTS
    with pytest.raises(ValueError, match="books has no split 'test'; it has all, train, extra"):
        read("books", split="test")
    os.remove("books/train/data-00001-of-00003.arrow")
    with pytest.raises(FileNotFoundError, match="books/train lacks data-00001-of-00003"):
        read("books")
    Path("books/train/state.json").write_text("{")
    with pytest.raises(ValueError, match=r"state\.json is not as save_to_disk writes it"):
        read("books")


LAYOUTS = {
    "bare": lambda rows: rows,
    "marked": lambda rows: [[1, *row, 2] for row in rows],
    "padded": lambda rows: [[600, *row, 2, 600, 600] for row in rows],
    "packed": lambda rows: [[token for row in part for token in (*row, 2)] for part in (rows[:4], [], rows[4:])],
}


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = learned_tokenizer("gpt", pad_token="<pad>")
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id) == (1, 2, 600)
    return tokenizer


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["ids.jsonl", "ids.parquet", "ids.arrow"])
def test_token_ids_give_the_corpus_of_their_text(name, layout, tokenizer):
    rows = LAYOUTS[layout](tokenizer(TEXTS, add_special_tokens=False).input_ids)
    write_table(name, pa.table({"input_ids": pa.array(rows, pa.list_(pa.uint16()))}))
    expected = load_corpus(Source(write_documents("a.jsonl", TEXTS)), tokenizer)
    assert load_corpus(Source(name), tokenizer).digest == expected.digest


def documents_from(columns, tokenizer, name="ids.jsonl", **options):
    corpus = load_corpus(Source(write_table(name, pa.table(columns)), **options), tokenizer)
    return [document[1:] for document in documents_of(corpus)]


@pytest.mark.parametrize(
    ("opening", "marks"),
    [
        ("<turn>", {}),
        ("<turn>", {"bos_token": None, "pad_token": "<pad>"}),  # as Qwen
        ("<turn>", {"pad_token": "</s>"}),
        ("<s>", {"pad_token": "</s>"}),  # as SmolLM2
        ("", {}),
    ],
)
def test_a_tokenized_chat_is_one_document_as_its_text_is(opening, marks):
    tokenizer = learned_tokenizer("gpt", extra_special_tokens=["<turn>"], **marks)
    tokenizer.chat_template = "{% for m in messages %}" + opening + "{{ m.role }} {{ m.content }}</s> {% endfor %}"
    turns = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]
    ids = tokenizer.encode(text := tokenizer.apply_chat_template(turns, tokenize=False), add_special_tokens=False)
    padded = ids + [tokenizer.pad_token_id or 1] * 3
    assert documents_from({"input_ids": [ids, padded]}, tokenizer) == documents_from({"text": [text] * 2}, tokenizer)
    assert len(documents_from({"input_ids": [ids]}, tokenizer, rules=2)) == (4 if opening == "<s>" else 3)
    if not marks:
        assert documents_from({"input_ids": [[1, *ids, 1, *ids]]}, tokenizer) == [ids, ids]
    if opening:  # A row that is no chat
        assert documents_from({"input_ids": [[7, 8, 2, 9, 2]]}, tokenizer) == [[7, 8], [9]]


@pytest.mark.parametrize("name", ["ids.jsonl", "ids.parquet", "ids.arrow"])
@pytest.mark.parametrize(
    ("ids", "others", "expected"),
    [
        ([0, 7, 0, 8, 0, 0], {"attention_mask": [0, 1, 1, 1, 1, 0]}, [[7, 0, 8, 0]]),
        ([0, 7, 0, 8, 0, 0], {}, [[7, 0, 8]]),
        ([7, 8, 9, -1], {"attention_mask": [1, 1, 2, 0]}, [[7, 8], [9]]),
        ([7, 8, 9], {"position_ids": [0, 0, 1]}, [[7], [8, 9]]),
        ([7, 8, 9], {"seq_lengths": [2, 1]}, [[7, 8], [9]]),
    ],
)
def test_padding_and_packing_that_no_mark_shows(name, ids, others, expected):
    columns = {key: [row] for key, row in ({"input_ids": ids} | others).items()}
    assert documents_from(columns, learned_tokenizer("gpt", pad_token="<unk>"), name) == expected


def test_token_ids_of_a_hub_dataset(monkeypatch):
    Path("books").mkdir()
    write_table("books/train.parquet", pa.table({"input_ids": pa.array([[5, 6], [7, 8]], pa.list_(pa.int32(), 2))}))
    hub.serve(monkeypatch, main="books")
    for data in ("books", "lab/books"):
        assert documents_of(load_corpus(Source(data), byte_tokenizer())) == [[256, 5, 6], [256, 7, 8]]


def test_text_goes_before_ids_and_ids_are_spelled_for_scoring():
    write_table("a.jsonl", pa.table({"input_ids": [[*"é .".encode()]], "text": ["b"]}))
    for column, text in [(None, "b"), ("input_ids", "é .")]:
        ((piece, ids),) = encode(byte_tokenizer(), Source("a.jsonl", column).documents())
        assert (piece.text, bytes(ids.tolist())) == (text, text.encode())


@pytest.mark.parametrize(("name", "unit"), [("a.jsonl", "line"), ("a.parquet", "row")])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1], [257]], "2: the token id 257 is not among the tokenizer's, 0 to 256; .* --tokenizer"),
        ([[1], [1, -100]], "2: the token id -100"),
        ([[1, None]], "1: the text is a list, and not of whole numbers"),
        ([[1.5]], "1: the text is a list"),
        ([[True]], "1: the text is a list"),
        ([[[1], [2]]], "1: the text is a list"),
    ],
)
def test_what_is_no_token_id_is_refused(name, unit, rows, message):
    with pytest.raises(ValueError, match=f"{name}, {unit} {message}"):
        load_corpus(Source(write_table(name, pa.table({"input_ids": rows}))), byte_tokenizer())


def test_marks_alone_are_no_corpus():
    with pytest.raises(ValueError, match=r"a\.jsonl holds no tokens but"):
        load_corpus(Source(write_table("a.jsonl", pa.table({"input_ids": [[256, 256]]}))), byte_tokenizer())
