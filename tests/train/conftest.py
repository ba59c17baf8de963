import pytest
from accelerate.state import AcceleratorState

from fla.train import TrainConfig


@pytest.fixture
def corpus(tmp_path):
    path = tmp_path / "corpus.txt"
    path.write_text("".join(f"{n} times {n} is {n * n}\n" for n in range(100)))
    return path


@pytest.fixture
def make_config(corpus, tmp_path, monkeypatch):
    """Builds the config of a run of a second or so, whose default folder is in tmp_path."""
    monkeypatch.chdir(tmp_path)

    def make(model=(), **keys):
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_heads": 2, "head_dim": 16, "intermediate_size": 64}
        defaults = {"data": str(corpus), "steps": 4, "seq_len": 32, "batch_size": 4, "precision": "float32"}
        return TrainConfig(model={"model_type": "kda", "impl": "reference"} | sizes | dict(model), **defaults | keys)

    # accelerate keeps its first precision for the life of the process, also that of another test's run.
    AcceleratorState._reset_state(reset_partial_state=True)
    yield make
    AcceleratorState._reset_state(reset_partial_state=True)
