import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Read when the kernels are first imported.
os.environ["HF_HUB_OFFLINE"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--kernels", choices=["gluon", "triton"], help="what tests/ops runs where there is a choice")
    parser.addoption("--triton", action="append", metavar="FOLDER", help="a release for the offline compiles to use")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True, scope="session")
def token_cache(tmp_path_factory):
    os.environ["FLA_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=["fused", "reference"])
def impl(request):
    return request.param


@pytest.fixture
def replays(monkeypatch):
    """Repeated calls are replayed, in the interpreter too. Gives the list of those that were."""
    from fla.ops import replay
    from tests import replay_stand_in

    if not torch.cuda.is_available():
        replay_stand_in.install(monkeypatch)
    replayed, compile_body = [], replay.compile_body

    def counting(body):
        return lambda *args: replayed.append(body) or compile_body(body)(*args)

    monkeypatch.setattr(replay, "compile_body", counting)
    replay.plan_of.cache_clear()
    yield replayed
    replay.plan_of.cache_clear()


@pytest.fixture
def device():
    """The GPU where there is one."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
