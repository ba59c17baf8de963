import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from transformers import DynamicCache

from fla.layers import GatedDeltaNet, KimiDeltaAttention
from fla.models.utils import Cache
from fla.modules import FusedRMSNormGated, GatedMLP, RMSNorm, ShortConvolution
from tests.layers.common import assert_agree, assert_gradients_agree, delta_formula, gradients, lengthen_memory

both_layers = pytest.mark.parametrize("kind", [KimiDeltaAttention, GatedDeltaNet])


def build(kind, device, **options):
    torch.manual_seed(0)
    layer = kind(**{"hidden_size": 64, "head_dim": 32, "num_heads": 2, "layer_idx": 0} | options)
    return lengthen_memory(layer).to(device), torch.randn(2, 70, 64).to(device)


def assert_follows_formula(layer, x):
    exact, cache, y_grad = copy.deepcopy(layer).cpu().double(), Cache(), torch.randn_like(x)
    expected, expected_state = delta_formula(exact, x.cpu().double())
    y, weights, returned = layer(x, past_key_values=cache)
    assert weights is None and returned is cache
    assert_agree(y, expected)
    assert_agree(cache[0]["recurrent_state"], expected_state)
    assert_gradients_agree(gradients(layer, (y * y_grad).sum()), gradients(exact, (expected * y_grad.cpu()).sum()))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (KimiDeltaAttention, {}),
        (KimiDeltaAttention, {"lower_bound": -3.0}),
        (KimiDeltaAttention, {"expand_v": 2, "num_v_heads": 4, "allow_neg_eigval": True}),
        (KimiDeltaAttention, {"mode": "fused_recurrent", "conv_size": 2, "conv_bias": True}),
        (GatedDeltaNet, {}),
        (GatedDeltaNet, {"use_gate": False, "use_short_conv": False}),
        (GatedDeltaNet, {"output_gate_activation": "sigmoid", "mode": "fused_recurrent"}),
    ],
)
def test_formulas(kind, options, device):
    assert_follows_formula(*build(kind, device, **options))


@both_layers
def test_queries_and_keys_as_short_as_the_norms_epsilon(kind, device):
    layer, x = build(kind, device, use_short_conv=False)
    with torch.no_grad():
        for proj in (layer.q_proj, layer.k_proj):
            proj.weight *= 2e-3 / proj(x).unflatten(2, (2, 32)).norm(dim=-1).mean()  # silu halves it
    assert_follows_formula(layer, x)


@both_layers
def test_masked_tokens_give_zero_and_leave_no_trace(kind, device):
    layer, x = build(kind, device, conv_bias=True)
    mask = torch.rand(2, 75).to(device) > 0.3
    real = mask[:, 5:]
    y = layer(x, mask)[0]
    alone = torch.cat([layer(row[keep][None])[0][0] for row, keep in zip(x, real, strict=True)])
    assert not y[~real].any()
    assert_agree(y[real], alone)
    assert_gradients_agree(gradients(layer, y.square().sum()), gradients(layer, alone.square().sum()))


@both_layers
@pytest.mark.parametrize("name", ["cu_seqlens", "cu_seq_lens_q"])
def test_a_mask_beside_offsets_marks_the_padding(kind, name, device):
    layer, x = build(kind, device)
    offsets, real = {name: torch.tensor([0, 70, 140], device=device, dtype=torch.int32)}, x[..., 0] > -1
    assert_agree(layer(x.view(1, 140, 64), real.view(1, 140), **offsets)[0].view(x.shape), layer(x, real)[0])
    flattened = layer(x.view(1, 140, 64), torch.zeros(2, 80, device=device), **offsets)[0]  # That of another batch
    assert_agree(flattened.view(x.shape), layer(x)[0])


@both_layers
@pytest.mark.parametrize("make_cache", [Cache, DynamicCache])
def test_gradients_flow_through_the_cache(kind, make_cache, device):
    (layer, x), cache = build(kind, device, layer_idx=2), make_cache()
    pieces = torch.cat([layer(piece, past_key_values=cache)[0] for piece in x.split([30, 1, 0, 39], dim=1)], dim=1)
    whole = layer(x)[0]
    assert cache.get_seq_length(2) == 70
    assert_agree(pieces, whole)
    assert_gradients_agree(gradients(layer, pieces.square().sum()), gradients(layer, whole.square().sum()))


@both_layers
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 3e-2), (torch.float16, 5e-3)])
def test_half_precision(kind, dtype, tolerance, autocast, device):
    (layer, x), cache = build(kind, device), Cache()
    expected = layer(x)[0]
    expected_gradients = gradients(layer, expected.square().sum())
    if not autocast:
        layer, x = layer.to(dtype), x.to(dtype)
    with torch.autocast(device.type, dtype, enabled=autocast):
        y = layer(x)[0]
        with torch.no_grad():
            steps = [layer(piece, past_key_values=cache)[0] for piece in x.split([69, 1], dim=1)]
    assert y.dtype == dtype and cache[0]["recurrent_state"].dtype == torch.float32
    assert_agree(y, expected, tolerance)
    assert_agree(steps[1], expected[:, 69:], tolerance)
    assert_gradients_agree(gradients(layer, y.float().square().sum()), expected_gradients, 3 * tolerance)


@both_layers
def test_float64(kind, device):
    layer, x = build(kind, device, impl="reference")
    assert_agree(layer.double()(x.double())[0], delta_formula(layer, x.double())[0], 1e-9)


@both_layers
def test_impl_reaches_the_op(kind):
    layer, x = build(kind, "meta", impl="fused")
    with pytest.raises(RuntimeError, match=r"fused"):
        layer(x)


@pytest.mark.parametrize(("kind", "lowest"), [(KimiDeltaAttention, 1), (GatedDeltaNet, 0)])
def test_decay_starts_in_range_in_bfloat16(kind, lowest):
    layers = []
    torch.set_default_dtype(torch.bfloat16)
    try:
        for seed in range(20):
            torch.manual_seed(seed)
            layers.append(kind(hidden_size=4, head_dim=2, num_heads=100))
    finally:
        torch.set_default_dtype(torch.float32)
    A_log, dt = torch.cat([layer.A_log for layer in layers]), F.softplus(torch.cat([layer.dt_bias for layer in layers]))
    assert A_log.isfinite().all()
    assert lowest <= A_log.exp().min() < lowest + 0.1 and 15.9 < A_log.exp().max() <= 16
    assert 0.999e-3 < dt.min() < 1.1e-3 and 0.09 < dt.max() < 0.1001 and 0.008 < dt.median() < 0.012
    for layer in (layers[0], copy.deepcopy(layers[0])):
        assert layer.A_log._no_weight_decay and layer.dt_bias._no_weight_decay


@pytest.mark.parametrize(
    "kind", [KimiDeltaAttention, GatedDeltaNet, RMSNorm, FusedRMSNormGated, GatedMLP, ShortConvolution]
)
def test_text_for_a_boolean_is_refused(kind):
    flags = [name for name, x in inspect.signature(kind).parameters.items() if isinstance(x.default, bool)]
    assert flags
    for name in flags:
        with pytest.raises(ValueError, match=f"{name} must be true or false"):
            kind(8, **{name: "false"}, **{"kernel_size": 4} if kind is ShortConvolution else {})


def test_safe_gate_starts_a_log_at_zero():
    assert not KimiDeltaAttention(8, head_dim=4, safe_gate=True, lower_bound=-5).A_log.any()


@both_layers
def test_bad_input_is_refused(kind):
    for key, value in {"expand_v": 1.3, "num_v_heads": 3, "mode": "parallel", "impl": "auto", "conv_size": 0}.items():
        with pytest.raises(ValueError, match=key):
            build(kind, "cpu", **{key: value})
    with pytest.raises(TypeError, match="num_head'"):
        build(kind, "cpu", num_head=3)
    layer, x = build(kind, "cpu", layer_idx=None)
    for name in ("initial_state", "cu_seq_lens"):
        with pytest.raises(TypeError, match=name):
            layer(x, **{name: x})
    with pytest.raises(ValueError, match="layer_idx"):
        layer(x, past_key_values=Cache())
    with pytest.raises(ValueError, match="hidden_states"):
        layer(x[0])
    with pytest.raises(ValueError, match="cu_seqlens"):
        layer(x[:1], cu_seqlens=torch.tensor([0, 80]))
