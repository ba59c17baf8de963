"""DeltaNet and DeltaProduct, which only rearrange Gated DeltaNet's inputs, and what is peculiar to GLA and GDN-2."""

import itertools

import pytest
import torch

from fla import ops
from tests.ops import oracle
from tests.ops.cases import (
    BOUNDS,
    DEVICE,
    IMPLS,
    SHARES,
    assert_close,
    assert_matches,
    draw,
    error,
    expected,
    op,
    results,
    widen,
)
from tests.ops.test_compile import assert_compiles, cold_start  # noqa: F401

both = pytest.mark.parametrize("rule", ["delta", "product"])
FUSED = pytest.param("fused", marks=[] if torch.cuda.is_available() else [pytest.mark.slow])
every_impl = pytest.mark.parametrize("impl", [FUSED, "reference"])
every_form = pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])


@both
@every_impl
@every_form
@pytest.mark.parametrize(
    "layout", [{"B": 2}, {"offsets": [0, 0, 37, 66], "raw": True, "HV": 4, "state_v_first": True}, {"T": 0}], ids=str
)
def test_the_results_match(rule, impl, form, layout):
    got = assert_matches(op(rule, form, impl=impl), draw(rule, **{"T": 70} | layout))
    assert got["o"].is_contiguous()


@pytest.mark.gpu
@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_real_sizes(rule, dtype):
    assert_matches(op(rule), draw(rule, T=2100, H=4, K=128, V=128, dtype=dtype, raw=True, offsets=[0, 30, 2100]))


@both
@pytest.mark.parametrize("impl", [FUSED])
def test_split(rule, impl):
    assert_matches(op(rule, impl=impl, split_size=64), draw(rule, T=130, H=1, gates="zero"))


@every_impl
@pytest.mark.parametrize("n", [1, 2])
def test_a_product_with_resets(impl, n):
    x = draw("product", T=70, gates="strong", num_householder=n)
    x["g"][:, [3, 32, 33]] = -torch.inf
    assert_matches(op("product", impl=impl), x)


@every_impl
@pytest.mark.parametrize("g", [-5, -20])
def test_a_product_with_strong_decay(impl, g):
    """A token's rows have no decay between them, and their terms in dg cancel only to float32's precision."""
    x = draw("product", T=40, H=1)
    x["g"].fill_(g)
    got, want = results(op("product", impl=impl), x), expected(x)
    if g == -20:
        assert (got.pop("dg") - want.pop("dg")).norm() < 1e-6 * want["dbeta"].norm()
    assert_close(got, want)


@both
@every_impl
@every_form
def test_repeated_keys_return_the_last_values(rule, impl, form):
    x = draw(rule, T=70, H=1, gates="zero", state=False, scale=1.0, dtype=torch.float32)
    x |= {name: torch.full_like(x[name], 1 / 8) for name in "qk"} | {"beta": torch.ones_like(x["beta"])}
    assert error(op(rule, form, impl=impl)(**x)[0], x["v"].unflatten(1, (70, -1))[:, :, -1]) < 1e-5


@both
@every_impl
@every_form
def test_later_tokens_leave_earlier_bits_alone(rule, impl, form):
    x, other, function = draw(rule, T=70, H=1), draw(rule, T=70, H=1, seed=1), op(rule, form, impl=impl)
    for name in x.keys() & {"q", "k", "v", "g", "beta"}:
        cut = 37 * x[name].shape[1] // 70
        other[name][:, :cut] = x[name][:, :cut]
    other["initial_state"] = x["initial_state"]
    assert torch.equal(function(**x)[0][:, :37], function(**other)[0][:, :37])


@every_impl
@pytest.mark.parametrize(
    ("rule", "form", "options"),
    [
        ("gdn", "chunk", {"use_gate_in_kernel": True}),
        ("product", "chunk", {}),
        ("product", "fused_recurrent", {}),
        ("channel_gla", "fused_recurrent", {}),
    ],
)
def test_no_g_is_no_decay(impl, rule, form, options):
    x = draw(rule, T=20) | {"g": None}
    assert_close(results(op(rule, form, impl=impl, **options), x), expected(x))


def test_no_beta_is_one():
    x = draw("delta", T=9)
    want = expected(x | {"beta": torch.ones_like(x["beta"])})
    del x["beta"], want["dbeta"]
    assert_close(results(op("delta", "fused_recurrent"), x), want)


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize("offsets", [None, [0, 0, 17, 50]])
def test_a_products_intermediate_states_count_tokens(impl, offsets):
    x = draw("product", T=50, H=1, offsets=offsets)
    states = op("product", impl=impl, chunk_size=16, return_intermediate_states=True)(**x)[2]
    x, want = widen(x) | {"cu_seqlens": None}, []
    for n, (start, end) in enumerate(itertools.pairwise(offsets or [0, 50])):
        for entry in range(start, end, 16):
            before = {name: x[name][:, start:entry] for name in "qg"}
            before |= {name: x[name][:, 3 * start : 3 * entry] for name in ("k", "v", "beta")}
            want.append(oracle.recurrence(**x | before | {"initial_state": x["initial_state"][n : n + 1]})[1])
    assert error(states, torch.stack(want, 1)) < BOUNDS["state"]


@both
def test_decoding_in_a_pool(rule):
    x = draw(rule, B=2, T=1)
    want, pool = op(rule, "fused_recurrent")(**x), x["initial_state"].flip(0)
    slots = torch.tensor([1, 0], device=DEVICE)
    o, _ = op(rule, "fused_recurrent", state_indices=slots, inplace_final_state=True)(**x | {"initial_state": pool})
    assert torch.equal(o, want[0]) and torch.equal(pool.flip(0), want[1])


@both
@every_impl
def test_compile_with_a_dynamic_length(rule, impl):
    inputs = [draw(rule, T=T, H=1, raw=True, offsets=[0, 37, T]) for T in (130, 200, 70)]
    assert_compiles(op(rule, impl=impl), inputs, graphs=2)


@every_impl
def test_gla_in_reverse(impl):
    def backwards(initial_state, **x):
        o, state = oracle.recurrence(initial_state=initial_state, **{name: y.flip(1) for name, y in x.items()})
        return o.flip(1), state

    x = draw("channel_gla", T=20)
    got = results(op("channel_gla", "fused_recurrent", impl=impl, reverse=True), x)
    assert_close(got, results(backwards, widen(x)))


def test_gdn2_with_both_gates_at_beta_is_kda():
    x = draw("kda", T=70, dtype=torch.float64)
    want, beta = op("kda", impl="reference")(**x), x.pop("beta")[..., None].expand_as(x["v"])
    got = op("gdn2", impl="reference")(**x, b=beta, w=beta)
    assert max(map(error, got, want)) < 1e-12


@every_impl
@every_form
def test_gdn2_with_float32_gates_and_a_bound(impl, form):
    x = draw("gdn2", T=70, HV=8, raw=True, lower_bound=-5.0)
    x |= {"b": x["b"].float(), "w": x["w"].float(), "dt_bias": x["dt_bias"] + 4, "A_log": x["A_log"] - 2}
    assert assert_matches(op("gdn2", form, impl=impl), x)["o"].dtype == torch.bfloat16


@pytest.mark.parametrize("impl", IMPLS)
def test_the_gradient_of_a_float32_write_gate_may_pass_float16s_range(impl):
    x = draw("gdn2", T=5, H=1, dtype=torch.float16, state=False)
    x |= {"v": x["v"] * 2**13, "w": x["w"].float() / 2**13, "scale": 64.0}
    got, want = results(op("gdn2", impl=impl), x), expected(x)
    assert want["dw"].abs().max() > torch.finfo(torch.float16).max
    assert_close(got, want, SHARES[torch.float16])


@pytest.mark.gpu
def test_gdn2_with_float64_gates():
    """Only the compiler minds a dtype that changes within a loop."""
    x = draw("gdn2", T=70, dtype=torch.float32)
    assert_matches(op("gdn2"), x | {name: x[name].double() for name in "gbw"})


@pytest.mark.parametrize(
    ("rule", "change", "message"),
    [
        ("product", {"num_householder": 2}, r"num_householder rows a token, must have shape \[1, 10, HV, V\]"),
        ("product", {"num_householder": 0}, "num_householder must be"),
        ("product", {"g": torch.zeros(1, 15, 2, device=DEVICE)}, r"g must have shape \[1, 5, 2\]"),
        ("gdn2", {"b": torch.zeros(1, 5, 2, device=DEVICE)}, r"b must have shape \[1, 5, 2, 64\]"),
        ("gdn2", {"w": torch.zeros(1, 5, 2, 1, device=DEVICE)}, r"w must have shape \[1, 5, 2, 64\]"),
        ("product", {"cp_context": 0}, "cp_context must be None here"),
        ("channel_gla", {"g": torch.zeros(1, 5, 2, device=DEVICE)}, r"gk must have shape \[1, 5, 2, 64\]"),
        ("channel_gla", {"gv": 0}, "gv must be None"),
        ("channel_gla", {"out": 0}, "out must be None"),
    ],
)
def test_refusals(rule, change, message):
    with pytest.raises(ValueError, match=message):
        op(rule, "fused_recurrent")(**draw(rule, T=5) | change)


def test_which_kernels_knows_them():
    for rule in ("channel_gla", "gdn2"):
        assert list(ops.which_kernels(rule, 64, 64, impl="fused", device=DEVICE).stages) == [
            "prepare",
            "scans",
            "gradients",
        ]
