"""The whole model against its definition, written out in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from fla.models.utils import Cache
from tests.layers.common import assert_agree, assert_gradients_agree, delta_formula, gradients, rms_norm
from tests.models.common import pad, tiny_model, tokens

GROUPS = [
    {"layers": [0], "num_heads": 4, "num_kv_heads": 1, "window_size": 5, "rope_theta": 100.0},
    {"layers": [2], "num_heads": 2, "qkv_bias": True},
]
GATED_GROUPS = [
    {"layers": [0], "num_heads": 4, "num_kv_heads": 2, "norm_qk": True, "use_gate": True},
    {"layers": [2], "num_heads": 3, "window_size": 9, "rope_theta": None},
]


def softmax_formula(layer, x, group):
    heads, length = group["num_heads"], x.shape[1]
    size, position = x.shape[2] // heads, torch.arange(length, dtype=torch.float64)
    q, k, v = (proj(x).unflatten(2, (-1, size)).transpose(1, 2) for proj in (layer.q_proj, layer.k_proj, layer.v_proj))
    kv_head = torch.arange(heads) // (heads // group.get("num_kv_heads", heads))
    if group.get("norm_qk"):
        q, k = (rms_norm(y, norm.weight, layer.config.norm_eps) for y, norm in ((q, layer.q_norm), (k, layer.k_norm)))
    if theta := group.get("rope_theta", 10000.0):
        angle = position[:, None] * theta ** (-2 * torch.arange(size // 2).double() / size)
        q, k = (torch.complex(*y.chunk(2, -1)) * torch.exp(1j * angle) for y in (q, k))
    scores = (q @ k[:, kv_head].conj().mT).real * size**-0.5
    distance = position[:, None] - position
    scores = scores.masked_fill((distance < 0) | (distance >= group.get("window_size", length)), -torch.inf)
    o = (scores.softmax(-1) @ v[:, kv_head]).transpose(1, 2).flatten(2)
    return layer.o_proj(o * layer.g_proj(x).sigmoid() if group.get("use_gate") else o)


def model_formula(model, ids, groups):
    group_of, eps = {i: group for group in groups for i in group["layers"]}, model.config.norm_eps
    h = model.model.embeddings.weight[ids]
    for i, block in enumerate(model.model.layers):
        x = rms_norm(h, block.attn_norm.weight, eps)
        h = h + (softmax_formula(block.attn, x, group_of[i]) if i in group_of else delta_formula(block.attn, x)[0])
        x = rms_norm(h, block.mlp_norm.weight, eps)
        h = h + block.mlp.down_proj(F.silu(block.mlp.gate_proj(x)) * block.mlp.up_proj(x))
    return model.lm_head(rms_norm(h, model.model.norm.weight, eps))


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("fla.layers.softmax.QUERIES_AT_ONCE", 16)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize(("name", "groups"), [("kda", GROUPS), ("gdn", GROUPS), ("gdn", GATED_GROUPS)])
def test_hybrid_follows_the_formulas(name, groups, implementation, device, small_blocks):
    model = tiny_model(name, device, num_hidden_layers=3, attn=groups, attn_implementation=implementation)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith(("norm.weight", ".bias")):
                parameter.add_(0.3 * torch.randn_like(parameter))
    exact, ids = copy.deepcopy(model).cpu().double(), tokens(device, 2, 40)
    expected = model_formula(exact, ids.cpu(), groups)
    expected_gradients = gradients(exact, expected.square().sum())

    padded, mask = pad(list(ids), 45, "left")
    # A hole in the middle: positions and windows count real tokens only.
    padded[:, :25], mask[:, :25] = padded[:, :25].roll(-3, 1), mask[:, :25].roll(-3, 1)
    cache, cu_seqlens = Cache(), torch.tensor([0, 40, 80], device=device, dtype=torch.int32)
    for logits in (
        model(ids).logits,
        model(padded, mask).logits[mask.bool()],
        model(ids.view(1, 80), cu_seqlens=cu_seqlens).logits,
        model(ids.view(1, 80), cu_seqlens=cu_seqlens, output_attentions=True).logits,
        torch.cat([model(piece, past_key_values=cache).logits for piece in ids.split([3, 37], 1)], dim=1),
    ):
        assert_agree(logits.view(expected.shape), expected)
        assert_gradients_agree(gradients(model, logits.square().sum()), expected_gradients)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("kda", {"lower_bound": -3.0, "safe_gate": True, "allow_neg_eigval": True, "num_v_heads": 4, "conv_size": 2}),
        ("kda", {"use_short_conv": False, "attn_mode": "fused_recurrent", "expand_v": 2, "impl": "reference"}),
        ("gdn", {"output_gate_activation": "sigmoid", "norm_eps": 0.1}),
        ("gdn", {"use_gate": False}),
    ],
)
def test_config_keys_reach_the_layers(name, options, device):
    model, ids = tiny_model(name, device, **options), tokens(device, 2, 20)
    layer = model.model.layers[1].attn
    derived = {"attn_mode": layer.mode, "norm_eps": layer.o_norm.eps}
    derived["output_gate_activation"] = getattr(layer.o_norm, "activation", None)
    assert {key: (vars(layer) | derived)[key] for key in options} == options
    assert_agree(model(ids).logits, model_formula(copy.deepcopy(model).cpu().double(), ids.cpu(), []))


def test_attention_goes_through_the_interface(device):
    calls = []

    def counting(module, *args, **kwargs):
        calls.append(module.layer_idx)
        return sdpa_attention_forward(module, *args, **kwargs)

    AttentionInterface.register("counting", counting)
    model, ids = tiny_model("gdn-hybrid", device), tokens(device, 2, 9)
    assert model.config._attn_implementation == "sdpa"
    expected = model(ids, output_attentions=True)
    model.set_attn_implementation("counting")
    assert_agree(model(ids).logits, expected.logits)
    assert calls == [1]
    assert expected.attentions[0] is None
    assert_agree(expected.attentions[1].tril().sum(-1), torch.ones(2, 4, 9))


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if torch.is_tensor(result):
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.element_size())
        return result


@pytest.mark.parametrize("window_size", [None, 3000])
def test_packed_attention_forms_nothing_quadratic(window_size, device):
    model = tiny_model("gdn", device, attn={"layers": [0, 1], "num_heads": 2, "window_size": window_size})
    with LargestTensor() as largest:
        ids = tokens(device, 1, 4200)
        model(ids, labels=ids, cu_seqlens=torch.tensor([0, 100, 4200], device=device)).loss.backward()
    assert largest.elements < 4200**2 / 3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("compiled", [False, True])
def test_packed_hybrid_memory_is_linear(compiled, dtype, device, fresh_compiler):
    model = tiny_model("gdn-hybrid", device).to(dtype).train()
    run = torch.compile(model, fullgraph=True, dynamic=False, backend="aot_eager") if compiled else model

    def peak(length):
        ids, cu_seqlens = tokens(device, 1, length), torch.tensor([0, 100, length], device=device, dtype=torch.int32)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run(ids, labels=ids, cu_seqlens=cu_seqlens).loss.backward()
        return torch.cuda.max_memory_allocated() - before

    peak(8192)
    short, long = peak(8192), peak(32768)
    assert long < 5 * short  # Quadratic growth would be 16-fold.
