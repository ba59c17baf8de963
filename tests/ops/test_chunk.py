"""The chunked ops against the float64 recurrence."""

import itertools

import pytest
import torch

from tests.ops import oracle
from tests.ops.cases import (
    BOUNDS,
    DELTA_RULES,
    IMPLS,
    RULES,
    TOKENS,
    assert_close,
    assert_matches,
    assert_same_bits,
    draw,
    error,
    expected,
    op,
    results,
    widen,
)

every_rule, every_impl = pytest.mark.parametrize("rule", RULES), pytest.mark.parametrize("impl", IMPLS)
delta_rules = pytest.mark.parametrize("rule", DELTA_RULES)
GATES = ("mild", "strong", "zero")


@every_rule
@every_impl
@pytest.mark.parametrize("gates", GATES)
@pytest.mark.parametrize("layout", [{"B": 2}, {"offsets": [0, 37, 130]}], ids=["dense", "packed"])
def test_matches(rule, impl, gates, layout):
    assert_matches(op(rule, impl=impl), draw(rule, gates=gates, **layout))


@delta_rules
@every_impl
@pytest.mark.parametrize("gates", GATES)
@pytest.mark.parametrize("layout", [{}, {"offsets": [0, 37, 70]}], ids=["dense", "packed"])
def test_fused_activations_and_grouped_heads(rule, impl, gates, layout):
    """dA_log is a sum that cancels, so it is judged over many heads."""
    assert_matches(op(rule, impl=impl), draw(rule, T=70, HV=8, gates=gates, raw=True, **layout))


@pytest.mark.gpu
@every_rule
@pytest.mark.parametrize("gates", GATES)
@pytest.mark.parametrize("layout", [{"B": 5, "T": 600}, {"T": 1500, "offsets": [0, 1, 64, 700, 1111, 1500]}])
def test_real_sizes(rule, gates, layout):
    assert_matches(op(rule), draw(rule, H=16, K=128, V=128, gates=gates, raw=True, **layout))


@every_rule
@every_impl
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("gates", GATES[:2])
def test_dtypes(rule, impl, dtype, gates):
    x = draw(rule, dtype=dtype, gates=gates)
    got = assert_matches(op(rule, impl=impl), x)
    assert (got["o"].dtype, got["state"].dtype) == (dtype, torch.float32)
    assert all(got[f"d{name}"].dtype == x[name].dtype for name in ("q", "k", "v", "g", "initial_state"))


@every_rule
@pytest.mark.parametrize("gates", GATES)
def test_reference_in_float64_has_no_size_limit(rule, gates):
    x = draw(rule, T=70, K=260, V=520, dtype=torch.float64, gates=gates, raw=True)
    assert assert_matches(op(rule, impl="reference"), x)["state"].dtype == torch.float64


@every_rule
@every_impl
@pytest.mark.parametrize("chunk_size", [16, 32])
def test_chunk_sizes(rule, impl, chunk_size):
    assert_matches(op(rule, impl=impl, chunk_size=chunk_size), draw(rule, T=70, gates="strong", offsets=[0, 37, 70]))


@every_rule
@every_impl
def test_largest_heads_with_values_first(rule, impl):
    assert_matches(op(rule, impl=impl), draw(rule, T=70, H=1, K=256, V=512, state_v_first=True))


@every_impl
@pytest.mark.parametrize("missing", [(), ("A_log", "dt_bias")])
def test_bounded_gate_and_negative_eigenvalues(impl, missing):
    x = draw("kda", T=70, HV=8, raw=True, lower_bound=-5.0, allow_neg_eigval=True)
    x |= {"dt_bias": x["dt_bias"] + 4, "A_log": x["A_log"] - 2}
    assert_matches(op("kda", impl=impl, safe_gate=True), {name: y for name, y in x.items() if name not in missing})


@delta_rules
def test_fastmath_stays_within_the_bounds(rule):
    x = draw(rule, T=70, HV=8, raw=True)
    fast = assert_matches(op(rule, impl="fused", fastmath=True), x)
    assert not torch.equal(fast["state"], op(rule, impl="fused")(**x)[1])


@every_impl
@pytest.mark.parametrize("form", ["chunk", "fused_chunk", "fused_recurrent"])
@pytest.mark.parametrize("gamma", [None, [-0.5, -0.01]])
def test_gla_with_a_constant_decay_or_none(impl, form, gamma):
    x = draw("gla", T=70)
    x["g_gamma"] = gamma and torch.tensor(gamma, device=x["g"].device)
    g = x.pop("g") * 0 + (x["g_gamma"] if gamma else 0)
    want = expected({name: y for name, y in x.items() if name != "g_gamma"} | {"g": g})
    dg = want.pop("dg").sum((0, 1))
    got = results(op("gla", form, impl=impl), x)
    assert_close(got, want | ({"dg_gamma": dg} if gamma else {}), bounds=BOUNDS | {"dg_gamma": BOUNDS["dg"]})


@every_rule
@every_impl
@pytest.mark.parametrize("used", [0, 1])
def test_gradient_from_one_result_alone(rule, impl, used):
    def only(function):
        return lambda **x: [y if index == used else None for index, y in enumerate(function(**x))]

    x = draw(rule, T=70)
    assert_close(results(only(op(rule, impl=impl)), x), results(only(oracle.recurrence), widen(x)))


@every_rule
@every_impl
@pytest.mark.parametrize("layout", [{"B": 2}, {"offsets": [0, 0, 64, 65, 120], "state_v_first": True}])
def test_intermediate_states(rule, impl, layout):
    x = draw(rule, V=48, **layout)
    _, _, states = op(rule, impl=impl, chunk_size=32, split_size=64, return_intermediate_states=True)(**x)
    offsets, x, want = x.pop("cu_seqlens", torch.tensor([0, 130])).tolist(), widen(x), []
    for n, (start, end) in enumerate(itertools.pairwise(offsets)):
        state = x["initial_state"][n : n + 1] if "offsets" in layout else x["initial_state"]
        for entry in range(start, end, 32):
            before = {name: x[name][:, start:entry] for name in TOKENS if name in x}
            want.append(oracle.recurrence(**x | before | {"initial_state": state})[1])
    assert states.dtype == torch.bfloat16
    assert error(states, torch.stack(want, 1)) < BOUNDS["state"]


@every_rule
@pytest.mark.parametrize("split_size", [64, 128])
@pytest.mark.parametrize("layout", [{"B": 2}, {"offsets": [0, 0, 130, 131, 195]}], ids=["dense", "packed"])
def test_split(rule, split_size, layout):
    x = draw(rule, T=200, **layout)
    x["g"] = x["g"] / 30  # So that the state reaches across segments
    assert_matches(op(rule, impl="fused", split_size=split_size), x)


@pytest.mark.gpu
@every_rule
@pytest.mark.parametrize("layout", [{}, {"offsets": [0, 3000, 4100]}], ids=["dense", "packed"])
def test_long_sequences_split_by_themselves(rule, layout):
    x = draw(rule, T=4100, **layout)
    x["g"] = x["g"] / 300
    split, whole = assert_matches(op(rule), x), results(op(rule, "fused_chunk"), x)
    assert not torch.equal(split["state"], whole["state"])
    assert_same_bits(whole, results(op(rule, split_size=0), x))


@every_rule
@every_impl
def test_fused_chunk_is_the_unsplit_op(rule, impl):
    x = draw(rule, T=70)
    assert all(map(torch.equal, op(rule, "fused_chunk", impl=impl)(**x), op(rule, impl=impl, split_size=0)(**x)))
    assert all(map(torch.equal, *(op(rule, f, impl=impl, split_size=64)(**x) for f in ("chunk", "fused_chunk"))))


@every_rule
@every_impl
@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
@pytest.mark.parametrize("layout", [{"T": 0}, {"T": 0, "offsets": [0, 0, 0]}, {"B": 0}, {"T": 3, "offsets": [0]}])
def test_no_tokens(rule, impl, form, layout):
    x = draw(rule, **layout)
    state = assert_matches(op(rule, form, impl=impl), x)["state"]
    assert torch.equal(state, x["initial_state"])
    assert not state.numel() or state.data_ptr() != x["initial_state"].data_ptr()


@every_impl
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_autocast_and_the_default_dtype_change_nothing(impl, dtype, device):
    x, function = draw("kda", T=70, dtype=dtype), op("kda", impl=impl)
    want = results(function, x)

    def in_another_mode(**x):
        torch.set_default_dtype(torch.float64)
        try:
            return function(**x)
        finally:
            torch.set_default_dtype(torch.float32)

    with torch.autocast(device.type, torch.float16):
        assert_same_bits(results(in_another_mode, x), want)


@every_impl
@pytest.mark.parametrize("autocast", [False, True])
def test_mixed_dtypes(impl, autocast, device):
    x = draw("gdn", T=70)
    x |= {"q": x["q"].float(), "k": x["k"].float()}
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        got = results(op("gdn", impl=impl), x)
        assert op("gdn", "fused_recurrent", impl=impl)(**x)[0].dtype == torch.bfloat16
    assert got["o"].dtype == torch.float32
    assert_close(got, expected(x))
