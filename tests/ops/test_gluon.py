"""The Gluon kernels, and the Triton kernels that they replace, on the inputs that choose them.

All other tests take whichever the card chooses. `--kernels` gives them one or the other.
"""

from unittest import mock

import pytest
import torch

from fla.runtime.replay import forget_recordings
from tests.ops import oracle
from tests.ops.cases import (
    DELTA_RULES,
    LAYOUTS,
    RULES,
    SHARES,
    assert_close,
    assert_matches,
    assert_same_bits,
    draw,
    op,
    results,
    widen,
)
from tests.ops.conftest import choose_kernels

configs = pytest.importorskip("fla.ops.kernels.configs")
stages = pytest.importorskip("fla.ops.kernels.stages")
every_rule = pytest.mark.parametrize("rule", RULES)
ON_A_GPU = [pytest.mark.gpu]


@pytest.fixture(params=["gluon", "portable", pytest.param("triton", marks=ON_A_GPU)])
def kernels(request, monkeypatch):
    choose_kernels(request.param, monkeypatch)


@every_rule
def test_every_level_and_a_short_chunk(rule, kernels):
    x = draw(rule, T=150, H=1, K=128, V=128, offsets=[0, 140, 150])
    x["g"][:, :64] *= 40
    assert_matches(op(rule, impl="fused"), x)


@pytest.mark.parametrize("rule", DELTA_RULES)
@pytest.mark.parametrize("gates", ["mild", pytest.param("strong", marks=ON_A_GPU)])
@pytest.mark.parametrize(("K", "V"), [(128, 64), *(pytest.param(64, V, marks=ON_A_GPU) for V in (128, 192))])
def test_fused_activations_and_grouped_heads(rule, gates, K, V, kernels):
    assert_matches(op(rule, impl="fused"), draw(rule, T=60, HV=8, K=K, V=V, gates=gates, raw=True))


@pytest.mark.parametrize("rule", [*DELTA_RULES, "channel_gla"])
@pytest.mark.parametrize(
    ("K", "V", "dtype"),
    [(96, 80, "float16"), (16, 16, "bfloat16"), pytest.param(256, 272, "bfloat16", marks=pytest.mark.slow)],
)
def test_heads_of_any_number_of_tiles(rule, K, V, dtype, kernels):
    x = draw(rule, T=100, H=1, K=K, V=V, dtype=getattr(torch, dtype), raw=True)
    assert_matches(op(rule, impl="fused", split_size=64), x)


def test_a_zero_query_under_a_loss_scale_does_not_overflow_float16(kernels):
    x = draw("kda", T=64, H=1, K=128, V=128, dtype=torch.float16, raw=True, state=False)
    x["q"][:, 20] = 0

    def scaled(function):
        return lambda **x: (64 * function(**x)[0], None)

    got, want = results(scaled(op("kda", impl="fused")), x), results(scaled(oracle.recurrence), widen(x))
    assert_close(got, want, SHARES[torch.float16])


@pytest.mark.parametrize("rule", DELTA_RULES)
def test_segments_longer_than_the_stages(rule, kernels):
    x = draw(rule, T=330, H=1)
    x["g"] = x["g"] / 100
    assert_matches(op(rule, impl="fused", split_size=256), x)


@pytest.mark.parametrize(
    ("rule", "sizes"),
    [
        ("gdn", {"T": 330, "H": 1, "offsets": [0, 300, 300, 320]}),
        *(pytest.param(rule, {"B": 2, "T": 1000, "K": 128, "V": 192}, marks=ON_A_GPU) for rule in DELTA_RULES),
        pytest.param("kda", {"T": 1000, "offsets": [0, 64, 65, 193, 193, 990]}, marks=ON_A_GPU),
        pytest.param("gdn", {"T": 700, "K": 208, "dtype": torch.float16}, marks=ON_A_GPU),
    ],
)
@pytest.mark.parametrize("language", ["gluon", pytest.param("portable", marks=ON_A_GPU)])
def test_two_programs_scan_in_relay(rule, sizes, language, monkeypatch):
    choose_kernels(language, monkeypatch)
    x, function = draw(rule, **sizes), op(rule, impl="fused")
    x["g"] = x["g"] / 100
    alone = assert_matches(function, x)
    forget_recordings()
    monkeypatch.setattr(configs, "RELAY_TOKENS", 1)
    monkeypatch.setattr(stages, "launch", launch := mock.Mock(wraps=stages.launch))
    assert_same_bits(results(function, x), alone)
    assert sum(bool(call.kwargs.get("LEAD")) for call in launch.call_args_list) == 3


@pytest.mark.gpu
@every_rule
@pytest.mark.parametrize("gates", ["mild", "strong"])
def test_a_full_card_repeats_its_bits(rule, gates, kernels):
    """A missing barrier shows only while programs compete for a multiprocessor."""
    x, function = draw(rule, B=4, T=1000, H=16, K=128, V=128, gates=gates, raw=True), op(rule)
    first = results(function, x)
    for _ in range(10):
        assert_same_bits(results(function, x), first)


@pytest.mark.gpu
@every_rule
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_and_alignment_change_no_bit(rule, layout, monkeypatch):
    """Triton's kernels may sum unaligned rows in another order. Gluon's layouts are fixed."""
    choose_kernels("gluon", monkeypatch)
    x = draw(rule, B=2, K=128, V=128, raw=True)
    moved = x | {name: LAYOUTS[layout](x[name]) for name in "qkvgbw" if name in x}
    assert_same_bits(results(op(rule), moved), results(op(rule), x))


@pytest.mark.gpu
@every_rule
def test_saved_tensors_may_come_back_unaligned(rule, monkeypatch):
    choose_kernels("gluon", monkeypatch)
    x = draw(rule, K=128, V=128, raw=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, LAYOUTS["unaligned"]):
        got = results(op(rule), x)
    assert_close(got, results(op(rule), x), 0.01)
