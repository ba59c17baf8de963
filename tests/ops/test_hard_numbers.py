"""Values that break chunked algorithms."""

import pytest
import torch

from fla.ops.reference import stages as reference
from tests.ops.cases import (
    BOUNDS,
    BY_CHANNEL,
    DELTA_RULES,
    RULES,
    assert_close,
    assert_matches,
    draw,
    error,
    expected,
    op,
    results,
)

every_rule, delta_rules = pytest.mark.parametrize("rule", RULES), pytest.mark.parametrize("rule", DELTA_RULES)


def repeated_keys(rule):
    x = draw(rule, gates="zero", state=False, scale=1.0)
    x |= {name: torch.ones_like(x[name]) for name in ("beta", "b", "w") if name in x}
    return x | {"q": torch.full_like(x["q"], 1 / 8), "k": torch.full_like(x["k"], 1 / 8)}


def ill_conditioned_bounds(rule, x, want, monkeypatch):
    """The usual bounds, or twice the error of the torch form with its operands rounded to bfloat16."""
    with monkeypatch.context() as patch:
        patch.setattr(reference, "dot", lambda a, b: a.bfloat16().float() @ b.bfloat16().float())
        rounded = results(op(rule, impl="reference"), x)
    return {name: max(BOUNDS[name], 2 * error(rounded[name], want[name])) for name in want}


@delta_rules
def test_repeated_keys_return_the_values(rule, function, monkeypatch):
    x = repeated_keys(rule)
    assert error(function(**x)[0], x["v"]) < ill_conditioned_bounds(rule, x, expected(x), monkeypatch)["o"]
    assert error(function(**x | {name: x[name].float() for name in "qkv"})[0], x["v"]) < 1e-5


@delta_rules
def test_nearly_repeated_keys(rule, function, monkeypatch):
    x = repeated_keys(rule)
    k = x["k"].float() + 0.01 * draw(rule, seed=1)["v"]
    x["k"] = (k / k.norm(dim=-1, keepdim=True)).bfloat16()
    want = expected(x)
    assert_close(results(function, x), want, bounds=ill_conditioned_bounds(rule, x, want, monkeypatch))


@every_rule
@pytest.mark.parametrize("g", [-5, -20])
def test_strong_decay(rule, function, g):
    x = draw(rule)
    assert_matches(function, x | {"g": torch.full_like(x["g"], g)})


@pytest.mark.parametrize("rule", BY_CHANNEL)
def test_strong_and_weak_channels(rule, function):
    x = draw(rule)
    x["g"][..., ::2], x["g"][..., 1::2] = -20, -0.01
    assert_matches(function, x)


@every_rule
def test_infinite_decay_resets_the_state(rule, function):
    x = draw(rule)
    x["g"][:, [3, 4, 5, 64, 100]] = -torch.inf
    assert_matches(function, x)


@every_rule
def test_slight_growth(rule, function):
    x = draw(rule, T=70)
    assert_matches(function, x | {"g": x["g"] / 10 + 0.02})


@every_rule
def test_gate_gradient_is_not_swamped(rule, function):
    x = draw(rule, state=False)
    dg = assert_matches(function, x | {"g": torch.full_like(x["g"], -5)})["dg"]
    assert dg[:, 0].abs().max() < 1e-3 * dg.abs().mean()


@delta_rules
def test_beta_at_its_ends(rule, function):
    x = draw(rule)
    for seed, name in enumerate(["b", "w"] if rule == "gdn2" else ["beta"]):
        x[name] = torch.randint(3, x[name].shape, generator=torch.Generator().manual_seed(seed)).to(x[name])
    assert_matches(function, x)


@every_rule
@pytest.mark.parametrize("every", [1, 2])
def test_zero_gates(rule, function, every):
    x = draw(rule)
    x["g"][:, ::every] = 0
    assert_matches(function, x)


@pytest.mark.parametrize(("rule", "options"), [("kda", {}), ("kda", {"lower_bound": -5.0}), ("gdn", {})])
def test_gate_activation_does_not_overflow(rule, function, options):
    x = draw(rule, raw=True, **options)
    x["g"] = 30 * (torch.randint(3, x["g"].shape, generator=torch.Generator().manual_seed(0)) - 1).to(x["g"])
    x["A_log"][0], x["dt_bias"][:] = 100, 0
    got = results(function, x)
    assert [name for name, y in got.items() if not y.isfinite().all()] == []
    assert error(got["o"], expected(x)["o"]) < BOUNDS["o"]


@every_rule
def test_nan_in_the_gate_is_not_hidden(rule, function):
    x = draw(rule, T=70)
    x["g"][0, 10, 0] = torch.nan
    o, state = function(**x)
    assert o[0, 10:, 0].isnan().all() and state[0, 0].isnan().any()
    assert o[0, :, 1].isfinite().all()


@every_rule
@pytest.mark.parametrize("cut", [5, 21, 40])
def test_later_tokens_leave_earlier_bits_alone(rule, function, cut):
    x, other = draw(rule, T=64), draw(rule, T=64, gates="strong", seed=1)
    x["g"] = -5 * torch.rand(x["g"].shape, generator=torch.Generator().manual_seed(0)).to(x["g"])
    changed = {n: torch.cat([x[n][:, :cut], other[n][:, cut:]], 1) for n in x if n != "initial_state"}
    assert torch.equal(function(**x)[0][:, :cut], function(**x | changed)[0][:, :cut])


@every_rule
@pytest.mark.parametrize("scale", [1, 0])
def test_integer_scale(rule, function, scale):
    assert_matches(function, draw(rule, T=20, scale=scale))


@delta_rules
def test_l2norm_of_tiny_and_zero_vectors(rule, function):
    x = draw(rule, T=70, use_qk_l2norm_in_kernel=True)
    x["q"], x["k"] = x["q"] * 1e-3, x["k"] * 1e-3
    x["q"][:, 7], x["k"][:, 9] = 0, 0
    assert_matches(function, x)
