"""The layers' formulas in float64, one token at a time, and the comparison that the layer and model tests use."""

import torch
import torch.nn.functional as F

import fla


def assert_agree(actual, expected, tolerance=1e-4, name=""):
    """Relative L2 error, against the expected tensor's own size."""
    assert actual.shape == expected.shape, name
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    error, size = (actual - expected).norm(), expected.norm()
    assert error <= tolerance * size, f"{name} is off by {error / size:.2e}"


def gradients(module, loss):
    parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
    module.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in parameters.items()}


def assert_gradients_agree(actual, expected, tolerance=1e-3):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_agree(actual[name], expected[name], tolerance, name)


def lengthen_memory(module):
    """Slow the decay, so that a state which leaks or goes missing shows many tokens later."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if name.endswith("A_log"):
                parameter.uniform_(-1.5, -0.5)
    return module


def rms_norm(x, weight, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def delta_formula(layer, x):
    """The output and final state `[B, HV, V, K]` of a float64 layer."""
    is_kda, (batch, length, _) = isinstance(layer, fla.KimiDeltaAttention), x.shape
    heads, key_size, value_size = layer.num_v_heads, layer.head_k_dim, layer.head_v_dim

    def branch(name, size):
        y = getattr(layer, f"{name}_proj")(x)
        if layer.use_short_conv:
            conv = getattr(layer, f"{name}_conv1d")
            y = F.conv1d(F.pad(y.mT, (layer.conv_size - 1, 0)), conv.weight, conv.bias, groups=y.shape[2]).mT
        return F.silu(y).unflatten(2, (-1, size))

    def unit(y):
        return (y / (y.square().sum(-1, keepdim=True) + 1e-6).sqrt()).repeat_interleave(heads // layer.num_heads, 2)

    q, k, v = unit(branch("q", key_size)), unit(branch("k", key_size)), branch("v", value_size)
    beta = layer.b_proj(x).sigmoid() * (2 if layer.allow_neg_eigval else 1)
    raw = ((layer.f_proj if is_kda else layer.a_proj)(x) + layer.dt_bias).unflatten(2, (heads, -1))
    rate = layer.A_log.exp()[:, None]
    bounded = is_kda and layer.lower_bound is not None
    g = layer.lower_bound * (rate * raw).sigmoid() if bounded else -rate * F.softplus(raw)

    state, outputs = x.new_zeros(batch, heads, key_size, value_size), []
    for t in range(length):
        state = state * g[:, t, :, :, None].exp()
        error = v[:, t] - (k[:, t, :, :, None] * state).sum(2)
        state = state + k[:, t, :, :, None] * (beta[:, t, :, None] * error)[:, :, None]
        outputs.append(key_size**-0.5 * (q[:, t, :, :, None] * state).sum(2))
    o = rms_norm(torch.stack(outputs, 1), layer.o_norm.weight, layer.o_norm.eps).flatten(2)
    if layer.g_proj is not None:
        o = o * (torch.sigmoid if is_kda or layer.o_norm.activation == "sigmoid" else F.silu)(layer.g_proj(x))
    return layer.o_proj(o), state.mT
