import functools
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Read when the kernels are first imported.
os.environ["HF_HUB_OFFLINE"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    kernels = "gluon", "wide", "fused", "portable", "triton"
    parser.addoption("--kernels", choices=kernels, help="what tests/ops runs if it can")
    parser.addoption("--card", type=int, choices=[80, 89], help="run that card's PTX and configurations on Hopper")
    parser.addoption("--record", action="store_true", help="record each call for replay at once, on the CPU too")
    parser.addoption("--triton", action="append", metavar="FOLDER", help="a release for the offline compiles to use")


def pytest_configure(config):
    if capability := config.getoption("--card"):
        from tests import other_card

        config.add_cleanup(other_card.install(capability))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True, scope="session")
def token_cache(tmp_path_factory):
    os.environ["FLA_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=["fused", "reference"])
def impl(request):
    return request.param


@pytest.fixture(autouse=True)
def fresh_runtime(request, monkeypatch):
    """A test may pretend to have another card or other kernels, which a recording would outlast."""
    from fla.runtime import replay
    from fla.utils import setting_of
    from tests import replay_stand_in

    replay.forget_recordings()
    setting_of.cache_clear()
    if request.config.getoption("--record") and "replays" not in request.fixturenames:
        replay_stand_in.install(monkeypatch)
        monkeypatch.setattr(replay, "History", functools.partial(replay.History, seen=True))


@pytest.fixture
def replays(monkeypatch):
    """Repeated calls are replayed, in the interpreter too. Gives the list of the recordings that have run."""
    from fla.runtime.recorder import Recording
    from tests import replay_stand_in

    replay_stand_in.install(monkeypatch)
    replayed, run = [], Recording.run
    monkeypatch.setenv("FLA_REPLAY", "1")
    monkeypatch.setattr(Recording, "run", lambda recording, *args: replayed.append(recording) or run(recording, *args))
    return replayed


@pytest.fixture(scope="module")
def ranks(request):
    from tests.ranks import Ranks

    processes = Ranks(request.config.getoption("--kernels"), request.config.getoption("--record"))
    yield processes
    processes.stop()


@pytest.fixture(params=[2, 4], ids="{} ranks".format)
def group(request, ranks):
    """For a test that is `@on_ranks`."""
    return functools.partial(ranks.run, request.param)


@pytest.fixture
def device():
    """The GPU where there is one."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
