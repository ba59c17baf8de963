"""`disable_recompute=True` trades the backward's first stages for memory, and so does checkpointing, for nothing."""

import functools

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from tests.ops.cases import RULES, assert_matches, assert_same_bits, draw, floats, op, results, upstream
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


def save_every_op():
    return create_selective_checkpoint_contexts(
        lambda _, function, *args, **kwargs: (
            CheckpointPolicy.MUST_SAVE if "fla." in str(function) else CheckpointPolicy.PREFER_RECOMPUTE
        )
    )


WAYS = {
    "plain": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "selective": functools.partial(checkpoint, use_reentrant=False, context_fn=save_every_op),
    "nested": functools.partial(checkpoint, functools.partial(checkpoint, use_reentrant=False), use_reentrant=False),
}


@pytest.mark.parametrize(
    ("rule", "kernels", "way"),
    [("kda", "triton", way) for way in WAYS]
    + [("gdn", "fused", "plain"), pytest.param("kda", "fused", "plain", marks=LENGTHY)],
)
def test_a_checkpointed_call_finds_nothing_a_third_time(rule, kernels, way, monkeypatch):
    choose_kernels(kernels, monkeypatch)
    x, function = draw(rule, T=70, H=1, state=False), op(rule, impl="fused", output_final_state=False)
    want, leaves = results(function, x), [y.requires_grad_() for y in x.values()]
    o = WAYS[way](lambda *given: function(**dict(zip(x, given, strict=True)))[0].clone(), *leaves)
    launched = spy_on_launches(monkeypatch)
    o.backward(upstream(o, 0))
    assert_same_bits({"o": o} | {f"d{name}": y.grad for name, y in x.items()}, want)
    scans = [name for name, _ in launched() if name == "scan" or name.endswith("_forward")]
    assert len(scans) == (way != "selective")
