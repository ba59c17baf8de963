"""python -m fla.check"""

import ast
import functools
import sys
from pathlib import Path

import pytest
import torch

import fla
from fla import check, requirements
from fla.check import __main__ as command
from fla.check import decoding, modules, ops, trial
from fla.modules.backend import kernels
from tests.ops.cases import BOUNDS, SHARES
from tests.ops.conftest import python

SMALL = [
    ops.Shape("First", "gdn", 1, 2, 64, 64, packed=True, as_layer=True),
    ops.Shape("Second", "kda", 2, 2, 64, 64, lower_bound=-5.0),
]
LAUNCH_ALL = """
from tests.ops.offline import card_named, compiling_for, mock, torch, triton
from fla.check.__main__ import CASES

def record(kernel, *args, **config):
    print(f"{kernel.fn.__module__}.{kernel.fn.__name__}", config.get("num_warps"))

cpu = torch.device("cpu")
with compiling_for(card_named(90, 132)), mock.patch.object(triton.JITFunction, "run", record):
    for case in CASES:
        assert case.obstacle(cpu, "fused") is None, case
        case.trial(cpu, "fused").run()
"""


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.setattr(command, "CASES", SMALL)
    return lambda *argv: (command.main(list(argv)), capsys.readouterr().out)


def every_kernel():
    package = Path(fla.__file__).parent
    for path in package.glob("**/*.py"):
        for node in ast.parse(path.read_text()).body:
            if any(ast.unparse(x).startswith("kernel(") for x in getattr(node, "decorator_list", ())):
                yield ".".join([*path.relative_to(package.parent).with_suffix("").parts, node.name])


def test_the_cases_launch_every_kernel_on_an_h100():
    done = python("-c", LAUNCH_ALL, FLA_GLUON="1")
    assert done.returncode == 0, done.stderr
    launches = {tuple(line.split()) for line in done.stdout.splitlines()}
    assert {name for name, _ in launches} == set(every_kernel())
    for scan in "scan.scan", "scan_back.scan_back":  # Wide, and narrow
        assert {warps for name, warps in launches if name == f"fla.ops.kernels.gluon.{scan}"} == {"8", "None"}


@pytest.mark.slow
def test_the_command():
    done = python("-m", "fla.check", TRITON_INTERPRET="0")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[20/20]" in done.stdout and done.stdout.count("backward  dq") >= 15


def test_it_reports_versions_kernels_and_errors(run, device):
    status, printed = run()
    assert status == 0 and printed.endswith("2 of 2 cases are right.\n"), printed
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
    monkeypatch.setitem(ops.CHUNKED, "gdn", functools.partial(fault, ops.CHUNKED["gdn"]))
    status, printed = run()
    first, second = printed.split("[2/2]")
    assert status == 1 and message in first and "  right" in second and "1 of 2 cases FAILED" in second
    assert "  kernels   " in first


@pytest.mark.gpu
def test_a_replay_that_changes_a_bit_fails(run, monkeypatch):
    op, scales = ops.CHUNKED["kda"], iter([0.125, 0.125, 0.1255])
    monkeypatch.setitem(ops.CHUNKED, "kda", lambda **x: op(**x, scale=next(scales)))
    status, printed = run()
    assert status == 1 and "WRONG: repeated calls differ in o" in printed


def test_the_bounds_are_the_tests():
    assert BOUNDS.items() <= ops.BOUNDS.items() and ops.SHARES.items() <= SHARES.items()


def test_cases_are_chosen_by_number(run, capsys):
    status, printed = run("2")
    assert status == 0 and "[2/2]" in printed and "[1/2]" not in printed
    with pytest.raises(SystemExit):
        run("0")
    assert "numbered 1 to 2, got 0" in capsys.readouterr().err


def test_beside_an_old_transformers_decoding_is_not_checked(run, monkeypatch):
    monkeypatch.setattr(command, "CASES", [SMALL[1], decoding.Decoding()])
    monkeypatch.setitem(requirements.OLDEST, "transformers", "99")
    status, printed = run()
    assert status == 0 and "not checked: fla.models needs transformers 99" in printed
    assert printed.endswith("1 of 1 cases are right. 1 could not be checked here.\n")


@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_a_long_rows_reference_is_right_in_parts(rule, device, monkeypatch):
    monkeypatch.setattr(ops, "LONG_OFFSETS", (0, 7, 70))
    case = ops.Shape("Long", rule, 8, 16, 16, 16, long=True, as_layer=True)
    assert trial.judge(case.trial(device, "reference")) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "launcher", "result"),
    [(modules.Modules(), "embed_backward", "embedding dweight"), (decoding.Decoding(), "attention_step", "logits")],
    ids=["modules", "decoding"],
)
def test_a_skewed_kernel_of_a_module_fails(case, launcher, result, device, monkeypatch):
    if device.type == "cpu":  # The interpreter takes seconds for a step.
        monkeypatch.setattr(decoding, "PROMPT", 20)
        monkeypatch.setattr(decoding, "NEW", 3)
        monkeypatch.setitem(kernels().attention_step.__globals__, "MOST_SHARES", 2)
    assert trial.judge(case.trial(device, "fused")._replace(calls=1)) == []
    launch = getattr(kernels(), launcher)
    monkeypatch.setattr(kernels(), launcher, lambda *args: 0.8 * launch(*args))
    (wrong,) = trial.judge(case.trial(device, "fused")._replace(calls=1))
    assert wrong.startswith(f"{result} is off by")


def test_it_says_if_the_kernels_fail_to_import(monkeypatch):
    monkeypatch.delattr(fla.ops, "kernels", raising=False)
    monkeypatch.setitem(sys.modules, "fla.ops.kernels", None)
    assert "The kernels failed to import" in " ".join(check.describe(torch.device("cpu")))
