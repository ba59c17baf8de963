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
        ("data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl data/unsupervised-0.jsonl a.zip"),
        ("train/00.jsonl", "val.jsonl test.jsonl"),
        ("en/c4-train.00000.json", "en/c4-validation.00000.json"),
        ("wiki.train.txt", "wiki.valid.txt wiki.test.txt README.md"),
        ("Train/a.txt Train/the-test.txt", "Dev/training-day.txt"),
        ("human_eval/eval_set_train.jsonl", "human_eval/eval_set_test.jsonl other/test.jsonl"),
    ],
)
@pytest.mark.parametrize("data", ["test/books", "test/books/*"])
def test_a_folder_in_splits_gives_its_train_files_and_says_so(data, kept, others, caplog):
    write_files(f"{kept} {others}", "test/books")
    assert names_read(data) == kept.split()
    assert f"reading the {len(kept.split())} train file(s) and leaving out {len(others.split())}" in caplog.text


@pytest.mark.parametrize(
    ("names", "warns"),
    [
        ("model.py test_model.py train.py", True),
        ("data.jsonl test.jsonl", True),
        ("contest.jsonl train.jsonl", False),
        ("test-0.jsonl test-1.jsonl", False),
    ],
)
def test_other_folders_are_read_whole(names, warns, caplog):
    write_files(names)
    assert names_read() == names.split()
    assert ("every file is read, even books/test" in caplog.text) == warns


def test_a_split_may_be_chosen():
    write_files(SPLITS)
    assert names_read(split="validation") == names_read(split="dev") == ["validation-0.jsonl"]
    assert names_read(split="all") == sorted(SPLITS.split())
    with pytest.raises(ValueError, match="named for 'extra'; it has all, test, train, validation"):
        names_read(split="extra")


def test_the_choice_is_told_once_whether_or_not_the_tokens_are_cached(caplog):
    write_files(SPLITS)
    for count in (1, 2):
        assert len(load_corpus(Source("books"), byte_tokenizer()).starts) == 2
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
