"""Where the kernels cannot run on a GPU, `impl=None` takes the reference and says so once. The GPU is a pretence."""

import sys
import warnings

import pytest
import torch

import fla.modules.backend
from fla import check, ops
from fla.layers import GatedDeltaNet
from fla.ops import availability, backend, dispatch, gates
from fla.ops.gated_delta_rule import fused_gdn_gate
from fla.runtime import card
from tests.ops.cases import DEVICE, assert_matches, draw, op

GPU, KIB = torch.device("cuda"), card.KIB
CARDS = {
    "sm_70": card.Card(70, 80, 96 * KIB),
    "sm_75": card.Card(75, 40, 64 * KIB),
    "sm_89": card.Card(89, 128, 99 * KIB),
}


@pytest.fixture
def pretend(monkeypatch):
    """Gives the list of warnings."""

    def forget():
        for cached in availability.why_no_kernels, availability.fall_back, availability.load_kernels:
            cached.cache_clear()

    def to_be(name):
        monkeypatch.setattr(card, "card_of", lambda device: CARDS.get(name, CARDS["sm_89"]))
        if name == "ROCm":
            monkeypatch.setattr(torch.version, "hip", "7.0")
        if name == "need Triton":
            monkeypatch.setitem(sys.modules, "fla.ops.kernels", None)
        return said

    for module in fla.modules.backend, gates, dispatch:
        monkeypatch.setattr(module, "resolve_impl", lambda impl, device: backend.resolve_impl(impl, GPU))
    forget()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        yield to_be
    forget()


def ours(said):
    return [str(x.message) for x in said if "fla runs" in str(x.message)]


def test_the_default_follows_the_device(pretend):
    said = pretend("sm_89")
    assert backend.resolve_impl(None, torch.device("cpu")) is ops.Impl.REFERENCE
    assert backend.resolve_impl(None, GPU) is ops.Impl.FUSED and not ours(said)


@pytest.mark.parametrize("cause", ["sm_70", "sm_75", "ROCm", "need Triton"])
def test_a_gpu_without_kernels(cause, pretend):
    said = pretend(cause)
    for form in "chunk", "fused_recurrent":
        assert_matches(op("gdn", form), draw("gdn", T=5))
        with pytest.raises(RuntimeError, match=cause):
            op("gdn", form, impl="fused")(**draw("gdn", T=5))

    x = torch.randn(1, 5, 32, device=DEVICE)
    layer, plain = (GatedDeltaNet(32, 1, 16, 2, impl=impl).to(DEVICE) for impl in (None, "reference"))
    plain.load_state_dict(layer.state_dict())
    assert torch.equal(layer(x)[0], plain(x)[0]) and not fla.modules.backend.runs_kernels(None, x)
    with pytest.raises(RuntimeError, match=cause):
        fla.modules.backend.runs_kernels("fused", x)
    assert cause in str(ops.which_kernels("gdn", 64, 64, device=GPU))
    (message,) = ours(said)
    assert cause in message


@pytest.mark.parametrize(
    ("heads", "cause"),
    [
        ({"K": 257}, "K up to 256"),
        ({"V": 513}, "V up to 512"),
        ({"dtype": torch.float64}, "float64"),
        ({"K": 256, "dtype": torch.float32}, "99 KiB"),
    ],
)
def test_heads_past_the_kernels_limits(heads, cause, pretend):
    said = pretend("sm_89")
    for _ in range(2):
        assert_matches(op("gdn"), draw("gdn", T=5, **heads))
    assert cause in str(ops.which_kernels("gdn", **{"K": 64, "V": 64} | heads, device=GPU))
    (message,) = ours(said)
    assert cause in message


def test_the_recurrent_kernel_keeps_the_keys_that_only_the_chunked_ones_cannot_take(pretend):
    said = pretend("sm_89")
    op("gdn", "fused_recurrent")(**draw("gdn", T=1, K=256, dtype=torch.float32))
    assert not ours(said)


def test_float64_in_layers_and_gates(pretend):
    pretend("sm_89")
    x, layer = torch.randn(1, 5, 32, dtype=torch.float64, device=DEVICE), GatedDeltaNet(32, 1, 16, 2)
    assert layer.to(x)(x)[0].dtype == torch.float64
    torch.testing.assert_close(fused_gdn_gate(x, 0 * x[0, 0], output_dtype=None), -torch.nn.functional.softplus(x))


def test_a_compiled_call_falls_back_too(pretend):
    pretend("sm_89")
    function, x = op("gdn"), draw("gdn", T=5, K=257)
    assert_matches(torch.compile(lambda **x: function(**x), fullgraph=True, backend="aot_eager"), x)


def test_the_check_says_that_it_checks_no_kernel(pretend, monkeypatch):
    pretend("sm_75")
    properties = type("Properties", (), {"name": "Tesla T4", "major": 7, "minor": 5, "total_memory": 2**34})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "No kernel is checked" in list(check.describe(GPU))[-1]
