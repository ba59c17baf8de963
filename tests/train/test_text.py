import gzip
import sysconfig

import pytest

from fla.train.text import read_documents, read_text

TEXT = "naïve café, 日本語 🙂\n\n\tindented \nlast line\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_give_the_same_text(tmp_path, encoding, mark, newline):
    path = tmp_path / "a.txt"
    path.write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    "raw", [TEXT[:-1].encode(), TEXT.encode() + b"\n\n", TEXT.encode("utf-32")], ids=["no newline", "blank", "utf-32"]
)
def test_other_forms_give_the_same_text(tmp_path, raw):
    (tmp_path / "a.txt").write_bytes(raw)
    assert read_text(tmp_path / "a.txt") == TEXT


@pytest.mark.parametrize(
    ("name", "raw", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n', "a.jsonl is a JSON Lines file"),
        ("a.CSV", b"text\na\n", "a.CSV is a CSV file"),
        ("a.txt", gzip.compress(b"a"), "a.txt is a gzip file"),
        ("shard", b"PAR1\x15\x04", "shard is a Parquet file"),
        ("a.txt", "one\ncafé\n".encode("cp1252"), "a.txt, line 2: byte 0xe9 is not valid UTF-8"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "a.txt, line 2: .* UTF-16"),
        ("a.bin", b"one\ntwo\0\0\0\1", "a.bin, line 2: a NUL"),
        ("a.txt", b"", "holds no text"),
    ],
    ids=["jsonl", "csv", "gzip", "parquet", "cp1252", "cut utf-16", "binary", "empty"],
)
def test_what_is_not_text_is_refused_by_name(tmp_path, name, raw, message):
    (tmp_path / name).write_bytes(raw)
    with pytest.raises(ValueError, match=message):
        list(read_documents(str(tmp_path)))


def test_file_folder_and_glob(tmp_path):
    root = tmp_path / "books [1]"
    for name in ["b.txt", "a.md", "sub/c.txt", ".hidden", ".git/config"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    assert list(read_documents(str(root / "b.txt"))) == ["b.txt\n"]
    assert list(read_documents(str(root))) == ["a.md\n", "b.txt\n", "sub/c.txt\n"]
    assert list(read_documents(f"{tmp_path}/**/*.txt")) == ["b.txt\n", "sub/c.txt\n"]
    with pytest.raises(FileNotFoundError, match="missing"):
        list(read_documents(str(root / "missing")))


def test_standard_library_leaves_out_packages_and_tests(tmp_path, monkeypatch):
    for name in ["os.py", "json/tool.py", "site-packages/x.py", "test/y.py", "json/tests/z.py", "LICENSE.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"# {name}\n")
    (tmp_path / "sitecustomize.py").symlink_to(tmp_path / "missing")
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    assert list(read_documents(None)) == ["# json/tool.py\n", "# os.py\n"]


def test_standard_library_is_megabytes_of_text():
    assert 5e6 < sum(map(len, read_documents(None))) < 3e7
