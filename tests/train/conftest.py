import pytest
from accelerate import PartialState

from tests.train.common import write_corpus


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """Each test runs in a folder of its own, which has corpus.jsonl."""
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path)
    PartialState._reset_state()  # accelerate keeps its first device for the life of the process.


@pytest.fixture
def on_cpu(monkeypatch):
    """For results that are compared with those of another process or machine: a GPU draws other weights."""
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
