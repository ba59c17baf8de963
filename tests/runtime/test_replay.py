"""A call that comes for the third time runs what the second one recorded."""

import types
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fla.runtime.replay import launch, replayed, stream_of
from fla.utils import setting_of
from tests.ops.cases import DEVICE

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

import fla.runtime.compiler  # noqa: E402, F401  It corrects the interpreter.

OUTSIDE = torch.ones(8, device=DEVICE)


@triton.jit
def double(x):
    tl.store(x + tl.arange(0, 8), 2 * tl.load(x + tl.arange(0, 8)))


@replayed
def scaled_sum(factor, a, b):
    return (a[1:] * factor).add_(b[:-1])[::2], None, b


def test_options_and_kinds_of_tensors_have_their_own_recordings(replays):
    buffer = torch.arange(64.0, device=DEVICE)
    for factor, a in [(2, buffer[:8]), (3, buffer[:8]), (3, buffer[1:9]), (3, buffer[:16:2]), (3, buffer[:8].int())]:
        replays.clear()
        for count, b in enumerate(buffer[32:].to(a.dtype).split(8)):
            got, nothing, same = scaled_sum(factor, a, b)
            assert torch.equal(got, scaled_sum.__wrapped__(factor, a, b)[0]) and nothing is None and same is b
            assert len(replays) == max(count - 1, 0)


def test_one_tensor_in_two_places_has_its_own_recording(replays):
    a, b = torch.ones(8, device=DEVICE), torch.full((8,), 5.0, device=DEVICE)
    assert [scaled_sum(2, a, other)[0][0] for other in (a, a, a, b, b, b, a)] == [3, 3, 3, 7, 7, 7, 3]
    assert len(replays) == 3


def product(x):
    return x @ x


@pytest.mark.parametrize("heeded", [False, True])
def test_autocast_is_off_or_in_the_key(heeded, replays):
    function, x = replayed(product, autocast=heeded), torch.ones(8, 8, device=DEVICE, requires_grad=True)
    for dtype in (torch.bfloat16, torch.float32, torch.float16):
        with torch.no_grad(), torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
            assert {function(x).dtype for _ in range(3)} == {dtype if heeded else torch.float32}
            assert (x @ x).dtype == dtype
    assert replays


def test_a_launch_is_replayed(replays):
    function = replayed(lambda x: launch(double, 1, x[8:]))
    for _ in range(3):
        function(x := torch.ones(16, device=DEVICE))
        assert x.tolist() == [1] * 8 + [2] * 8
    assert len(replays) == 1


@pytest.fixture
def process_group(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, _: double[(1,)](x), r"launches with kernel\[grid\]"),
        (lambda x, _: x + OUTSIDE, r"tensor of shape \[8\] that is not among its arguments"),
        (lambda x, _: x.nonzero(), "nonzero.* values to the host"),
        (lambda x, _: x + x.sum().item(), "values to the host"),
        pytest.param(lambda x, _: x + x.tolist()[0], "values to the host", marks=pytest.mark.gpu),
        (lambda x, _: dist.all_reduce(x), "the collective"),
    ],
)
def test_what_cannot_be_recorded_is_an_error(function, cause, replays, process_group):
    function, x = replayed(function), torch.ones(8, device=DEVICE)
    function(x, None)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"<lambda> cannot be replayed: it .*{cause}"):
            function(x, None)
    double[(1,)](x := torch.ones(8, device=DEVICE))
    assert x.tolist() == [2] * 8


def test_what_the_key_cannot_see_is_an_error(replays):
    x, module, settings = torch.ones(8, device=DEVICE), torch.nn.Identity(), types.SimpleNamespace(factor=2)
    with pytest.raises(TypeError, match=r"it reads .*settings"):
        replayed(lambda x: x * settings.factor)
    function = replayed(lambda x, module: module(x))
    function(x, module)
    with pytest.raises(RuntimeError, match="takes a value of type Identity"):
        function(x, module)


def test_the_switch(replays, monkeypatch):
    a, b = torch.ones(2, 8, device=DEVICE)
    monkeypatch.setenv("FLA_REPLAY", "0")
    setting_of.cache_clear()
    assert [scaled_sum(2, a, b)[0][0] for _ in range(4)] == [3] * 4 and not replays
    monkeypatch.setenv("FLA_REPLAY", "off")
    setting_of.cache_clear()
    with pytest.raises(ValueError, match="FLA_REPLAY must be 0 or 1"):
        scaled_sum(2, a, b)


def test_a_replay_holds_no_tensor(replays):
    for _ in range(3):
        tensors = list(torch.ones(2, 8, device=DEVICE))
        held = [*map(weakref.ref, tensors), weakref.ref(scaled_sum(2, *tensors)[0])]
        del tensors
        assert [x() for x in held] == [None] * 3
    assert replays


WATCHED, WAS_ALIVE = [], []


@torch.library.custom_op("fla_tests::note_if_alive", mutates_args=())
def note_if_alive(x: torch.Tensor) -> torch.Tensor:
    WAS_ALIVE.append(WATCHED[-1]() is not None)
    return x.clone()


def test_what_is_handed_over_is_freed_after_its_last_use(replays):
    function = replayed(lambda x, handed: note_if_alive(x + handed.pop()[0]))
    WAS_ALIVE.clear()
    for _ in range(3):
        handed = [(torch.ones(8, device=DEVICE),)]
        WATCHED.append(weakref.ref(handed[0][0]))
        assert function(OUTSIDE, handed).tolist() == [2] * 8
    assert WAS_ALIVE == [False] * 3 and replays


def test_a_function_runs_on_its_tensors_gpu(monkeypatch):
    guard = mock.MagicMock()
    monkeypatch.setattr(torch.Tensor, "get_device", lambda x: 1)
    monkeypatch.setattr(torch.cuda, "_DeviceGuard", guard)
    monkeypatch.setattr("fla.runtime.replay.stream_of", lambda index: None)
    replayed(lambda x: torch.cuda._DeviceGuard.note("ran"))(OUTSIDE)
    assert [call[0] for call in guard.mock_calls] == ["", "().__enter__", "note", "().__exit__"]
    guard.assert_called_once_with(1)


def test_equal_numbers_of_other_types_have_their_own_recordings(replays):
    function = replayed(lambda x, factor: x.to(torch.promote_types(x.dtype, torch.int64)) * factor)
    dtypes = [function(OUTSIDE.int(), factor).dtype for factor in (1, 1, 1, 1.0)]
    assert dtypes == [torch.int64] * 3 + [torch.float32] and replays


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
def test_the_interpreter_is_not_replayed_on_a_gpu_either():
    assert stream_of(0) is None
