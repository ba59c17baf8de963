"""`disable_recompute=True` trades the backward's first stages for memory, and changes no result."""

import pytest
import torch

from tests.ops.cases import RULES, assert_matches, assert_same_bits, draw, floats, op, results
from tests.ops.conftest import choose_kernels, spy_on_launches
from tests.ops.test_compile import assert_compiles
from tests.ranks import LENGTHY

LAYOUTS = {
    "dense": ({"B": 2, "T": 70}, {}),
    "packed and split": ({"T": 140, "offsets": [0, 0, 130, 135]}, {"split_size": 64}),
}
QUICK = [("kda", "gluon", "packed and split"), ("gdn", "triton", "dense")]
CASES = [(rule, kernels, name) for rule in (*RULES, "product") for kernels in ("gluon", "triton") for name in LAYOUTS]


@pytest.mark.parametrize(
    ("rule", "kernels", "layout"), [pytest.param(*case, marks=[] if case in QUICK else LENGTHY) for case in CASES]
)
def test_the_results_keep_their_bits(rule, kernels, layout, monkeypatch):
    choose_kernels(kernels, monkeypatch)
    sizes, options = LAYOUTS[layout]
    x = draw(rule, H=1, **sizes)
    got = assert_matches(op(rule, impl="fused", disable_recompute=True, **options), x)
    assert_same_bits(got, results(op(rule, impl="fused", **options), x))


@pytest.mark.parametrize(
    ("rule", "kernels", "more", "skipped"),
    [("kda", "triton", 6, ["channel_prepare", "scan"]), ("kda", "wide", 3, ["scan"]), ("gdn", "triton", 3, ["scan"])],
)
def test_what_is_kept_and_what_is_skipped(rule, kernels, more, skipped, monkeypatch):
    choose_kernels(kernels, monkeypatch)
    x, kept, backward = draw(rule, T=64, H=1, K=128, V=128), {}, {}
    leaves = {name: y.requires_grad_() for name, y in floats(x).items()}
    for disabled in (False, True):
        sizes = kept[disabled] = []
        with torch.autograd.graph.saved_tensors_hooks(lambda y, sizes=sizes: sizes.append(y.nbytes) or y, lambda y: y):
            o = op(rule, impl="fused", disable_recompute=disabled)(**x)[0]
        launched = spy_on_launches(monkeypatch)
        torch.autograd.grad(o, leaves["v"], o)
        backward[disabled] = [name for name, _ in launched()]
    assert backward[False] == skipped + backward[True] and backward[True][0] == "scan_back"
    assert sum(kept[True]) - sum(kept[False]) == more * x["v"].nbytes


@pytest.mark.parametrize("rule", [pytest.param(rule, marks=LENGTHY) for rule in ("kda", "gdn", "channel_gla")])
def test_compiled_and_replayed(rule, replays):
    inputs = [draw(rule, T=T, H=1, offsets=[0, 37, T]) for T in (70, 130)]
    assert_compiles(function := op(rule, impl="fused", disable_recompute=True), inputs, graphs=2)
    first, _, third = (results(function, inputs[0]) for _ in range(3))
    assert replays
    assert_same_bits(third, first)
