"""Sizes, strides and offsets that break kernels."""

import pytest
import torch

from fla.modules.convolution import causal_conv1d, causal_conv1d_update
from tests.ops import oracle
from tests.ops.cases import (
    BOUNDS,
    DEVICE,
    LAYOUTS,
    RULES,
    TOKENS,
    assert_close,
    assert_matches,
    assert_same_bits,
    draw,
    error,
    expected,
    floats,
    op,
    results,
    upstream,
    widen,
)
from tests.ops.test_hard_numbers import ill_conditioned_bounds

every_rule, every_form = (
    pytest.mark.parametrize("rule", RULES),
    pytest.mark.parametrize("form", ["chunk", "fused_recurrent"]),
)


def before_nans(x):
    buffer = x.new_full((x.numel() + 65536,), torch.nan)
    return buffer[: x.numel()].view(x.shape).copy_(x)


@every_rule
@pytest.mark.parametrize("K", [60, 100])
def test_head_size_not_a_power_of_two(rule, function, K):
    x = draw(rule, K=K, V=48)
    assert_matches(function, x | {name: before_nans(y) for name, y in floats(x).items()})


@every_rule
@pytest.mark.parametrize("K", [127, 129, 130, 153, 255])
@pytest.mark.parametrize("T", [1, 70])
def test_odd_key_sizes(rule, K, T):

    x = draw(rule, T=T, H=1, K=K, dtype=torch.float16 if K in (153, 130) else torch.bfloat16)
    assert_matches(op(rule, "fused_recurrent" if T == 1 else "chunk", impl="fused"), x)


@every_rule
@pytest.mark.parametrize(("K", "V"), [(32, 64), (1, 3), (96, 192)])
def test_tiles_wider_than_the_tensor(rule, K, V, monkeypatch):
    """With one channel every key is ±1, and so repeated. GDN-2 needs the bounds for those."""
    x = draw(rule, K=K, V=V)
    want = expected(x)
    bounds = ill_conditioned_bounds(rule, x, want, monkeypatch) if (rule, K) == ("gdn2", 1) else BOUNDS
    assert_close(results(op(rule, impl="fused"), x), want, bounds=bounds)


@every_rule
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs(rule, function, layout):
    x = draw(rule, B=2, T=66 if function.func.__name__.startswith("chunk") else 5)
    strided = x | {name: LAYOUTS[layout](y) for name, y in floats(x).items()}
    assert_close(assert_matches(function, strided), results(function, x), share=0.2)


@every_rule
@pytest.mark.parametrize("loss", ["sum", "concatenation"])
def test_strided_gradients(rule, function, loss):
    def total(function):
        def run(**x):
            o, state = function(**x)
            if loss == "concatenation":
                o, state = torch.cat([o, o.detach()], -1).sin(), torch.cat([state.detach(), state], -2).mul(2)
            return o.sum(dtype=torch.float64) + state.sum(), None

        return run

    def copied(**x):
        outputs = function(**x)
        for y in outputs:
            y.register_hook(torch.Tensor.contiguous)
        return outputs

    x = draw(rule, B=2, T=66)
    assert_close(results(total(function), x), results(total(copied), x), share=0.01)


@every_rule
@pytest.mark.parametrize("layout", [{"offsets": [0, 0, 1, 66, 66, 130]}, {"T": 1}])
def test_empty_and_one_token_sequences(rule, function, layout):
    x = draw(rule, **layout)
    state = assert_matches(function, x)["state"]
    assert "T" in layout or torch.equal(state[[0, 3]], x["initial_state"][[0, 3]])


@every_rule
def test_tail_past_the_last_offset(rule, function):
    x = draw(rule, offsets=[0, 40, 100])
    want = results(oracle.recurrence, widen(x))
    for name in set(TOKENS) & set(x):
        x[name][:, 100:] = torch.nan
    got = results(function, x)
    assert_close(got, want)
    assert not any(got[name][:, 100:].any() for name in ("o", *(f"d{name}" for name in TOKENS if name in x)))


@every_rule
def test_offsets_of_any_integer_layout(rule, function):
    x = draw(rule, T=20, offsets=[0, 7, 20])
    spaced = x["cu_seqlens"].long().repeat_interleave(2)[::2]
    assert all(map(torch.equal, function(**x), function(**x | {"cu_seqlens": spaced})))


@every_rule
def test_results_may_be_changed_in_place(rule, function):
    def doubled(**x):
        return [y.mul_(2) for y in function(**x)]

    x = draw(rule, T=20)
    assert_same_bits(results(doubled, x), {name: 2 * y for name, y in results(function, x).items()})


@every_rule
def test_inputs_are_not_modified(rule, function):
    x = draw(rule, T=20)
    before = {name: y.clone() for name, y in x.items()}
    results(function, x)
    assert_same_bits(x, before)


@pytest.mark.gpu
@pytest.mark.usefixtures("alone_on_the_gpu")
@every_rule
@every_form
def test_more_than_2_to_the_31_elements(rule, form):
    piece = draw(rule, T=512, H=64, K=128, V=128, state=False)
    x = {name: y.bfloat16().repeat(9, 64, *[1] * (y.ndim - 2)) for name, y in piece.items()}
    x["v"][-1].neg_()
    o, state = op(rule, form)(**x)
    o, state = o[-1:].clone(), state[-1:]
    alone = op(rule, "fused_chunk" if form == "chunk" else form)(**{name: y[-1:] for name, y in x.items()})
    assert error(o[:, -4096:], alone[0][:, -4096:]) < 1e-3 and error(state, alone[1]) < 1e-3
    assert error(o[:, :512], oracle.recurrence(**widen({name: y[-1:, :512] for name, y in x.items()}))[0]) < BOUNDS["o"]


@every_rule
@every_form
def test_batch_stride_past_2_to_the_31(rule, form, monkeypatch):
    """Only the ends of the buffer are touched, so the CPU never commits its pages."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    x, buffer = (
        draw(rule, B=3, T=66 if form == "chunk" else 5),
        torch.empty(2**31 + 2**21, dtype=torch.bfloat16, device=DEVICE),
    )
    for index, name in enumerate("qkv"):
        x[name] = buffer.as_strided(x[name].shape, (2**30 + 2**19, *x[name].stride()[1:]), index * 2**16).copy_(x[name])
    assert_matches(op(rule, form, impl="fused"), x)


@pytest.mark.gpu
@pytest.mark.usefixtures("alone_on_the_gpu")
@every_rule
@pytest.mark.parametrize(("form", "T"), [("chunk", 16), ("fused_recurrent", 16), ("fused_recurrent", 1)])
def test_more_than_65535_programs(rule, form, T):
    """2050 sequences of 32 heads: 41 copies of 50 that the recurrence has checked."""
    x = draw(rule, B=50, T=T, H=32)
    want = assert_matches(op(rule, form), x)
    many = {name: y.repeat(41, *[1] * (y.ndim - 1)).requires_grad_() for name, y in x.items()}
    given = many
    if T > 1:
        given = {name: y.flatten(0, 1)[None] if name in TOKENS else y for name, y in many.items()}
        given["cu_seqlens"] = torch.arange(0, 2051 * T, T, device=DEVICE)
    o, state = op(rule, form)(**given)
    outputs = [o.view(2050, T, 32, 64), state]
    grads = [upstream(y[:50], seed).repeat(41, 1, 1, 1) for seed, y in enumerate(outputs)]
    got = dict(
        zip(
            ["o", "state", *(f"d{name}" for name in many)],
            [*outputs, *torch.autograd.grad(outputs, list(many.values()), grads)],
            strict=True,
        )
    )
    for copy in (slice(0, 50), slice(2000, 2050)):
        assert_close({name: y[copy] for name, y in got.items()}, want, share=0.2)


def test_convolution_over_2050_sequences():
    x, weight = torch.randn(2050, 16, 32, device=DEVICE), torch.randn(32, 4, device=DEVICE)
    padded = torch.nn.functional.pad(x, (0, 0, 3, 0)).double()
    want = sum(padded[:, j : j + 16] * weight[:, j] for j in range(4))
    offsets = torch.arange(0, 2051 * 15, 15, device=DEVICE)
    y, cache = causal_conv1d(x[:, :15].reshape(1, -1, 32), weight, output_final_state=True, cu_seqlens=offsets)
    last, _ = causal_conv1d_update(x[:, 15:], cache, weight=weight)
    assert error(torch.cat([y.view(2050, 15, 32), last], 1), want) < 1e-5
