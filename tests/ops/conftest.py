import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import filelock
import pytest
import torch

from fla.ops import fusing, widening
from fla.ops.checks import Common, activated, check_inputs
from fla.ops.inputs import Impl, Tensors
from fla.ops.which import RULES
from fla.ops.widening import wide_scans_pay
from fla.runtime import card
from tests.ops.cases import DEVICE, IMPLS, op

PAYS = {name: getattr(fusing, name) for name in ("backward_pays", "forward_pays")}
SAMPLED = ("test_chunk.py", "test_compile.py", "test_hard_layouts.py", "test_hard_numbers.py", "test_properties.py")
LENGTHY = ("test_opcheck_the_other_ops", "test_compile_the_other_forms_fully_dynamic")
RARER = ("channel_gla", "gdn2")
ALWAYS = ("test_matches", "test_fused_activations_and_grouped_heads")
# Cases whose kernels another case of the same test runs too
REPEATED = {
    "test_fused_activations_and_grouped_heads": {"gates": "zero", "impl": "fused"},
    "test_split": {"split_size": 128},
    "test_compile_with_a_dynamic_length": {"packed": False, "impl": "fused"},
}


def is_quick(item, case):
    """Whether `make test` has this case without a GPU. The interpreter is too slow for all of them."""
    if case.get("rule") in RARER:
        if item.originalname == "test_every_level_and_a_short_chunk":
            return case["kernels"] == "gluon"
        return item.originalname in ("test_matches", "test_forward_keeps_float32") and case["gates"] == "mild"
    if (repeated := REPEATED.get(item.originalname)) and all(case.get(key) == x for key, x in repeated.items()):
        return False
    if item.path.name not in SAMPLED or item.originalname in ALWAYS:
        return True
    form, impl = case.get("function", ("chunk", case.get("impl")))
    usual = (case.get("rule", "kda"), form, case.get("rng", 0)) == ("kda", "chunk", 0)
    return impl == "reference" or (usual and item.originalname not in LENGTHY)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if hasattr(item, "callspec") and not torch.cuda.is_available() and not is_quick(item, item.callspec.params):
            item.add_marker(pytest.mark.slow)


def python(*args, **env):
    if "TRITON_OVERRIDE_ARCH" in os.environ:
        pytest.skip("--card does not reach another process")
    command, root = [sys.executable, *map(str, args)], Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, env=os.environ | env, capture_output=True, text=True)


def checked(rule, given, impl="fused"):
    """The tensors, the rule and the options that a public op makes of what `draw` gives."""
    tensors = {"beta" if name == "b" else name: y for name, y in given.items() if torch.is_tensor(y)}
    rule = activated(RULES[rule], **{name: y for name, y in given.items() if not torch.is_tensor(y)})
    x, options = check_inputs(Tensors(**tensors), rule, Common(output_final_state=True), Impl(impl))
    return x, rule, options


def choose_kernels(language, monkeypatch):
    """Run "gluon", "wide" or "fused" kernels wherever they can, "portable" as for sm_89, or "triton" alone."""
    from fla.ops.kernels import INTERPRETED, plan
    from fla.runtime.replay import forget_recordings

    if language != "triton" and INTERPRETED:
        from tests.ops import gluon_stand_in

        monkeypatch.setattr(plan, "load_gluon", gluon_stand_in.load_gluon)
    if language in ("wide", "fused") and card.card_of(DEVICE).capability != 90:
        pytest.skip("only Hopper has wide scans and fused kernels")
    for name, pays in PAYS.items():
        monkeypatch.setattr(fusing, name, (lambda *args: True) if language == "fused" else pays)
    monkeypatch.setattr(widening, "wide_scans_pay", (lambda *args: True) if language == "wide" else wide_scans_pay)
    monkeypatch.setattr(plan, "gluon_setting", lambda: "portable" if language == "portable" else "1")
    monkeypatch.setattr(plan, "switched_off", lambda: "a test chose plain Triton" if language == "triton" else None)
    monkeypatch.setattr(plan, "failures", {})
    forget_recordings()


def spy_on_launches(monkeypatch):
    """Returns a function that lists the chunked kernels launched since, with their warps."""
    from fla.ops.kernels import fused, stages
    from fla.runtime.replay import forget_recordings

    forget_recordings()  # A replay would pass the spy by.
    monkeypatch.setattr(stages, "launch", spy := mock.Mock(wraps=stages.launch))
    monkeypatch.setattr(fused, "launch", spy)
    return lambda: [(call.args[0].fn.__name__, call.kwargs.get("num_warps", 4)) for call in spy.call_args_list]


@pytest.fixture(autouse=True)
def chosen_kernels(request, monkeypatch):
    if language := request.config.getoption("--kernels"):
        choose_kernels(language, monkeypatch)


@pytest.fixture(autouse=True)
def poisoned_memory():
    """Every new tensor starts as NaN, so an element that no kernel writes fails its test."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@pytest.fixture(params=[(form, impl) for form in ("chunk", "fused_recurrent") for impl in IMPLS], ids="-".join)
def function(request, rule):
    """The rule's chunked and recurrent op, fused and reference."""
    return op(rule, request.param[0], impl=request.param[1])


@pytest.fixture
def alone_on_the_gpu(tmp_path_factory):
    """Tests that need tens of gigabytes take turns."""
    if torch.cuda.get_device_properties(0).total_memory < 75 * 2**30:
        pytest.skip("needs 80 GB of GPU memory")
    with filelock.FileLock(tmp_path_factory.getbasetemp().parent / "gpu.lock"):
        yield
        torch.cuda.empty_cache()
