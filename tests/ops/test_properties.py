"""Seeded draws of shapes, offsets, strides, gates and options."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.ops.cases import BOUNDS, IMPLS, LAYOUTS, RULES, SHARES, TOKENS, assert_close, draw, floats, op, results


def for_drawn(*strategies):
    """Sixteen draws of a test's arguments. Each may compile kernels, so they are spread over four tests."""

    def decorate(test):
        @pytest.mark.parametrize("number", range(4))
        def run(number):
            drawn = seed(number)(given(*strategies)(test))
            settings(
                max_examples=4,
                deadline=None,
                database=None,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            )(drawn)()

        return run

    return decorate


@st.composite
def calls(pick, packed=True):
    """A rule, its arguments and a chunk size. They are float32, so even sums that cancel have to agree."""
    rule, T = pick(st.sampled_from(RULES)), pick(st.integers(2, 140))
    shape = {"T": T, "H": pick(st.integers(1, 2)), "K": pick(st.integers(4, 80)), "V": pick(st.integers(1, 80))}
    if rule != "gla":
        shape["HV"] = shape["H"] * pick(st.integers(1, 2))
    if packed and pick(st.booleans()):
        shape["offsets"] = [0, *sorted(pick(st.lists(st.integers(0, T), min_size=1, max_size=4)))]
    else:
        shape["B"] = pick(st.integers(1, 2))
    options = {name: pick(st.booleans()) for name in ("raw", "state", "state_v_first")}
    if options["raw"] and rule != "gla":
        options["allow_neg_eigval"] = pick(st.booleans())
    if options["raw"] and rule == "kda":
        options["lower_bound"] = pick(st.sampled_from([None, -5.0]))
    gates, number = pick(st.sampled_from(["mild", "strong", "zero"])), pick(st.integers(0, 1000))
    x = draw(rule, dtype=torch.float32, gates=gates, seed=number, **shape, **options)
    layout = pick(st.sampled_from([torch.clone, *LAYOUTS.values()]))
    return (
        rule,
        x | {name: layout(y) for name, y in floats(x).items() if y.ndim > 1},
        pick(st.sampled_from([64, 32, 16])),
    )


def assert_agree(got, want):
    """In float32, except that a gate parameter of one or two heads is a single sum that may cancel."""
    bounds = {name: bound * (10 if name in ("dA_log", "ddt_bias") else 1) for name, bound in BOUNDS.items()}
    assert_close(got, want, SHARES[torch.float32], bounds)


@for_drawn(calls(), st.sampled_from(["chunk", "fused_recurrent"]))
def test_fused_agrees_with_reference(call, form):
    rule, x, chunk_size = call
    x |= {"chunk_size": chunk_size} if form == "chunk" else {}
    assert_agree(*(results(op(rule, form, impl=impl), x) for impl in IMPLS))


@for_drawn(calls(packed=False), st.sampled_from(IMPLS), st.floats(0, 1))
def test_two_calls_equal_one(call, impl, fraction):
    rule, x, chunk_size = call
    function, cut = op(rule, impl=impl, chunk_size=chunk_size), int(fraction * x["q"].shape[1])

    def in_two(**x):
        first, state = function(**x | {name: x[name][:, :cut] for name in TOKENS if name in x})
        second, state = function(
            **x | {name: x[name][:, cut:] for name in TOKENS if name in x} | {"initial_state": state}
        )
        return torch.cat([first, second], 1), state

    assert_agree(results(in_two, x), results(function, x))


@for_drawn(calls(), st.integers(1, 3))
def test_every_split_agrees_with_none(call, chunks):
    rule, x, chunk_size = call
    function = op(rule, impl="fused", chunk_size=chunk_size)
    assert_agree(*(results(function, x | {"split_size": size}) for size in (chunks * chunk_size, 0)))
