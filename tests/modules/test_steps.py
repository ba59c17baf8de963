"""The kernels of a step of decoding, against float64. They have real sizes on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from transformers import TopKLogitsWarper, TopPLogitsWarper

import fla

if not fla.requirements.is_recent("transformers"):
    pytest.skip("the layers need a newer transformers", allow_module_level=True)

from fla.layers.cache import State
from fla.layers.slots import ENTRIES, Keys, Slots, States, Step
from fla.layers.steps import attention_step
from fla.modules import steps
from fla.modules.backend import kernels
from fla.modules.norms import Norm
from fla.modules.projection import Linear, LowRank
from tests.layers.common import assert_agree, delta_formula, lengthen_memory, rms_norm

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
DTYPES = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def slots_of(layer, slots, step, lengths=None):
    table = torch.tensor([[*layer.entries(), *[0] * ENTRIES][:ENTRIES]], device=slots.device)
    return Slots([layer], table, Step(slots, slots, torch.full_like(slots, step), lengths))


def linear(width, K, like, rank=0, bias=False):
    weight, down, up = (
        torch.randn(n, k, device=like.device) / k**0.5 for n, k in [(width, K), (rank, K), (width, rank)]
    )
    offsets = torch.randn(width).to(like) if bias else None
    return Linear(weight.to(like), offsets, *((down, up, 0.7) if rank else ()))


def applied(layer, x):
    if type(layer) is LowRank:
        return applied(layer.second, applied(layer.first, x))
    weight = layer.weight.double() + (0 if layer.up is None else layer.scale * layer.up.double() @ layer.down.double())
    return x.double() @ weight.T + (0 if layer.bias is None else layer.bias.double())


@DTYPES
@pytest.mark.parametrize(
    "rows", [1, 3, 20, pytest.param(70, marks=pytest.mark.gpu), pytest.param(300, marks=pytest.mark.gpu)]
)
def test_linear_layers_with_their_norm_adapters_and_residual(rows, dtype, device):
    K, width = (2056, 3000) if device.type == "cuda" else (41, 72)
    x = (torch.randn(rows, 1, K, device=device) * 30).to(dtype)
    norm = Norm(torch.randn(K).to(x) / 3, None, K, 1e-5, None, "fused", 1.0)
    normed = rms_norm(x.double(), norm.weight.double() + 1, 1e-5)
    joint = linear(width, K, x, rank=20)._replace(widths=(width - 8, 8))
    layers = [joint, linear(5, K, x, bias=True), LowRank(linear(16, K, x), linear(24, 16, x, rank=3, bias=True))]
    expected = [*applied(joint, normed).split(joint.widths, 2), *(applied(layer, normed) for layer in layers[1:])]
    for y, wanted in zip(steps.read(x, layers, norm), expected, strict=True):
        assert_agree(y, wanted, TOLERANCES[dtype])
    for rank in (0, 8):
        gate, up, down = linear(width, K, x, rank), linear(width, K, x, rank), linear(K, width, x, rank)
        small = (x / 30).contiguous()
        normed = rms_norm(small.double(), norm.weight.double() + 1, 1e-5)
        expected = small.double() + applied(down, F.silu(applied(gate, normed)) * applied(up, normed))
        assert_agree(steps.mlp_step(small, [gate, up, down], norm), expected, TOLERANCES[dtype])


LAYERS = {
    "kda": (fla.KimiDeltaAttention, {"head_dim": 128, "num_heads": 4}, {"head_dim": 16, "conv_bias": True}),
    "grouped": (
        fla.GatedDeltaNet,
        {"head_dim": 96, "num_heads": 3, "num_v_heads": 6},
        {"head_dim": 6, "num_v_heads": 2},
    ),
    "wide": (fla.GatedDeltaNet, {"head_dim": 256, "num_heads": 2}, {"head_dim": 128, "expand_v": 1.5}),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [3, pytest.param(150, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", LAYERS)
def test_a_mixer_whose_rows_leave_at_different_steps(name, rows, dtype, device):
    kind, real, small = LAYERS[name]
    options, length = (real, 23) if device.type == "cuda" else ({"num_heads": 1} | small, 10)
    layer = lengthen_memory(kind(32, layer_idx=0, **options)).to(device, dtype)
    x = torch.randn(rows, length, 32, device=device).to(dtype)
    histories = (x.new_zeros(rows, width, 4) for width in (layer.key_dim, layer.key_dim, layer.value_dim))
    shape = rows, layer.num_v_heads, layer.head_v_dim, layer.head_k_dim
    states = States(State(torch.zeros(shape, device=device), tuple(histories)))
    counts, order = length - torch.arange(rows, device=device) % 4, torch.randperm(rows, device=device)
    ys = [
        layer.step(x[order, t, None], slots_of(states, order.where(t < counts[order], -1), t), None)[order.argsort()]
        for t in range(length)
    ]
    added, final, tolerance = torch.cat(ys, 1).double(), states.settle(counts), 2 * TOLERANCES[dtype]
    layer.double().cpu()
    for row in (0, 1, 2, rows - 1):
        given = x[row : row + 1, : counts[row]].double().cpu()
        y, state = delta_formula(layer, given)
        assert_agree(added[row, : counts[row]], (given + y)[0], tolerance / 4)
        assert_agree(final.recurrent[row], state[0], tolerance)
        assert_agree(final.convolutions[2][row], layer.v_proj(given)[0, -4:].T, tolerance)
        assert torch.equal(added[row, counts[row] :], x[row, counts[row] :].double())


@DTYPES
@pytest.mark.parametrize(("rows", "window"), [(1, None), (3, 20), pytest.param(200, None, marks=pytest.mark.gpu)])
def test_attention_reads_only_a_rows_own_keys(rows, window, dtype, device, monkeypatch):
    H, HK, D, R, length = (8, 2, 256, 64, 30000 // rows) if device.type == "cuda" else (3, 1, 24, 8, 70)
    if device.type == "cpu":
        monkeypatch.setitem(kernels().attention_step.__globals__, "MOST_SHARES", 3)
    old = torch.randn(2, rows, HK, length, D, device=device).to(dtype)
    lengths = (length - 31 * torch.arange(rows, device=device)).clamp(min=0)
    is_padding = torch.arange(length, device=device) < length - lengths[:, None]
    keys = Keys(*old.masked_fill(is_padding[:, None, :, None], torch.nan), None)
    q, gate = torch.randn(rows, 1, H, 2, D, device=device).to(dtype).unbind(3)
    k, v = torch.randn(2, rows, 1, HK, D, device=device).to(dtype)
    norms = [Norm(torch.randn(D).to(q) / 3, None, D, 1e-6, None, "fused", 1.0) for _ in "qk"]
    angles = torch.randn(rows, 1, R // 2, device=device).repeat(1, 1, 2)
    cache = slots_of(keys, torch.arange(rows, device=device), 0, lengths)
    o = attention_step((q, k, v), gate, norms, (angles.cos(), angles.sin()), 0.2, window, cache, 0)

    def prepared(x, norm):
        x = rms_norm(x[:, 0].double(), norm.weight.double() + 1, 1e-6)
        turned = torch.complex(x[..., : R // 2], x[..., R // 2 : R]) * (1j * angles[..., : R // 2].double()).exp()
        return torch.cat([turned.real, turned.imag, x[..., R:]], 2)

    q, k = map(prepared, (q, k), norms)
    assert_agree(torch.stack(keys.added(1))[:, :, :, 0], torch.stack([k, v[:, 0]]), TOLERANCES[dtype])
    for row in range(min(rows, 7)):
        count = min(int(lengths[row]) + 1, window or length + 1)
        every = torch.cat([old[:, row].double(), torch.stack([k[row], v[row, 0]])[:, :, None]], 2)
        all_keys, all_values = every[:, :, -count:].repeat_interleave(H // HK, 1)
        weights = (0.2 * all_keys @ q[row, :, :, None]).softmax(1)
        expected = (weights * all_values).sum(1) * gate[row, 0].double().sigmoid()
        assert_agree(o[row, 0], expected.flatten(), 2 * TOLERANCES[dtype])


@pytest.mark.parametrize(("k", "p"), [(20, 1.0), (20, 0.9), (1, 0.5), (1000, 0.7), (50, 0.0)])
def test_truncation_keeps_what_transformers_keeps(k, p, device, monkeypatch):
    V = 248320 if device.type == "cuda" else 5003
    scores = (torch.randn(4, V, device=device) * 3).bfloat16().float()  # With many ties
    scores[1] = torch.arange(V, device=device) % 7 == 0
    scores[2, 11:] = -torch.inf
    scores[3] -= 100
    sort = torch.sort
    monkeypatch.setattr(torch, "sort", lambda x, descending: sort(x, descending=descending, stable=True))
    expected = TopKLogitsWarper(k)(None, scores.double())
    expected = expected if p == 1 else TopPLogitsWarper(p)(None, expected)
    kept = kernels().truncate(scores, k, p).double()
    # A token on the cut, to float32's rounding, may fall on either side.
    assert (kept != expected).sum(1).max() <= (k > 50)
    assert torch.equal(kept.where(kept.isfinite(), scores), scores.double())


def test_truncation_hides_no_nan(device):
    scores = torch.randn(1, 100, device=device)
    scores[0, 5] = torch.nan
    assert kernels().truncate(scores, 10, 0.5)[0, 5].isnan()
