"""What the package assumes of Triton's compiler and launcher. test_offline.py runs this file on each release."""

import importlib
import os
import warnings

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler import CompiledKernel

from fla.ops import which_kernels
from fla.ops.kernels import plan
from fla.runtime import compiler, replay
from tests import other_card
from tests.ops.cases import draw, op
from tests.ops.offline import card_named, compiling_for, read_binary

# The ptxas that each release ships: the default, and the newer one
ASSEMBLERS = {"3.6": ("12.8", "12.9"), "3.7": ("12.8", "13.1"), "3.8": ("12.9", "13.3")}
SERIES = compiler.RELEASE.rpartition(".")[0]
switches = pytest.mark.skipif(SERIES not in ASSEMBLERS, reason="this release takes the newer ptxas itself")
ONE, KERNEL = tl.constexpr(1), None


def multiply_add(x, n):
    tl.store(x, tl.load(x) * tl.load(x + ONE) + tl.load(x + n))


def compiled(capability=90, cuda=(13, 0), decorate=None):
    kernel = (decorate or compiler.kernel("n"))(multiply_add)
    with compiling_for(card_named(capability), cuda) as variants:
        replay.launch(kernel, 1, torch.ones(3), 2)
    (variant,) = variants.values()
    return variant


def assembler_of(variant):
    return ".".join(read_binary(variant, "-elf", r"toolkit=(\d\d)\.?(\d)"))


def test_hopper_gets_the_newer_assembler():
    assert assembler_of(compiled()) == triton.knobs.nvidia.ptxas_blackwell.version != compiler.FAULTY_ASSEMBLER


@switches
def test_other_cards_and_other_kernels_keep_the_default():
    """The disk cache must tell the two builds of one function apart, whichever comes first."""
    default, newer = ASSEMBLERS[SERIES]
    theirs = triton.jit(do_not_specialize=["n"])
    variants = compiled(decorate=theirs), compiled(), compiled(decorate=theirs), compiled(80)
    assert list(map(assembler_of, variants)) == [default, newer, default, default]
    assert "TRITON_PTXAS_PATH" not in os.environ


@switches
def test_a_driver_of_cuda_12_gets_what_it_can_load():
    assert assembler_of(compiled(cuda=(12, 8))) == {"3.6": "12.9", "3.7": "12.8", "3.8": "12.9"}[SERIES]


@switches
def test_the_faulty_assembler_gets_no_wgmma():
    """Not even in a plain kernel, for which Triton would choose that instruction by itself."""
    with warnings.catch_warnings(record=True) as caught, compiling_for(card_named(90), (12, 8)) as variants:
        warnings.simplefilter("always")
        op("gla", impl="fused")(**draw("gla"))
    assert any("wgmma" in x.asm["ptx"] for x in variants.values()) == (SERIES != "3.7")
    assert sum("without wgmma" in str(x.message) for x in caught) == (SERIES == "3.7")


@switches
def test_the_switch_cannot_vanish_in_silence(monkeypatch):
    monkeypatch.delattr(triton.JITFunction, "_do_compile")
    with pytest.raises(AttributeError, match="_do_compile"):
        compiler.kernel()(multiply_add)


def test_hopper_assembles_the_ptx_of_an_older_card(request):
    request.addfinalizer(other_card.install(80))
    variant = compiled()
    assert ".target sm_80" in variant.asm["ptx"] and read_binary(variant, "-elf", r"sm=(\d+)") == ("90",)


def test_products_and_sums_fuse_whatever_the_default(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    assert "fma.rn.f32" in compiled().asm["ptx"]


def test_triton_lists_the_globals_where_a_launch_drops_them():
    kernel = triton.jit(multiply_add)
    assert kernel.cache_key and [name for name, _ in kernel.used_global_vals] == ["ONE"]
    assert compiled().src.fn.used_global_vals == {}


def test_a_replay_calls_the_launcher_as_triton_does(monkeypatch):
    calls, x, kernel = [], torch.ones(3), compiler.kernel("n")(multiply_add)
    with compiling_for(card_named(90)) as variants:
        replay.launch(kernel, 1, x, 2)
    (variant,) = variants.values()
    variant.function = "function"
    monkeypatch.setattr(CompiledKernel, "run", lambda self, *args: calls.append(args))
    monkeypatch.setattr(CompiledKernel, "launch_metadata", lambda *args: None)
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", None)
    monkeypatch.setattr(triton.knobs.runtime, "launch_exit_hook", None)
    monkeypatch.setattr(triton.runtime.driver.active, "get_current_stream", lambda device: 7)
    monkeypatch.setenv("FLA_REPLAY", "1")
    monkeypatch.setattr(replay, "stream_of", lambda index: 7)
    monkeypatch.setitem(globals(), "KERNEL", kernel)
    function = replay.replayed(lambda x: replay.launch(KERNEL, 5, x, 2))
    for _ in range(3):
        function(x)
    (*by_triton, tensor, n), _, replayed = calls
    assert tensor is x and replayed == (*by_triton, x.data_ptr(), n)


def test_a_launch_by_brackets_cannot_be_recorded(monkeypatch):
    monkeypatch.setenv("FLA_REPLAY", "1")
    monkeypatch.setattr(replay, "stream_of", lambda index: 7)
    monkeypatch.setitem(globals(), "KERNEL", triton.jit(multiply_add))
    function = replay.replayed(lambda x: KERNEL[(1,)](x, 2))
    with compiling_for(card_named(90)), pytest.raises(RuntimeError, match=r"kernel\[grid\]"):
        for _ in range(2):
            function(torch.ones(3))


def test_a_release_that_removes_a_name_gets_the_plain_kernels(monkeypatch):
    hopper = importlib.import_module("triton.experimental.gluon.language.nvidia.hopper")
    monkeypatch.delattr(hopper, "warpgroup_mma")
    monkeypatch.setattr(compiler, "RELEASE", "99.0.0")
    monkeypatch.setattr(plan, "failures", {})
    with compiling_for(card_named(90)) as variants, pytest.warns(UserWarning, match="warpgroup_mma") as caught:
        op("gdn", impl="fused")(**draw("gdn"))
        stages = which_kernels("gdn", 64, 64, impl="fused").stages
    assert stages == {"prepare": "triton", "scans": "triton", "gradients": "gluon"}  # No backward has tried yet.
    assert len(caught) == 1
    assert [(x.name, x.src.fn.is_gluon()) for x in variants.values()] == [("head_prepare", False), ("scan", False)]
