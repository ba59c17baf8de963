"""Seeded draws of shapes, offsets, strides, gates and options."""

import random

import pytest
import torch

from tests.ops.cases import (
    BOUNDS,
    DELTA_RULES,
    IMPLS,
    LAYOUTS,
    RULES,
    SHARES,
    TOKENS,
    assert_close,
    draw,
    floats,
    op,
    results,
)

pytestmark = pytest.mark.parametrize("rule", RULES)


@pytest.fixture(params=range(4))
def rng(request):
    return random.Random(request.node.name)


def random_call(rule, rng, packed):
    """An op's arguments, in float32 so that rounding hides nothing."""
    T, H = rng.randint(65, 160), rng.randint(1, 2)
    shape = {"T": T, "H": H, "HV": H if rule not in DELTA_RULES else H * rng.randint(1, 2)}
    shape |= {"K": rng.randint(4, 80), "V": rng.randint(1, 80)}
    if packed:
        shape["offsets"] = [0, *sorted(rng.choices(range(T), k=rng.randint(0, 3))), T]
        shape["T"] += rng.choice([0, 9])
    else:
        shape["B"] = rng.randint(1, 2)
    options = {name: rng.random() < 0.5 for name in ("raw", "state", "state_v_first")}
    if options["raw"] and rule in ("kda", "gdn"):
        options["allow_neg_eigval"] = rng.random() < 0.5
    if options["raw"] and rule in ("kda", "gdn2"):
        options["lower_bound"] = rng.choice([None, -5.0])
    gates = rng.choice(["mild", "mild", "strong", "zero"])
    x = draw(rule, dtype=torch.float32, gates=gates, seed=rng.randrange(1000), **shape, **options)
    return x | {name: rng.choice([torch.clone, *LAYOUTS.values()])(y) for name, y in floats(x).items() if y.ndim > 1}


def assert_agree(got, want):
    """A gate parameter of one or two heads is a single sum that may cancel, so it gets more room."""
    bounds = {name: bound * (10 if name in ("dA_log", "ddt_bias") else 1) for name, bound in BOUNDS.items()}
    assert_close(got, want, SHARES[torch.float32], bounds)


def test_fused_agrees_with_reference(rule, rng):
    x = random_call(rule, rng, packed=rng.random() < 0.5)
    form, options = rng.choice([("fused_recurrent", {}), *(("chunk", {"chunk_size": size}) for size in (16, 32, 64))])
    assert_agree(*(results(op(rule, form, impl=impl, **options), x) for impl in IMPLS))


def test_two_calls_equal_one(rule, rng):
    x = random_call(rule, rng, packed=False)
    function, cut = op(rule, impl=rng.choice([*IMPLS, "fused"])), rng.randint(0, x["q"].shape[1])

    def in_two(**x):
        first, state = function(**x | {name: x[name][:, :cut] for name in TOKENS if name in x})
        rest = {name: x[name][:, cut:] for name in TOKENS if name in x}
        second, state = function(**x | rest | {"initial_state": state})
        return torch.cat([first, second], 1), state

    assert_agree(results(in_two, x), results(function, x))


def test_every_split_agrees_with_none(rule, rng):
    x, chunk_size = random_call(rule, rng, packed=rng.random() < 0.5), rng.choice([16, 32, 64])
    function = op(rule, impl="fused", chunk_size=chunk_size)
    sizes = range(chunk_size, x["q"].shape[1], chunk_size)
    whole = results(function, x | {"split_size": 0})
    for size in sizes if torch.cuda.is_available() else [rng.choice(sizes)]:  # The interpreter has time for one.
        assert_agree(results(function, x | {"split_size": size}), whole)
