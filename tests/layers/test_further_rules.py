"""DeltaNet, GLA and Gated DeltaNet-2 as layers, against their formulas in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F

from fla.layers import DeltaNet, GatedDeltaNet2, GatedLinearAttention
from fla.layers.slots import States
from fla.models.utils import Cache
from tests.layers.common import assert_agree, assert_gradients_agree, gradients, lengthen_memory, rms_norm
from tests.modules.test_steps import slots_of

LAYERS = {
    "delta": (DeltaNet, {}),
    "delta-gated": (DeltaNet, {"use_gate": True, "use_short_conv": False, "allow_neg_eigval": True, "expand_k": 0.5}),
    "gla": (GatedLinearAttention, {}),
    "gla-convolved": (GatedLinearAttention, {"use_short_conv": True, "clamp_min": -0.2, "gate_logit_normalizer": 4}),
    "gdn2": (GatedDeltaNet2, {"head_dim": 16}),
    "gdn2-grouped": (GatedDeltaNet2, {"head_dim": 16, "num_v_heads": 4, "expand_v": 2, "allow_neg_eigval": True}),
}


@pytest.fixture(params=LAYERS)
def name(request):
    return request.param


def build(name, device, **more):
    torch.manual_seed(0)
    kind, options = LAYERS[name]
    return lengthen_memory(kind(hidden_size=64, num_heads=2, layer_idx=0, **options | more)).to(device)


def formula(layer, x):
    is_gla, is_second, H = isinstance(layer, GatedLinearAttention), isinstance(layer, GatedDeltaNet2), layer.num_heads

    def heads(y, count=H):
        return y.unflatten(2, (count, -1)).repeat_interleave(layer.num_v_heads // count, 2)

    def branch(name):
        y = getattr(layer, f"{name}_proj")(x)
        if not layer.use_short_conv:
            return y if is_gla else F.silu(y)
        return F.silu(F.conv1d(F.pad(y.mT, (3, 0)), getattr(layer, f"{name}_conv1d").weight, groups=y.shape[2]).mT)

    q, k, v = heads(branch("q")), heads(branch("k")), heads(branch("v"), layer.num_v_heads)
    if is_gla:
        g = heads(F.logsigmoid(layer.gk_proj(x)) / layer.gate_logit_normalizer).clamp(min=layer.clamp_min or -1e9)
        erase, write = 0 * k, 1 + 0 * v
    else:
        q, k = (y / (y.square().sum(-1, keepdim=True) + 1e-6).sqrt() for y in (q, k))
        g, erase = 0 * k, heads(layer.b_proj(x).sigmoid()) * (2 if layer.allow_neg_eigval else 1)
        write = heads(layer.w_proj(x).sigmoid(), layer.num_v_heads) if is_second else erase
    if is_second:
        g = -heads(layer.A_log.exp()[None, None]) * heads(F.softplus(layer.f_proj(x) + layer.dt_bias))
    state, outputs = x.new_zeros(len(x), *k.shape[2:], v.shape[3]), []
    for q_t, k_t, v_t, g_t, erase_t, write_t in zip(*(y.unbind(1) for y in (q, k, v, g, erase, write)), strict=True):
        state = state * g_t.exp()[..., None]
        state = state + k_t[..., None] * (write_t * v_t - ((erase_t * k_t)[..., None] * state).sum(2))[:, :, None]
        outputs.append(k.shape[3] ** -0.5 * (q_t[..., None] * state).sum(2))
    norm = layer.g_norm_swish_gate if is_gla else layer.o_norm
    o = rms_norm(torch.stack(outputs, 1), norm.weight, norm.eps).flatten(2)
    return layer.o_proj(o if layer.g_proj is None else o * (torch.sigmoid if is_second else F.silu)(layer.g_proj(x)))


def test_results_and_gradients(name, impl, device):
    layer, x = build(name, device, impl=impl), torch.randn(1, 70 if device.type == "cuda" else 9, 64, device=device)
    exact = copy.deepcopy(layer).double().cpu()
    y, expected = layer(x)[0], formula(exact, x.double().cpu())
    assert_agree(y, expected)
    assert_gradients_agree(gradients(layer, y.sin().sum()), gradients(exact, expected.sin().sum()))


@pytest.mark.gpu
def test_bfloat16(name, device):
    unclamped = {"clamp_min": None} if "gla" in name else {}  # Rounding would move tokens across the gradient's jump.
    layer, x = build(name, device, **unclamped).bfloat16(), torch.randn(2, 300, 64, device=device).bfloat16()
    exact = copy.deepcopy(layer).double().cpu()
    y, expected = layer(x)[0], formula(exact, x.double().cpu())
    assert_agree(y, expected, 2e-2)
    assert_gradients_agree(gradients(layer, y.float().sin().sum()), gradients(exact, expected.sin().sum()), 5e-2)


@torch.no_grad()
def test_packing_padding_a_cache_and_the_steps_of_generate(name, device):
    layer, x, cache = build(name, device), torch.randn(2, 12, 64, device=device), Cache()
    expected = formula(copy.deepcopy(layer).double(), x.double())
    offsets = torch.tensor([0, 12, 24], device=device)
    assert_agree(layer(x.view(1, 24, 64), cu_seqlens=offsets)[0].view(x.shape), expected)
    mask = torch.arange(15, device=device).expand(2, -1) >= 3
    assert_agree(layer(F.pad(x, (0, 0, 3, 0), value=1), attention_mask=mask)[0][:, 3:], expected)
    pieces = [layer(piece, past_key_values=cache)[0] for piece in x[:, :10].split([5, 1, 4], 1)]
    states, rows = States(cache.layers[0].state), torch.arange(2, device=device)
    for step, token in enumerate(x[:, 10:].split(1, 1)):
        pieces.append(layer.step(token.contiguous(), slots_of(states, rows, step), None) - token)
    assert_agree(torch.cat(pieces, 1), expected)


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        *((DeltaNet, *pair) for pair in {"use_beta": False, "qk_activation": "relu", "qk_norm": "sum"}.items()),
        *(
            (GatedLinearAttention, *pair)
            for pair in {"num_kv_heads": 2, "feature_map": "elu", "gate_fn": "relu"}.items()
        ),
        *((GatedLinearAttention, key, False) for key in ("use_output_gate", "elementwise_affine", "fuse_norm")),
        (GatedLinearAttention, "clamp_min", 1.0),
        (DeltaNet, "expand_k", 0.3),
    ],
)
def test_what_is_not_built_is_refused_by_name(kind, key, value):
    with pytest.raises(ValueError, match=key):
        kind(**{key: value})


def test_only_the_two_main_layers_replace_gates(name):
    with pytest.raises(ValueError, match="replace_gates is for"):
        build(name, "cpu").replace_gates(w=torch.nn.Identity())
