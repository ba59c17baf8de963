"""The recurrent ops and the naive functions."""

import itertools

import pytest
import torch

from fla.ops import gated_delta_rule, kda, simple_gla
from tests.ops import oracle
from tests.ops.cases import (
    DELTA_RULES,
    IMPLS,
    RULES,
    assert_close,
    assert_matches,
    draw,
    error,
    expected,
    op,
    results,
    widen,
)

every_rule, every_impl = pytest.mark.parametrize("rule", RULES), pytest.mark.parametrize("impl", IMPLS)
LAYOUTS = [{"B": 3, "T": 2}, {"T": 9, "offsets": [0, 3, 4, 8], "state_v_first": True}]


@every_rule
@every_impl
@pytest.mark.parametrize("gates", ["mild", "strong", "zero"])
@pytest.mark.parametrize("layout", LAYOUTS, ids=["dense", "packed"])
def test_forward_keeps_float32(rule, impl, gates, layout):
    x = draw(
        rule, HV=2 if rule not in DELTA_RULES else 4, K=128, V=80, dtype=torch.float32, gates=gates, raw=True, **layout
    )
    for got, want in zip(op(rule, "fused_recurrent", impl=impl)(**x), oracle.recurrence(**widen(x)), strict=True):
        assert error(got, want) < 2e-6


@pytest.mark.parametrize(("rule", "options"), [("kda", {}), ("kda", {"lower_bound": -5.0}), ("gdn", {})])
@every_impl
def test_gradients_through_the_activations(rule, impl, options):
    x = draw(rule, T=20, HV=8, raw=True, allow_neg_eigval=bool(options), **options)
    assert_matches(op(rule, "fused_recurrent", impl=impl), x)


@every_impl
@pytest.mark.parametrize("raw", [False, True])
def test_gk_adds_an_ungated_decay(impl, raw):
    def with_gk(g, gk, A_log=None, dt_bias=None, use_gate_in_kernel=False, **x):
        return oracle.recurrence(g=(oracle.gate(g[..., None], A_log, dt_bias) if raw else g[..., None]) + gk, **x)

    x = draw("gdn", T=20, dtype=torch.float32, raw=raw) | {"gk": draw("kda", T=20)["g"]}
    want = results(with_gk, widen(x))
    got = results(op("gdn", "fused_recurrent", impl=impl), x)
    assert error(got.pop("dgk"), want.pop("dgk")) < 2e-4
    assert_close(got, want, share=0.01)


@every_impl
def test_missing_g_and_beta_are_0_and_1(impl):
    x = draw("gdn", T=20, gates="zero")
    want = expected(x | {"beta": torch.ones_like(x["beta"])})
    del x["g"], x["beta"], want["dg"], want["dbeta"]
    function = op("gdn", "fused_recurrent", impl=impl, use_gate_in_kernel=True, use_beta_sigmoid_in_kernel=True)
    assert_close(results(function, x), want)


@every_impl
@pytest.mark.parametrize("offsets", [None, [0, 5, 5, 17]])
def test_reverse(impl, offsets):
    spans = itertools.pairwise([0, 20] if offsets is None else [*offsets, 20])
    order = [t for start, end in spans for t in reversed(range(start, end))]

    def backwards(q, k, v, g, **x):
        o, state = oracle.recurrence(q[:, order], k[:, order], v[:, order], g[:, order], **x)
        return o[:, order], state

    x = draw("gla", T=20, offsets=offsets)
    assert_close(results(op("gla", "fused_recurrent", impl=impl, reverse=True), x), results(backwards, widen(x)))


def pooled(rule, layout):
    """Three sequences, the second of them padding, on a pool of five slots with gaps between them."""
    x = draw(rule, V=48, **layout)
    pool = torch.randn(5, 2, *x["initial_state"].shape[1:]).to(x["initial_state"])[:, 0]
    return x | {"initial_state": pool, "state_indices": torch.tensor([4, -1, 0], device=pool.device)}


def pooled_recurrence(initial_state, state_indices, **x):
    o, state = oracle.recurrence(initial_state=initial_state[state_indices], **x)
    real = (state_indices >= 0)[:, None, None, None]
    return o * (real if "cu_seqlens" not in x else torch.arange(9, device=o.device)[:, None, None] != 3), state * real


@every_rule
@every_impl
@pytest.mark.parametrize("layout", LAYOUTS, ids=["dense", "packed"])
def test_state_indices(rule, impl, layout):
    x, function = pooled(rule, layout), op(rule, "fused_recurrent", impl=impl)
    want, pool = results(pooled_recurrence, widen(x)), x["initial_state"].clone()
    assert_close(results(function, x), want)
    o, state = function(**x)
    assert_close({"o": o, "state": state}, {name: want[name] for name in ("o", "state")})
    assert torch.equal(x["initial_state"], pool) and not state[1].any()

    in_place, returned = function(**x, inplace_final_state=True, output_final_state=False)
    assert returned is x["initial_state"] and torch.equal(in_place, o)
    assert torch.equal(returned[[4, 0]], state[[0, 2]]) and torch.equal(returned[1:4], pool[1:4])


@every_rule
@every_impl
def test_in_place_without_indices(rule, impl):
    x, function = draw(rule, **LAYOUTS[0]), op(rule, "fused_recurrent", impl=impl)
    want, version = function(**x), x["initial_state"]._version
    got = function(**x, inplace_final_state=True)
    assert got[1] is x["initial_state"] and all(map(torch.equal, got, want))
    assert x["initial_state"]._version > version, "autograd must learn of the write"


@pytest.mark.parametrize(
    ("rule", "function", "order"),
    [
        ("kda", kda.naive_recurrent_kda, "q k v g beta"),
        ("kda", kda.naive_chunk_kda, "q k v g beta"),
        ("gdn", gated_delta_rule.naive_recurrent_gated_delta_rule, "q k v beta g"),
        ("gdn", gated_delta_rule.naive_chunk_gated_delta_rule, "q k v g beta"),
        ("gla", simple_gla.naive_recurrent_simple_gla, "q k v g"),
    ],
)
def test_naive(rule, function, order):
    def by_position(initial_state, **x):
        return function(*(x[name] for name in order.split()), initial_state=initial_state, output_final_state=True)

    assert_matches(by_position, draw(rule, B=2, T=70, dtype=torch.float32))
