import os
from pathlib import Path

import pytest

from fla.data.shards import load_corpus
from fla.data.sources import Source
from fla.data.tokenizer import byte_tokenizer
from tests.data.test_sources import read
from tests.train.common import write_documents

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"
SPLITS = "train-0.jsonl train-1.jsonl validation-0.jsonl test-0.jsonl README.md"


def write_files(names, folder="books"):
    """Each file's text is its name."""
    for name in names.split():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        write_documents(path, [name + "\n"]) if ".json" in name else path.write_text(name)


def names_read(data="books", **options):
    return "".join(read(data, **options)).split()


@pytest.mark.parametrize(
    ("kept", "others"),
    [
        ("train-0.jsonl train-1.jsonl", "validation-0.jsonl test-0.jsonl README.md dataset_infos.json"),
        ("data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl a.zip"),
        ("train/00.jsonl", "val.jsonl test.jsonl"),
        ("en/c4-train.00000.json", "en/c4-validation.00000.json"),
        ("wiki.train.txt", "wiki.valid.txt wiki.test.txt README.md"),
        ("Train/a.txt Train/the-test.txt", "Dev/training-day.txt"),
        ("human_eval/eval_set_train.jsonl", "human_eval/eval_set_test.jsonl other/test.jsonl"),
        ("data.jsonl", "test.jsonl"),
        ("a.txt the-test.txt", "valid.txt test/b.txt"),
        ("part-0.jsonl part-1.jsonl", "val_set.jsonl test-00000-of-00001.jsonl"),
    ],
)
@pytest.mark.parametrize("data", ["test/books", "test/books/*"])
def test_a_folder_in_splits_gives_its_train_files_and_says_so(data, kept, others, caplog):
    write_files(f"{kept} {others}", "test/books")
    assert names_read(data) == kept.split()
    assert f"reading the {len(kept.split())} train file(s) and leaving out" in caplog.text


@pytest.mark.parametrize(
    "names", ["model.py test.py test_model.py train.py", "contest.jsonl train.jsonl", "test-0.jsonl test-1.jsonl"]
)
def test_other_folders_are_read_whole(names):
    write_files(names)
    assert names_read() == names_read(is_trained=False) == names.split()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("dev-docs.jsonl web.jsonl", "dev-docs.jsonl may be named for a held-out split"),
        ("more.jsonl test.jsonl train.jsonl", "more.jsonl belongs to none; give --split train"),
        ("test.jsonl valid.jsonl", "only files that are named as held out"),
    ],
)
def test_names_that_leave_the_split_open_are_refused(names, message):
    write_files(names)
    with pytest.raises(ValueError, match=message):
        names_read()
    assert names_read(split="all") == names.split()


def test_a_stored_run_keeps_its_test_file():
    write_files("README.md data.jsonl test.jsonl")
    assert names_read(rules=2) == ["README.md", "data.jsonl", "test.jsonl"]


@pytest.mark.parametrize(("names", "scored"), [(SPLITS, "validation-0.jsonl"), ("data.jsonl test.jsonl", "test.jsonl")])
def test_a_folder_in_splits_is_scored_on_a_held_out_one(names, scored, caplog):
    write_files(names)
    assert names_read(is_trained=False) == [scored]
    assert f"scoring its {scored[:4]}" in caplog.text


def test_a_file_that_is_reached_twice_is_read_once():
    write_files("a/one.txt b.txt")
    os.symlink("a", "books/latest")
    os.symlink("..", "books/a/up")
    os.symlink("b.txt", "books/c.txt")
    os.link("books/b.txt", "books/d.txt")
    assert names_read() == names_read("books/*") == ["a/one.txt", "b.txt"]


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet", "jsonl.gz", "txt.gz", "txt"])
def test_a_shard_of_no_bytes_is_refused(ending):
    write_files("0.txt")
    Path(f"books/1.{ending}").touch()
    with pytest.raises(ValueError, match=f"1.{ending} has 0 bytes"):
        names_read()


def test_an_empty_file_may_be_no_shard():
    write_files("a.py")
    Path("books/__init__.py").touch()
    write_files("0.jsonl", "old")
    Path("old/1.jsonl").touch()
    assert (names_read(), names_read("old", rules=2)) == (["a.py"], ["0.jsonl"])


def test_a_split_may_be_chosen():
    write_files(SPLITS)
    assert names_read(split="validation") == names_read(split="dev") == ["validation-0.jsonl"]
    assert names_read(split="all") == sorted(SPLITS.split())[1:]
    with pytest.raises(ValueError, match="named for 'extra'; it has all, test, train, validation"):
        names_read(split="extra")


def test_the_choice_is_told_once_whether_or_not_the_tokens_are_cached(caplog):
    write_files(SPLITS)
    for count in (1, 2):
        assert len(load_corpus(Source("books", is_trained=True), byte_tokenizer()).starts) == 2
        assert caplog.text.count("books is in splits") == count


@pytest.mark.parametrize("name", ["a.txt", "a", "a.jsonl", "a.csv", "a.parquet", "a.txt.gz"])
@pytest.mark.parametrize(("text", "advice"), [(POINTER, "git lfs pull"), ("/annex/objects/MD5E-s9--4d\n", "git annex")])
def test_a_pointer_to_a_file_is_refused(name, text, advice):
    Path(name).write_text(text)
    with pytest.raises(ValueError, match=f"{name} is only a pointer .*{advice}"):
        read(name)


def test_a_run_that_began_with_a_pointer_keeps_it():
    Path("a.txt").write_text(POINTER)
    assert read("a.txt", rules=1) == [POINTER]
