"""Which kernels run, what `which_kernels` says of that, and what happens if Gluon fails."""

import sys
import types
import warnings

import pytest
import torch

from fla.ops import which_kernels
from fla.utils import setting_of
from tests.ops.cases import DEVICE, assert_matches, assert_same_bits, draw, op, results
from tests.ops.conftest import choose_kernels

plan = pytest.importorskip("fla.ops.kernels.plan")
from fla.ops.kernels import stages  # noqa: E402
from fla.runtime import card, compiler  # noqa: E402

IMPORT_GLUON, SWITCHED_OFF, GLUON_SETTING = plan.load_gluon.__wrapped__, plan.switched_off, plan.gluon_setting
STAGES = {"prepare": "prepare", "scan": "scans", "back": "scans", "grads": "gradients"}  # By a kernel's last word


@pytest.fixture
def gluon(monkeypatch):
    choose_kernels("gluon", monkeypatch)


def ask(rule="kda", K=128, V=128, **options):
    return which_kernels(rule, K, V, impl="fused", **options)


@pytest.mark.parametrize(
    ("call", "plain", "reason"),
    [
        ({}, "", ""),
        ({"rule": "gdn", "K": 64, "V": 64}, "", ""),
        ({"rule": "gla"}, "scans", "GLA has no scans in Gluon"),
        ({"K": 96, "V": 192, "dtype": torch.float16}, "", ""),
        ({"V": 40}, "prepare scans gradients", "values of a multiple of 16 channels, not 40"),
        ({"K": 100}, "prepare scans gradients", "keys of a multiple of 16 channels, not 100"),
        ({"chunk_size": 32}, "prepare scans gradients", "chunk_size of 64, not 32"),
        ({"dtype": torch.float32}, "prepare scans gradients", "bfloat16 or float16, not float32"),
    ],
)
def test_the_answer_is_what_runs(call, plain, reason, gluon, monkeypatch):
    answer = ask(**call)
    assert [stage for stage, kernels in answer.stages.items() if kernels == "triton"] == plain.split()
    assert len(answer.reasons) == bool(reason) and reason in str(answer)

    launched = set()

    def note(kernel, *args, **config):
        kernels = "gluon" if ".gluon." in kernel.fn.__module__ else "triton"
        launched.add((STAGES[kernel.fn.__name__.split("_")[-1]], kernels))

    monkeypatch.setattr(stages, "launch", note)
    sizes = {"rule": "kda", "K": 128, "V": 128} | call
    results(op(sizes["rule"], impl="fused"), draw(T=5, **sizes))
    assert launched == set(answer.stages.items())


def test_every_reason_is_given(gluon, monkeypatch):
    monkeypatch.setattr(card, "card_of", lambda device: card.Card(89, 128, 99 * 1024))
    assert not ask("kda", 128, 256).reasons and not ask("gdn", 256, 512).reasons
    assert ask("kda", 256, 512).stages == {"prepare": "triton", "scans": "triton", "gradients": "gluon"}
    assert str(ask("kda", 256, 40)) == (
        "prepare: triton, scans: triton, gradients: triton (Gluon needs values of a multiple of 16 channels, not 40; "
        "Gluon needs more than this card's 99 KiB of shared memory for keys of 256 channels)"
    )
    with pytest.raises(ValueError, match="K up to 128 with this card's 99 KiB"):
        ask(K=256, dtype=torch.float32)


def test_the_reference():
    answer = which_kernels("kda", 1024, 8, device="cpu", dtype=torch.float64)
    assert answer.stages == dict.fromkeys(("prepare", "scans", "gradients"), "reference")
    assert answer.reasons == ("the kernels need an NVIDIA GPU, not the device cpu",)
    assert which_kernels("gla", 64, 64, impl="reference").reasons == ("impl='reference' is set",)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"rule": "rwkv"}, "rule must be one of"),
        ({"K": 0}, "K must be a positive integer"),
        ({"V": 1024}, "V up to 512"),
        ({"dtype": "bf16"}, "dtype must be one of"),
        ({"dtype": torch.float64}, "got float64"),
        ({"chunk_size": 48}, "chunk_size must be 16, 32 or 64"),
    ],
)
def test_what_the_op_refuses_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        ask(**call)


def test_the_switch(monkeypatch):
    monkeypatch.setattr(compiler, "INTERPRETED", False)
    monkeypatch.setattr(compiler, "RELEASE", "99.0.0")
    monkeypatch.setattr(plan, "switched_off", SWITCHED_OFF)
    monkeypatch.setattr(plan, "gluon_setting", GLUON_SETTING)

    def set_switch(setting):
        monkeypatch.setenv("FLA_GLUON", setting)
        setting_of.cache_clear()

    set_switch("1")
    assert plan.switched_off() is None
    set_switch("0")
    assert "FLA_GLUON=0 is set" in ask().reasons and set(ask().stages.values()) == {"triton"}
    set_switch("off")
    with pytest.raises(ValueError, match="FLA_GLUON must be 0 or 1 or portable"):
        ask()


@pytest.mark.parametrize(("setting", "warpgroups", "arch"), [("gluon", True, None), ("portable", False, "sm89")])
def test_hopper_can_run_the_code_of_other_cards(setting, warpgroups, arch, monkeypatch):
    choose_kernels(setting, monkeypatch)
    monkeypatch.setattr(card, "card_of", lambda device: card.Card(90, 132, 227 * 1024))
    launched = set()
    monkeypatch.setattr(stages, "launch", lambda *args, arch=None, **_: launched.add((args[-1].warpgroups, arch)))
    results(op("kda", impl="fused", split_size=64), draw("kda"))
    assert launched == {(warpgroups, arch)}


@pytest.mark.parametrize(("driver", "warpgroups", "arch"), [((13, 0), True, None), ((12, 8), False, "sm89")])
@pytest.mark.filterwarnings("ignore:fla runs its slower kernels")
def test_hopper_avoids_wgmma_with_the_faulty_assembler(driver, warpgroups, arch, gluon, monkeypatch, request):
    """The two assemblers are those of Triton 3.7."""
    assemblers = {
        "ptxas": types.SimpleNamespace(version="12.8"),
        "ptxas_blackwell": types.SimpleNamespace(version="13.1"),
    }
    knobs = types.SimpleNamespace(
        nvidia=types.SimpleNamespace(**assemblers), runtime=types.SimpleNamespace(interpret=False)
    )
    for name, value in {"knobs": knobs, "OLD_RELEASE": True, "driver_version": lambda: driver}.items():
        monkeypatch.setattr(compiler, name, value)
    monkeypatch.setattr(card, "card_of", lambda device: card.Card(90, 132, 227 * 1024))
    compiler.miscompiles_wgmma.cache_clear()
    request.addfinalizer(compiler.miscompiles_wgmma.cache_clear)
    launched = set()
    monkeypatch.setattr(stages, "launch", lambda *args, arch=None, **_: launched.add((args[-1].warpgroups, arch)))
    results(op("kda", impl="fused", split_size=64), draw("kda"))
    assert launched == {(warpgroups, arch)}


class Broken:
    def run(self, *args, **config):
        raise RuntimeError("at 3:4") from AttributeError("module 'gluon' has no attribute 'barrier'")


def break_kernel(name, release, monkeypatch):
    kernels = types.SimpleNamespace(**vars(plan.load_gluon()) | {name: Broken()})
    monkeypatch.setattr(plan, "load_gluon", lambda: kernels)
    monkeypatch.setattr(compiler, "RELEASE", release)


@pytest.mark.parametrize(
    ("rule", "kernel"),
    [
        ("kda", "channel_prepare"),
        ("gdn", "scan"),
        ("gdn", "scan_back"),
        ("gdn", "head_grads"),
        ("kda", "channel_grads"),
    ],
)
def test_on_an_unchecked_release_a_failure_costs_one_stage(rule, kernel, gluon, replays, monkeypatch):
    break_kernel(kernel, "99.0.0", monkeypatch)
    function, x = op(rule, impl="fused"), draw(rule, T=70, H=1, K=128)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_matches(function, x)
        if DEVICE.type == "cuda":  # Through the recording and the replay, for which the interpreter is too slow
            second, _, fourth = (assert_matches(function, x) for _ in range(3))
            assert_same_bits(fourth, second)
            assert replays
    (message,) = (str(x.message) for x in caught if "fla" in str(x.message))
    cause = "failed to compile on Triton 99.0.0 (AttributeError: module 'gluon' has no attribute 'barrier')"
    assert cause in message and "as long" in message
    assert cause in str(ask())
    assert [stage for stage, kernels in ask().stages.items() if kernels != "gluon"] == [STAGES[kernel.split("_")[-1]]]


def test_further_failures_give_no_further_warning(gluon, monkeypatch):
    for kernel in ("head_prepare", "head_grads"):
        break_kernel(kernel, "99.0.0", monkeypatch)
    with pytest.warns(UserWarning, match="plain Triton kernels for prepare and any other") as caught:
        assert_matches(op("gdn", impl="fused"), draw("gdn", T=5, H=1))
    assert sum("fla" in str(x.message) for x in caught) == 1
    assert ask().stages == {"prepare": "triton", "scans": "gluon", "gradients": "triton"}


def test_a_checked_release_never_falls_back(gluon, replays, monkeypatch):
    break_kernel("head_prepare", compiler.CHECKED_RELEASES[-1], monkeypatch)
    with pytest.raises(RuntimeError, match=r"at 3:4\n.*FLA_GLUON=0"):
        op("gdn", impl="fused")(**draw("gdn", T=5))
    assert not ask().reasons


def test_gluon_may_fail_to_import(monkeypatch):
    monkeypatch.setattr(plan, "load_gluon", IMPORT_GLUON)
    monkeypatch.setattr(card, "card_of", lambda device: card.Card(90, 132, 227 * 1024))
    monkeypatch.setattr(plan, "switched_off", lambda: None)
    monkeypatch.setattr(plan, "failures", {})
    monkeypatch.setattr(compiler, "RELEASE", "99.0.0")
    monkeypatch.setitem(sys.modules, "fla.ops.kernels.gluon", None)
    with pytest.warns(UserWarning, match="plain Triton kernels .*ModuleNotFoundError"):
        assert set(ask().stages.values()) == {"triton"}
