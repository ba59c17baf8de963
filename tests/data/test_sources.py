import bz2
import csv
import gzip
import io
import json
import lzma
import sysconfig
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fla.data import records, text
from fla.data.shards import load_corpus
from fla.data.sources import Source
from fla.data.tokenizer import byte_tokenizer
from tests.train import hub

TEXT = "naïve café, 日本語 🙂\n\n\tindented \nlast line\n"
TEXTS = [TEXT, "NA", ' "quoted"; a, b | c\\', "007", "null", "text"]
RECORDS = [{"id": index, "text": value} for index, value in enumerate(TEXTS)]


def read(data, **options):
    return ["".join(document) for document in Source(str(data), **{"is_trained": True} | options).documents()]


def zstd(raw):
    return pa.compress(raw, "zstd", asbytes=True)


def json_lines(values, **options):
    return "".join(json.dumps(value, **options) + "\n" for value in values)


def table(header=("id", "text"), rows=None, **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows([header, *(rows or enumerate(TEXTS))])
    return out.getvalue()


FILES = {
    "a.txt": TEXT,
    "a.jsonl": json_lines(RECORDS, ensure_ascii=False),
    "a.json": json.dumps(RECORDS, indent=2) + "\n",
    "a.csv": table(),
}
SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "no last newline": lambda text: text[:-1].encode(),
    "blank lines": lambda text: f"\n\n{text}\n\n\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: zstd(text.encode("utf-8-sig")),
    "zstd, joined": lambda text: zstd(text.encode()[:9]) + zstd(text.encode()[9:]),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("form", SAVED_AS)
def test_how_a_file_was_saved_does_not_matter(name, form, monkeypatch):
    path = Path(
        name + {"gzip": ".gz", "bzip2": ".bz2", "xz": ".xz", "zstd": ".zst", "zstd, joined": ".ZSTD"}.get(form, "")
    )
    path.write_bytes(SAVED_AS[form](FILES[name]))
    for block in (1, 2, 7, 2**18):
        monkeypatch.setattr(text, "BLOCK", block)
        assert read(path) == ([TEXT] if name == "a.txt" else TEXTS)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gzip"])
@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress, zstd])
def test_a_compressed_file_may_have_no_ending_or_an_unusual_one(name, compress):
    Path(name).write_bytes(compress(FILES["a.jsonl"].encode()))
    assert read(name) == TEXTS


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_an_encoding_is_named_and_never_guessed(name, encoding, monkeypatch):
    Path(name).write_bytes(FILES[name].encode(encoding))
    with pytest.raises(ValueError, match=rf"{name}, line \d: .*--encoding"):
        read(name)
    for block in (1, 2, 7, 2**18):
        monkeypatch.setattr(text, "BLOCK", block)
        assert read(name, encoding=encoding) == ([TEXT] if name == "a.txt" else TEXTS)


def test_a_byte_order_mark_wins_over_the_named_encoding():
    for encoding in ("cp1252", "utf-8-sig", "utf-16"):
        Path(f"{encoding}.txt").write_text("café\n", encoding=encoding)
    assert read("*.txt", encoding="cp1252") == ["café\n"] * 3


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        ("corpus.jsonl", "utf-16", "corpus.jsonl has no byte order mark, .* utf-16-le"),
        ("corpus.jsonl", "ansi-1252", "encoding must be one such as .* not 'ansi-1252'"),
        ("corpus.jsonl", "base64", "encoding must be"),
        ("lab/books", "cp1252", "encoding is for files of your own"),
        ("a.parquet", "cp1252", "Parquet is always UTF-8"),
    ],
)
def test_an_encoding_that_cannot_apply_is_refused(data, encoding, message):
    Path("a.parquet").touch()
    with pytest.raises(ValueError, match=message):
        read(data, encoding=encoding)


LAYOUTS = {
    "blank lines.jsonl": json_lines(RECORDS).replace("\n", "\n \n"),
    "capital.JSONL": json_lines({"Text": value} for value in TEXTS),
    "content.ndjson": json_lines({"content": value, "meta": {"text": 1}} for value in TEXTS),
    "joined.jsonl": "".join("\ufeff" + json_lines([record]) for record in RECORDS),
    "lines.json": json_lines(RECORDS),
    "array.jsonl": json.dumps(RECORDS),
    "indented.jsonl": json_lines(RECORDS[:1]) + json_lines(RECORDS[1:], indent=2),
    "unparted.jsonl": "".join(map(json.dumps, RECORDS)),
    "arrays.json": json_lines([RECORDS[:2], [], RECORDS[2:]]),
    "strings.json": json.dumps(TEXTS),
    "semicolons.csv": table(delimiter=";"),
    "excel.csv": "sep=;\n" + table(delimiter=";"),
    "pipes.csv": table(delimiter="|"),
    "tabs.tsv": table(delimiter="\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "spaced.csv": "id, text\n" + "".join('1, "{}"\n'.format(value.replace('"', '""')) for value in TEXTS),
    "capital.csv": table(("name, first", " Text ")),
    "space in a name.csv": 'text,"size, bytes"\n' + table(rows=[[value, 1] for value in TEXTS]).partition("\n")[2],
    "one column joined.csv": "".join("\ufeff" + table(["text"], [[value]]) for value in TEXTS),
    "content.csv": table(("a,b,c", "content"), delimiter=";"),
    "empty rows.csv": ",\n" + table() + ",\n\n,\n",
    "joined.csv": table(rows=list(enumerate(TEXTS[:2]))) + "\ufeff" + table(rows=list(enumerate(TEXTS[2:]))),
    "one column.csv": table(["text"], [[value] for value in TEXTS]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_how_records_are_laid_out_does_not_matter(name):
    Path(name).write_text(LAYOUTS[name], encoding="utf-8")
    assert read(name) == TEXTS


def test_a_lone_column_keeps_its_commas_and_a_field_may_be_long():
    Path("a.csv").write_text("text\none, two; three\n" + "x" * 10**6)
    assert read("a.csv") == ["one, two; three", "x" * 10**6]


def test_parquet():
    Path("cut.parquet").write_bytes(b"PAR1")
    with pytest.raises(ValueError, match=r"cut\.parquet could not be read"):
        read("cut.parquet")
    pq.write_table(pa.table({"id": range(600), "Text": TEXTS * 100}), "a [1].parquet", row_group_size=70)
    assert read("a [1].parquet") == TEXTS * 100
    with pytest.raises(ValueError, match=r"parquet, row 1: the text is a number"):
        read("a [1].parquet", column="id")
    with pytest.raises(ValueError, match=r"no column is named 'body' among \['id', 'Text'\]"):
        read("a [1].parquet", column="body")


@pytest.mark.parametrize("kind", ["map", "uuid"])
@pytest.mark.parametrize("data", ["books", "lab/books"])
def test_a_parquet_column_that_is_not_read_may_have_any_type(data, kind, monkeypatch):
    value, arrow_type = ([("a", 1)], pa.map_(pa.string(), pa.int8())) if kind == "map" else (b"0" * 16, pa.uuid())
    Path("books").mkdir()
    for index, texts in enumerate([TEXTS[:2], TEXTS[2:]]):
        other = pa.array([value] * len(texts), arrow_type)
        pq.write_table(pa.table({"other": other, "text": texts}), f"books/train-{index}.parquet")
    hub.serve(monkeypatch, main="books")
    assert read(data) == TEXTS


BROKEN = [
    ("a.txt", "one\ncafé\n".encode("cp1252"), "a.txt, line 2: byte 0xe9 is not valid UTF-8"),
    ("a.csv", "text\none\ncafé\n".encode("cp1252"), "a.csv, line 3: byte 0xe9"),
    ("a.txt", "one\ntwo".encode("utf-16")[:-1], "a.txt, line 2: .* UTF-16"),
    ("a.bin", b"one\ntwo\0\0\0\1", "a.bin, line 2: a NUL"),
    ("a.txt", b"Hello world, this is text.\n\0More text here.\n", "a.txt, line 2: a NUL.*--encoding"),
    ("a.txt.gz", gzip.compress(b"one\n" * 100)[:-9], "a.txt.gz is cut short"),
    ("a.txt", b"\n\n", "a.txt holds no text"),
    ("a.csv", b"id,text\n", "a.csv holds no text"),
    ("a.txt.gz", b"version 1\n", "a.txt.gz is .* not compressed as its name says"),
    ("a.txt.zst", b"version 1\n", "a.txt.zst is .* not compressed as its name says"),
    ("a.jsonl.zst", zstd(b'"one"\n' * 100)[:-3], "a.jsonl.zst is cut short"),
    ("a.jsonl", b'["1", "a"]\n["2", "b"]', "a.jsonl, line 2: a second array of strings"),
    ("a.csv", b"id,text\n1,a\ntext,id\nb,2\n", "a.csv, line 3: a second header"),
    ("a.zip", b"PK", r"a.zip: \.zip files cannot be read"),
    ("shard-1", b'{"text": "a"}\n', "shard-1, line 1: this looks like JSON Lines"),
    ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"\n{"text": "c"}\n', r"a.jsonl, line 3: not valid JSON.*on line 4"),
    ("a.jsonl", b'{"text": "a"}\n{"text": "b', "a.jsonl, line 2: not valid JSON: unterminated string"),
    ("a.jsonl", b'{"text": "a"}\n{\'text\': "b"}', "a.jsonl, line 2: not valid JSON: expecting property name"),
    ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', r"a.jsonl, line 2: no column .* \['body'\]; .* --column"),
    ("a.jsonl", b'{"text": "a", "content": "b"}', "line 1: 'text' and 'content' could each be the text"),
    ("a.jsonl", b'{"text": "a", "text": "b"}', "line 1: 'text' and 'text'"),
    ("a.jsonl", b'{"text": "a"}\n{"text": 7}', "a.jsonl, line 2: the text is a number"),
    ("a.jsonl", b'{"text": ["a"]}', "line 1: the text is a list"),
    ("a.jsonl", b'{"text": "\\ud83d"}', r"line 1: '\\ud83d' is half of a character"),
    ("a.json", b'[\n"a",\n"b"\n', r"a.json, line 1: not valid JSON.*found on line 4"),
    ("a.json", b'[\n"a"\n"b"]', "a.json, line 1: not valid JSON: expecting ','.*found on line 3"),
    ("a.json", b'\n[{"text":\n"a"},\n\n{"text": 1}]', "a.json, line 5: the text is a number"),
    ("a.csv", b'input_ids\n"[1, 2]"\n', "a.csv, line 2: input_ids is a string"),
    ("a.csv", b"id,body\n1,a\n", r"a.csv, line 1, taken as the header: no column .* \['id', 'body'\]"),
    ("a.csv", b"Once upon a time\nThe end\n", "a.csv, line 1, taken as the header: no column"),
    ("a.csv", b'\nid,text\n1,"a\nb"\n2,c,d\n', "a.csv, line 5: 3 fields where the header has 2"),
    ("a.csv", b"id;text\n1\n", "a.csv, line 2: 1 fields"),
    ("a.csv", b'id,text\n1,a\n2,"b\n3,c\n', "a.csv, line 3: a quote is never closed"),
    ("a.tsv", b'id\ttext\n1\t"No," she said\n', "a.tsv, line 2: text follows a closing quote"),
    ("a.jsonl.gz", bz2.compress(b'"one"'), "a.jsonl.gz is .* not compressed as its name says"),
    ("a.jsonl", b"[" * 10**5, "a.jsonl, line 1: the JSON is nested too deeply"),
    ("a.jsonl", b'{"input_ids": "[72, 105]"}', "a.jsonl, line 1: input_ids is a string"),
    ("a.jsonl", b'{"input_ids": [1, 2], "attention_mask": [1]}', "line 1: attention_mask must .* 2 token ids"),
    ("a.jsonl", b'{"input_ids": [1, 2], "attention_mask": [1, NaN]}', "line 1: attention_mask must"),
    ("a.jsonl", b'// made today\n"a"', "line 1: not valid JSON: expecting value at '// made today"),
    ("a.jsonl", b'{"input_ids": [1, 2], "seq_lengths": [1, 2]}', "line 1: seq_lengths must"),
]


@pytest.mark.parametrize(("name", "raw", "message"), BROKEN, ids=range(len(BROKEN)))
def test_a_broken_file_is_refused_with_the_line_and_the_cause(name, raw, message, monkeypatch):
    Path(name).write_bytes(raw)
    for block in (2**18, 20):
        monkeypatch.setattr(text, "BLOCK", block)
        with pytest.raises(ValueError, match=message):
            read(name)


def test_options_choose_a_column_and_are_never_ignored():
    Path("a.csv").write_text("text;Body\na;b\n")
    Path("a.txt").write_text("a")
    assert read("a.csv", column="body") == ["b"]
    with pytest.raises(ValueError, match="is plain text"):
        read("a.txt", column="body")
    with pytest.raises(ValueError, match="hub dataset"):
        read("a.csv", split="test")
    for key in ("subset", "revision"):
        with pytest.raises(ValueError, match=f"{key} chooses part of a hub dataset"):
            read("a.csv", **{key: "main"})


def test_empty_documents_are_counted(caplog):
    Path("a.jsonl").write_text(json_lines({"text": value} for value in ["a", "", None, "b"]))
    assert read("a.jsonl") == ["a", "b"]
    assert caplog.messages == ["left out 2 empty document(s), the first at a.jsonl, line 2"]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("a.tsv", 'id\ttext\n1\t"It was late\n2\tSecond\n3\tthat was all."\n'),
        ("a.tsv", 'title\ttext\n"Late\tOne\n\nAll"\tTwo\n'),
        ("a.csv", 'text,id\n"It was late,1\nSecond,2\nthat was all.",3\n'),
    ],
)
def test_a_quote_that_swallows_rows_is_refused_except_in_a_stored_run(name, written):
    Path(name).write_text(written)
    with pytest.raises(ValueError, match=f"{name}, line 2: a quote joins lines"):
        read(name)
    assert len(read(name, rules=2)) == 1


@pytest.mark.parametrize("delimiter", ",\t")
def test_a_text_of_several_lines_is_not_taken_for_rows(delimiter):
    texts = ["Dear Bob\nHello, there" if delimiter == "," else "def f():\n\treturn 1", f"Sum\n2{delimiter}000"]
    Path("a.csv").write_text(table(rows=list(enumerate(texts)), delimiter=delimiter))
    assert read("a.csv") == texts


def test_an_open_quote_is_refused_before_the_file_is_in_memory(monkeypatch):
    monkeypatch.setattr(records, "QUOTED", 1000)
    Path("a.csv").write_text("id,text\n" + "1,a\n" * 500 + '2,"b\n' + "3,c\n" * 500)
    with pytest.raises(ValueError, match="line 502: a quote is still open after 1,000 characters"):
        read("a.csv")


def test_token_ids_as_text_are_refused_under_another_name():
    Path("a.csv").write_text('tokens,year\n"[72, 105]",1999 2000\n')
    with pytest.raises(ValueError, match="line 2: tokens is a string"):
        read("a.csv", column="tokens")
    assert read("a.csv", column="year") == ["1999 2000"]


@pytest.mark.parametrize(
    ("ending", "compress"), [("bz2", bz2.compress), ("xz", lzma.compress), ("gz", gzip.compress), ("zst", zstd)]
)
def test_damage_to_a_later_stream_loses_no_document_in_silence(ending, compress):
    parts = [[f"{part} {number}" for number in range(20)] for part in range(3)]
    first, second, third = (compress(json_lines(part).encode()) for part in parts)
    (path := Path(f"a.jsonl.{ending}")).write_bytes(first + second + third)
    whole, refused = read(path), 0
    assert len(whole) == 60
    for index in range(4 if ending == "zst" else len(second)):  # Arrow writes zstd with no checksum.
        path.write_bytes(first + second[:index] + bytes([second[index] ^ 0x55]) + second[index + 1 :] + third)
        try:
            assert read(path) == whole
        except ValueError as error:
            refused += "damaged" in str(error)
    assert refused > 3


def test_a_stored_run_keeps_what_it_got_from_a_damaged_file():
    Path("a.jsonl.bz2").write_bytes(bz2.compress(b'"one"\n') + bz2.compress(b'"two"\n').replace(b"1AY", b"xxx"))
    assert read("a.jsonl.bz2", rules=2) == ["one"]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv"])
def test_empty_lines_cost_neither_memory_nor_a_step_each(name):
    Path(name).write_text(('"text"' + "\n" * 20_000_000) * 2 + '"text"\n')
    assert sum(1 for _ in text.lines(Path(name))) < 200
    sizes = [len(block) for document in Source(name).documents() for block in document]
    assert max(sizes) <= text.BLOCK and sum(sizes) == {"a.txt": 40_000_019, "a.jsonl": 12, "a.csv": 8}[name]


def test_file_folder_and_glob(tmp_path, caplog):
    root = tmp_path / "books [1]"
    for name in ["b.txt", "a.md", "sub/c.txt", ".hidden", ".git/config"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    (root / "d.csv").write_text("text\nd\n")
    assert read(root / "b.txt") == ["b.txt\n"]
    assert read(root) == ["a.md\n", "b.txt\n", "d", "sub/c.txt\n"]
    assert "3 file(s) beside the records are read as plain text" in caplog.text
    assert read(f"{tmp_path}/books*/*") == read(f"{tmp_path}/books*/**") == read(root)
    assert read(f"{tmp_path}/**/*.txt") == ["b.txt\n", "sub/c.txt\n"]
    with pytest.raises(FileNotFoundError, match="missing"):
        read(root / "missing")


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv"])
def test_a_file_of_lines_is_never_held_whole(name):
    line = "word " * 400
    Path(name).write_text(json_lines([{"text": line}]) * 10_000 if "json" in name else "text\n" + f"{line}\n" * 10_000)
    tracemalloc.start()
    size = sum(len(block) for document in Source(name).documents() for block in document)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size >= 20e6 > 5 * peak


@pytest.mark.parametrize(("indent", "cause"), [(None, "a line must be under"), (1, "loaded whole, and must be under")])
def test_json_that_is_loaded_whole_has_a_limit(indent, cause, monkeypatch):
    size = Path("a.json").write_text(json.dumps(RECORDS, indent=indent))
    Path("lines.json").write_text(json_lines(RECORDS * 9))
    monkeypatch.setattr(text, "MOST", size + 1)
    assert read("a.json") == TEXTS
    monkeypatch.setattr(text, "MOST", size)
    assert read("lines.json") == TEXTS * 9
    with pytest.raises(ValueError, match=f"a.json, line 1: .*{cause} {size} characters"):
        read("a.json")


def test_a_hub_dataset_streams_and_follows_its_revision(monkeypatch, caplog):
    card = "---\nconfigs:\n- config_name: en\n  data_files:\n  - {split: dev, path: dev.jsonl}\n---\n"
    for revision in ("first", "second!"):
        Path(revision).mkdir()
        Path(revision, "README.md").write_text(card)
        Path(revision, "dev.jsonl").write_text(json_lines([{"id": 1, "body": revision}]))

    def tokens(revision=None):
        corpus = load_corpus(Source("lab/books", "body", "en", "dev", revision=revision), byte_tokenizer())
        return bytes(corpus.read(1, corpus.size - 1)[0].tolist())

    with pytest.raises(ConnectionError, match="no file found at 'lab/books', and the hub did not answer"):
        tokens()
    with monkeypatch.context() as online:
        revisions = hub.serve(online, main="first", v1="first")
        assert tokens() == b"first"
        revisions["main"] = "second!"
        assert [tokens(), tokens("v1")] == [b"second!", b"first"]
        with pytest.raises(ValueError, match=r"lab/books could not be read: .*train.*dev"):
            read("lab/books", subset="en")
    assert tokens("first") == b"first"
    assert not caplog.messages
    assert [tokens(), tokens("v1")] == [b"second!", b"first"]
    assert "the hub did not answer" in caplog.text


def test_standard_library_leaves_out_packages_and_tests(tmp_path, monkeypatch):
    for name in ["os.py", "json/tool.py", "site-packages/x.py", "test/y.py", "json/tests/z.py", "LICENSE.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"# {name}\n")
    (tmp_path / "sitecustomize.py").symlink_to(tmp_path / "missing")
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    assert ["".join(document) for document in Source().documents()] == ["# json/tool.py\n", "# os.py\n"]


def test_standard_library_is_megabytes_of_text():
    assert 5e6 < sum(len(block) for document in Source().documents() for block in document) < 3e7


def test_a_hub_dataset_in_splits_is_not_scored_on_train_unasked(monkeypatch):
    Path("books").mkdir()
    Path("books/train.jsonl").write_text(json_lines([{"text": "a"}]))
    hub.serve(monkeypatch, main="books")
    assert read("lab/books", is_trained=False) == ["a"]
    Path("books/test.jsonl").write_text(json_lines([{"text": "b"}]))
    with pytest.raises(ValueError, match="has the splits train, test; name the one to score"):
        read("lab/books", is_trained=False)
    assert (read("lab/books"), read("lab/books", split="test", is_trained=False)) == (["a"], ["b"])
