"""python -m fla.check"""

import functools
import sys

import pytest
import torch

import fla
from fla import check
from tests.ops.cases import BOUNDS
from tests.ops.conftest import python

SMALL = [
    check.Shape("First", "gdn", 1, 2, 64, 64, packed=True, as_layer=True),
    check.Shape("Second", "kda", 2, 2, 64, 64, lower_bound=-5.0),
]


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.setattr(check, "SHAPES", SMALL)
    return lambda: (check.main([]), capsys.readouterr().out)


@pytest.mark.slow
def test_the_command():
    done = python("-m", "fla.check", TRITON_INTERPRET="0")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[7/7]" in done.stdout and done.stdout.count("backward  dq") == 7


def test_it_reports_versions_kernels_and_errors(run, device):
    status, printed = run()
    assert status == 0 and printed.endswith("All 2 shapes are right.\n"), printed
    assert f"fla-delta {fla.__version__}" in printed and f"torch {torch.__version__}" in printed
    assert (torch.cuda.get_device_name() if device.type == "cuda" else "No GPU") in printed
    assert "[2/2] Second" in printed and f"kernels   {fla.ops.which_kernels('kda', 64, 64)}" in printed
    assert printed.count("forward   o ") == printed.count("backward  dq ") == 2


def skew_output(op, **x):
    o, state = op(**x)
    return o + 0.01 * o.detach(), state


def spoil_gradient(op, **x):
    x["k"].register_hook(lambda grad: grad * torch.nan)
    return op(**x)


def crash(op, **x):
    raise RuntimeError("ptxas failed")


@pytest.mark.parametrize(
    ("fault", "message"),
    [(skew_output, "WRONG: o is off by 1."), (spoil_gradient, "WRONG: dk is off by nan"), (crash, "ptxas failed")],
)
def test_a_fault_fails_its_shape_and_the_rest_are_checked(fault, message, run, monkeypatch):
    monkeypatch.setitem(check.CHUNKED, "gdn", functools.partial(fault, check.CHUNKED["gdn"]))
    status, printed = run()
    first, second = printed.split("[2/2]")
    assert status == 1 and message in first and "  right" in second and "1 of 2 shapes FAILED" in second
    assert "  kernels   " in first


@pytest.mark.gpu
def test_a_replay_that_changes_a_bit_fails(run, monkeypatch):
    op, scales = check.CHUNKED["kda"], iter([0.125, 0.125, 0.1255])
    monkeypatch.setitem(check.CHUNKED, "kda", lambda **x: op(**x, scale=next(scales)))
    status, printed = run()
    assert status == 1 and "WRONG: repeated calls differ in o" in printed


def test_the_bounds_are_the_tests():
    checked = BOUNDS.keys() - {"db", "dw"}  # GDN-2's
    assert {name: check.BOUNDS[name] for name in checked} == {name: BOUNDS[name] for name in checked}


def test_it_says_if_the_kernels_fail_to_import(monkeypatch):
    monkeypatch.delattr(fla.ops, "kernels", raising=False)
    monkeypatch.setitem(sys.modules, "fla.ops.kernels", None)
    assert "The kernels failed to import" in " ".join(check.describe(torch.device("cpu")))
