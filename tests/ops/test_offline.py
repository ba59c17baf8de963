"""The kernels through the real compiler, which needs no GPU but a process of its own, outside the interpreter.

A test that takes `release` runs on each folder of `--triton`, or else on the installed Triton.
"""

import os
import re
from pathlib import Path

import pytest
import torch

from tests.ops.cases import RULES
from tests.ops.conftest import python
from tests.ops.test_fused import FUSED

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="compiles on the CPU")
CARDS = [80, 89, 90, 100, 120]
GLUON_KERNELS = {"channel_prepare", "head_prepare", "scan", "scan_back", "channel_grads", "head_grads"}


def pytest_generate_tests(metafunc):
    if "release" in metafunc.fixturenames:
        folders = [Path(folder).absolute() for folder in metafunc.config.getoption("--triton") or ()]
        assert all((folder / "triton").is_dir() for folder in folders), f"not all of {folders} hold a Triton"
        paths = {x.name: os.pathsep.join([str(x), os.environ.get("PYTHONPATH", "")]) for x in folders}
        releases = {name: {"PYTHONPATH": path} for name, path in paths.items()} or {"installed": {}}
        metafunc.parametrize("release", releases.values(), ids=releases)


def compile_for(card, rules, *flags, **env):
    """Fails if a kernel does not fit the card, spills too much, or warns."""
    done = python("-W", "error::UserWarning", "-m", "tests.ops.offline", card, *rules, *flags, **env)
    assert done.returncode == 0 and "_back" in done.stdout, done.stdout + done.stderr[-2000:]
    return done.stdout


def gluon_kernels(card, *flags, **env):
    lines = [line.split() for line in compile_for(card, RULES[:2], *flags, FLA_GLUON="1", **env).splitlines()]
    return {words[2] for words in lines if words[1] == "gluon"}


def test_the_gluon_kernels_compile(release):
    """For both kinds of product, in relay, wide and split. Heads of 16 leave dead code, on which some releases fail."""
    assert gluon_kernels(90, "--split-size", 0, "--narrow", **release) == GLUON_KERNELS
    wide = compile_for(90, ["kda"], "--split-size", 0, "--activated", FLA_GLUON="1", **release)
    assert re.search("gluon scan_back +8 warps", wide)  # With float32 gates it takes all the shared memory there is.
    assert "gluon head_grads" in compile_for(89, ["gdn"], "--K", 16, "--V", 16, FLA_GLUON="1", **release)


def test_the_fused_kernels_compile(release):
    found = gluon_kernels(90, "--split-size", 0, "--fused", **release)
    assert found == {"channel_prepare", "prepare_run_ups", "run_up", *FUSED["gdn"], *FUSED["kda"]}


def test_what_we_assume_of_triton(release, tmp_path):
    files = "tests/ops/assumptions.py", "tests/test_private_names.py::test_triton_has_it"
    env = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **release}
    done = python("-m", "pytest", "-p", "no:cacheprovider", *files, **env)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]


@pytest.mark.parametrize(
    ("card", "flags"), [(80, ()), (89, ()), (100, ()), (120, ("--K", 96, "--V", 192, "--dtype", "float16"))]
)
def test_the_gluon_kernels_fit_other_cards(card, flags):
    assert gluon_kernels(card, "--split-size", 0, *flags) == GLUON_KERNELS


@pytest.mark.slow
def test_the_other_rules_with_a_decay_for_each_channel_fit(release):
    for card, dtype in (89, "float16"), (90, "bfloat16"):
        found = compile_for(card, ["gdn2", "channel_gla"], "--dtype", dtype, FLA_GLUON="1", **release)
        assert found.count("gluon channel_grads") == 2


@pytest.mark.slow
@pytest.mark.parametrize(("card", "K"), [(89, 128), (90, 128), (90, 256)])
def test_a_forward_that_saves_all_fits(card, K, release):
    assert "scan" in gluon_kernels(card, "--split-size", 0, "--K", K, "--disable-recompute", **release)


@pytest.mark.slow
def test_the_widest_scans_fit_the_smallest_card():
    assert "gluon scan_back" in compile_for(120, ["gdn"], "--split-size", 0, "--K", 256, "--V", 512, FLA_GLUON="1")


@pytest.mark.parametrize(("card", "rule"), [(80, "gdn"), (89, "kda"), (100, "gdn"), (120, "kda")])
def test_the_plain_kernels_spill_little(card, rule):
    """The slow tests below have every rule on every card, the modules, and other sizes and dtypes."""
    compile_for(card, [rule], "--split-size", 0, FLA_GLUON="0")


@pytest.mark.slow
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "tf32"])
@pytest.mark.parametrize(("K", "V"), [(64, 512), (128, 128), (128, 512), (256, 512)])
def test_every_configuration_fits(card, dtype, K, V):
    flags = "--K", K, "--V", V, "--dtype", dtype
    if card not in (90, 100) and K > 128 and "32" in dtype:
        assert "K up to 128" in python("-m", "tests.ops.offline", card, *RULES, *flags).stderr
    else:
        for setting in "01" if "16" in dtype else "1":
            compile_for(card, RULES, *flags, FLA_GLUON=setting)


@pytest.mark.slow
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_modules_fit(card, dtype):
    compile_for(card, ["modules"], "--dtype", dtype)
