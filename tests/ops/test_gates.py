"""The gates and cumsums on their own."""

import functools
import itertools

import pytest
import torch

from fla.ops.gated_delta_rule.gate import fused_gdn_gate
from fla.ops.kda.gate import fused_kda_gate, kda_gate_chunk_cumsum
from fla.ops.utils import chunk_local_cumsum
from tests.ops import oracle
from tests.ops.cases import DEVICE, IMPLS, error, results, widen

pytestmark = pytest.mark.parametrize("impl", IMPLS)


def draw(*shape, without=(), channels=True):
    generator = torch.Generator().manual_seed(0)
    H, D = shape[-2:] if channels else (shape[-1], 1)
    sizes = {"g": shape, "A_log": (H,), "dt_bias": (H * D,)}
    return {n: torch.randn(size, generator=generator).to(DEVICE) for n, size in sizes.items() if n not in without}


def cumsum(g, chunk_size, reverse=False, scale=1, cu_seqlens=None):
    total = g * 0
    for start, end in itertools.pairwise([0, g.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()):
        for left in range(start, end, chunk_size):
            piece = g[:, left : min(left + chunk_size, end)]
            total[:, left : left + piece.shape[1]] = piece.flip(1).cumsum(1).flip(1) if reverse else piece.cumsum(1)
    return total * scale


def assert_agree(function, formula, x, bound=1e-5):
    got, want = results(lambda **x: (function(**x), None), x), results(lambda **x: (formula(**x), None), widen(x))
    errors = {name: error(got[name], want[name]) for name in want}
    assert all(e < bound for e in errors.values()), errors
    return got["o"]


@pytest.mark.parametrize(
    ("lower_bound", "without"), [(None, ()), (None, ("dt_bias",)), (-5.0, ()), (-2, ("A_log", "dt_bias"))]
)
@pytest.mark.parametrize("shape", [(2, 37, 3, 20), (3, 20), (0, 3, 20)])
def test_kda_gate(impl, lower_bound, without, shape):
    x = draw(*shape, without=without) | {"lower_bound": lower_bound}
    assert_agree(functools.partial(fused_kda_gate, impl=impl), oracle.gate, x)


def test_kda_gate_at_its_extremes(impl):
    g = torch.tensor([-60.0, -20, -5, 0, 5, 20.5, 1e4], device=DEVICE).view(7, 1, 1)
    A_log = torch.zeros(1, device=DEVICE)
    want = oracle.gate(g.double(), A_log.double())
    torch.testing.assert_close(fused_kda_gate(g, A_log, impl=impl).double(), want, rtol=1e-5, atol=0)


@pytest.mark.parametrize("by_name", [False, True])
def test_kimi_linear_form(impl, by_name):
    def kimi(g, A_log, dt_bias):
        g, A_log = g.flatten(-2), A_log.view(1, 1, 3, 1)
        if by_name:
            return fused_kda_gate(g, A_log, 20, g_bias=dt_bias, impl=impl)
        return fused_kda_gate(g, A_log, 20, dt_bias, impl=impl)

    assert_agree(kimi, oracle.gate, draw(2, 37, 3, 20))


@pytest.mark.parametrize("without", [(), ("dt_bias",)])
def test_gdn_gate(impl, without):
    x = draw(2, 37, 3, channels=False, without=without)
    assert_agree(functools.partial(fused_gdn_gate, impl=impl), lambda g, **x: oracle.gate(g[..., None], **x)[..., 0], x)


@pytest.mark.parametrize(("given", "asked"), [(torch.bfloat16, torch.float32), (torch.float16, None)])
def test_dtypes_and_strides(impl, given, asked):
    x = draw(2, 37, 3, 20)
    x["g"] = x["g"].to(given).movedim(1, -1).contiguous().movedim(-1, 1)
    y = assert_agree(functools.partial(fused_kda_gate, output_dtype=asked, impl=impl), oracle.gate, x, bound=4e-3)
    assert y.dtype == (asked or given)


@pytest.mark.parametrize("chunk_size", [1, 16, 256])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("shape", "offsets"), [((2, 70, 3), None), ((1, 300, 3, 5), [0, 0, 1, 18, 290])])
def test_cumsum(impl, chunk_size, reverse, shape, offsets):
    x = draw(*shape, without=("A_log", "dt_bias")) | {"chunk_size": chunk_size, "reverse": reverse, "scale": 1.5}
    x["cu_seqlens"] = offsets and torch.tensor(offsets, device=DEVICE)
    y = assert_agree(functools.partial(chunk_local_cumsum, impl=impl), cumsum, x)
    assert not y[:, 290:].any()


@pytest.mark.parametrize("lower_bound", [None, -5.0])
@pytest.mark.parametrize("options", [{}, {"reverse": True, "scale": 1.5, "cu_seqlens": [0, 0, 1, 66, 120]}])
def test_gate_and_cumsum(impl, lower_bound, options):
    def formula(g, A_log, dt_bias, **options):
        return cumsum(oracle.gate(g, A_log, dt_bias, lower_bound), **options)

    x = draw(1, 130, 3, 40) | options | {"chunk_size": 64}
    if options:
        x["cu_seqlens"] = torch.tensor(x["cu_seqlens"], device=DEVICE, dtype=torch.int32)
    assert_agree(functools.partial(kda_gate_chunk_cumsum, lower_bound=lower_bound, impl=impl), formula, x)
