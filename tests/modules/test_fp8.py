import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.pytorch_utils import Conv1D

import fla
from fla.check.fp8 import Fp8Layers
from fla.check.trial import judge
from fla.modules import GatedMLP
from fla.modules import fp8 as fp8_module
from fla.modules.fp8 import Fp8, why_no_fp8
from fla.modules.inputs import Maxima
from fla.modules.kernels import casts, scaled
from fla.modules.norms import Norm, normalize_and_project
from fla.modules.projection import project, snapshot_linear
from fla.runtime.card import Card
from tests.layers.common import assert_agree, assert_gradients_agree, gradients
from tests.models.common import tiny_model, tokens
from tests.models.patching.common import stock_model

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# Against float64 with the same roundings. Hopper's tensor cores keep about 14 bits of a sum, so that a few elements of
# the next FP8 operand round the other way.
SAME_ROUNDING = 0.02 if torch.cuda.is_available() else 0.01


@pytest.fixture(autouse=True)
def needs_fp8(device):
    if reason := why_no_fp8(device):
        pytest.skip(reason)
    torch.manual_seed(0)


@pytest.fixture
def products(monkeypatch):
    """The shapes of the scaled matmuls since. Each must suit cuBLAS, which is stricter than the CPU."""
    shapes, scaled_mm = [], F.scaled_mm

    def checked(a, b, a_scale, a_kind, b_scale, b_kind, **options):
        assert a.is_contiguous() and b.T.is_contiguous() and b.shape[0] % 16 == b.shape[1] % 16 == 0
        assert all(x.data_ptr() % 16 == 0 for x in (a, b, a_scale, b_scale)) and b.dtype == E4M3
        shapes.append((*a.shape, b.shape[1]))
        return scaled_mm(a, b, a_scale, a_kind, b_scale, b_kind, **options)

    monkeypatch.setattr(F, "scaled_mm", checked)
    monkeypatch.setenv("FLA_REPLAY", "0")
    return shapes


def rounded(x, dtype):
    limit = {E4M3: 112, E5M2: 1792}[dtype]
    scale = (x.abs().max() / limit).log2().ceil().exp2()
    return (x / scale).float().to(dtype).double() * scale


class RoundedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = rounded(x, E4M3), rounded(weight, E4M3)
        return ctx.x @ ctx.weight.T

    @staticmethod
    def backward(ctx, dy):
        dy = rounded(dy, E5M2)
        return dy @ ctx.weight, dy.flatten(0, -2).T @ ctx.x.flatten(0, -2)


def linear64(x, *layers):
    return RoundedLinear.apply(x.double(), torch.cat([layer.weight for layer in layers]).double())


def with_grads(y, inputs):
    dy = 1e-6 * torch.arange(y.numel(), device=y.device).view_as(y).sin()  # It would underflow without a scale.
    return [y.detach(), *torch.autograd.grad(y, inputs, dy.to(y.dtype))]


def assert_passes_agree(fp8, run, expect, inputs, passes=2):
    """The first pass measures, and the later ones go by its maxima."""
    expected = with_grads(expect(), inputs)
    for _ in range(passes):
        with fp8.training_pass(weights_changed=True):
            for index, pair in enumerate(zip(with_grads(run(), inputs), expected, strict=True)):
                assert_agree(*pair, SAME_ROUNDING, f"result {index}")


def new_mlp(device, **options):
    mlp = GatedMLP(48, intermediate_size=144, impl="fused").to(device)
    return mlp, Fp8([mlp], device, **options), torch.randn(3, 23, 48, device=device, requires_grad=True)


def mlp64(mlp, x):
    gate, up = linear64(x, mlp.gate_proj, mlp.up_proj).chunk(2, -1)
    return linear64(F.silu(gate) * up, mlp.down_proj)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("height", [1, 70])
def test_a_cast_has_both_layouts_and_saturates(device, dtype, height):
    parts = [torch.randn(height, width, device=device).bfloat16() for width in (144, 16)]
    x, maxima = torch.cat(parts, 1).double(), Maxima(*torch.zeros(2, 4, device=device))
    y = casts.cast(parts, dtype, maxima, measures=True, columns=True)
    assert torch.equal(y.rows.double() * y.scale, rounded(x, dtype)) and maxima.seen[0] == x.abs().max()
    assert torch.equal(y.columns.double(), F.pad(y.rows.double().T, (0, -height % 16)))
    maxima.expected.fill_(1e-4)
    y, largest = casts.cast(parts, dtype, maxima, measures=False, columns=False), torch.finfo(dtype).max
    assert torch.equal(y.rows.float(), (x / y.scale).clamp(-largest, largest).float().to(dtype).float())
    assert y.rows.float().abs().max() == largest


@pytest.mark.parametrize("whole", [True, False])
def test_the_mlp_with_replay(device, whole, replays):
    mlp, fp8, x = new_mlp(device, weights_are_whole=whole)
    assert_passes_agree(fp8, lambda: mlp(x), lambda: mlp64(mlp, x), [x, *mlp.parameters()], passes=4)
    assert len(replays) >= 3
    with torch.no_grad():
        mlp.down_proj.weight.copy_(torch.randn_like(mlp.down_proj.weight) / 20)
    assert_passes_agree(fp8, lambda: mlp(x), lambda: mlp64(mlp, x), [x, *mlp.parameters()], passes=1)


@pytest.mark.parametrize("frozen", ["down_proj", "gate_proj up_proj"])
def test_frozen_weights_get_no_matmul(device, frozen, products):
    mlp, fp8, x = new_mlp(device)
    for name in frozen.split():
        getattr(mlp, name).requires_grad_(False)
    inputs = [x, *(p for p in mlp.parameters() if p.requires_grad)]
    assert_passes_agree(fp8, lambda: mlp(x), lambda: mlp64(mlp, x), inputs, passes=1)
    assert len(products) == 5


def test_layers_share_an_input_with_narrow_ones(device, replays):
    low_rank = nn.Sequential(nn.Linear(64, 16, bias=False), nn.Linear(16, 64))
    layers = {"q_proj": nn.Linear(64, 48), "g_proj": low_rank, "v_proj": nn.Linear(64, 160, bias=False)}
    block = nn.ModuleDict(layers | {"b_proj": nn.Linear(64, 8, bias=False)}).to(device)
    fp8, x = Fp8([block], device), torch.randn(2, 35, 64, device=device, requires_grad=True)

    def run():
        q, g, v, b = map(snapshot_linear, block.values())
        return torch.cat(project(x, [q._replace(widths=(16, 32)), g, v, b]), -1)

    def expect():
        q, v = linear64(x, block.q_proj, block.v_proj).split([48, 160], -1)
        return torch.cat([q + block.q_proj.bias, low_rank(x), v, block.b_proj(x)], -1)

    assert_passes_agree(fp8, run, expect, [x, *block.parameters()], passes=4)


@pytest.mark.parametrize("size", [48, 128])
def test_the_gated_norm_writes_fp8(device, size, replays):
    block = nn.ModuleDict({"o_proj": nn.Linear(2 * size, 32, bias=False)}).to(device)
    x, gate = (torch.randn(2, 35, 2, size, device=device, requires_grad=True) for _ in range(2))
    weight, bias = (torch.randn(size, device=device, requires_grad=True) for _ in range(2))
    norm = Norm(weight, bias, size, 1e-5, "sigmoid", "fused")
    assert_passes_agree(
        Fp8([block], device),
        lambda: normalize_and_project(norm, x, gate, snapshot_linear(block.o_proj)),
        lambda: linear64(norm._replace(impl="reference")(x.double(), gate).flatten(2), block.o_proj),
        [x, gate, weight, bias, block.o_proj.weight],
        passes=4,
    )


def test_the_scales_follow_the_passes(device):
    """A pass without gradients or with an overflow does not spoil the next."""
    block = nn.ModuleDict({"o_proj": nn.Linear(32, 32, bias=False)}).to(device)
    fp8, x = Fp8([block], device), torch.randn(20, 32, device=device)
    for factor in (1, 3, 9, 27, 81, 0, torch.inf, 81):
        with fp8.training_pass(weights_changed=False):
            y = block.o_proj(factor * x)
        if factor != torch.inf:
            assert_agree(y, F.linear(factor * x.double(), block.o_proj.weight.double()), 0.05)


def test_checkpointing_changes_no_bit_and_skips_the_last_matmul(device, products):
    mlp, fp8, x = new_mlp(device)
    found = []
    for run in (functools.partial(checkpoint, mlp, use_reentrant=False), mlp):
        with fp8.training_pass(weights_changed=False):
            found.append(with_grads(run(x), [x, *mlp.parameters()]))
    assert all(map(torch.equal, *found)) and len(products) == 7 + 6


def test_only_training_passes_change(device, products):
    mlp, fp8, x = new_mlp(device)
    plain = GatedMLP(48, intermediate_size=144, impl="fused").to(device)
    plain.load_state_dict(mlp.state_dict())
    assert torch.equal(mlp(x), plain(x)) and not list(mlp.buffers())
    with fp8.training_pass(weights_changed=True), torch.no_grad():
        assert torch.equal(mlp(x), plain(x))
    assert not products


def llama(device):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 1}
    return LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=100, num_hidden_layers=2)).to(device)


MLP = "gate_proj up_proj down_proj"
MODELS = {  # With the number of matmuls in the mixers and the MLPs, and the further layers in FP8
    "kda-hybrid": (lambda device: tiny_model("kda-hybrid", device, impl="fused", initializer_range=0.02), 16 + 12, ""),
    "gdn": (
        lambda device: tiny_model("gdn", device, impl="fused", initializer_range=0.02, num_hidden_layers=1),
        9 + 6,
        "g_proj",
    ),
    "qwen3.5": (
        lambda device: fla.patch(stock_model("qwen3_5_text", device, initializer_range=0.02), impl="fused"),
        17 + 12,
        "in_proj_qkv in_proj_z out_proj",
    ),
    "llama": (llama, 42, ""),
}


def loss_of(model, ids):
    with torch.autocast(ids.device.type, torch.bfloat16):
        return model(ids, labels=ids, use_cache=False).loss


@pytest.mark.parametrize("name", MODELS)
def test_a_model(name, device, products):
    if name != "llama" and not fla.requirements.is_recent("transformers"):
        pytest.skip("our models need a newer transformers")
    build, count, own = MODELS[name]
    model, ids = build(device).train(), tokens(device, 1, 21)
    expected = gradients(model, loss_of(model, ids))
    fp8 = Fp8(model.model.layers, device)
    with fp8.training_pass(weights_changed=True):
        found = gradients(model, loss_of(model, ids))
    assert {x.split(".")[-1] for x in fp8.names.values()} == set(f"q_proj k_proj v_proj o_proj {MLP} {own}".split())
    assert len(products) == count
    # A path through a block has up to ten roundings, at 0.026 for e4m3 and 0.053 for e5m2.
    assert_gradients_agree(*({name: x for name, x in y.items() if x.numel() > 32} for y in (found, expected)), 0.2)


def test_one_compiled_graph_serves_all_blocks(device):
    mlps = nn.ModuleList(layer.mlp for layer in llama(device).model.layers)
    backend = CompileCounterWithBackend("inductor" if device.type == "cuda" else "aot_eager")
    fp8, x = Fp8(mlps, device), torch.randn(2, 11, 64, device=device, requires_grad=True)

    def expect(mlp):
        return linear64(F.silu(linear64(x, mlp.gate_proj)) * linear64(x, mlp.up_proj), mlp.down_proj)

    first, second = (torch.compile(mlp.forward, backend=backend, fullgraph=True) for mlp in mlps)
    run, inputs = lambda: first(x) + second(x), [x, *mlps.parameters()]
    assert_passes_agree(fp8, run, lambda: expect(mlps[0]) + expect(mlps[1]), inputs)
    assert backend.frame_count == 1 and "scaled_linear" in backend.graphs[0].code


def test_under_fsdp2(device, tmp_path):
    mlp = GatedMLP(48, intermediate_size=144, impl="fused").to(device)
    whole, x = copy.deepcopy(mlp), torch.randn(20, 48, device=device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    with contextlib.ExitStack() as stack:
        stack.callback(torch.distributed.destroy_process_group)
        fully_shard(mlp, mesh=init_device_mesh(device.type, (1,)), reshard_after_forward=True)
        fp8, expected = Fp8([mlp], device, weights_are_whole=False), gradients(whole, mlp64(whole, x).sin().sum())
        for _ in range(2):
            with fp8.training_pass(weights_changed=True):
                found = gradients(mlp, mlp(x).sin().sum())
            assert_gradients_agree({name: y.full_tensor() for name, y in found.items()}, expected, SAME_ROUNDING)


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_weights_and_the_scales(device):
    mlp, fp8, x = new_mlp(device)
    inputs, graph = [x, *mlp.parameters()], torch.cuda.CUDAGraph()
    with fp8.training_pass(weights_changed=True):
        with_grads(mlp(x), inputs)
    with torch.cuda.graph(graph, capture_error_mode="relaxed"), fp8.training_pass(weights_changed=True):
        found = with_grads(mlp(x), inputs)
    for _ in range(8):
        with torch.no_grad():
            mlp.up_proj.weight.mul_(1.5)
        graph.replay()
    for pair in zip(found, with_grads(mlp64(mlp, x), inputs), strict=True):
        assert_agree(*pair, SAME_ROUNDING)


def test_the_check(device, monkeypatch):
    monkeypatch.setattr("fla.check.fp8.TOKENS", 330 if device.type == "cuda" else 20)
    trial = Fp8Layers().trial(device, "fused")._replace(calls=2)
    assert judge(trial) == []
    product = scaled.product
    monkeypatch.setattr(scaled, "product", lambda *args: product(*args) * (1 if args[-1] else 0.8))
    monkeypatch.setenv("FLA_REPLAY", "0")
    fla.utils.setting_of.cache_clear()
    assert any(wrong.startswith("dx is off") for wrong in judge(trial._replace(calls=1)))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"up_proj": nn.Linear(32, 40)}, r"multiples of 16, and ModuleDict.up_proj.weight is \[40, 32\]"),
        ({"c_fc": Conv1D(64, 32)}, "c_fc.weight is in a Conv1D"),
        ({"experts": nn.ModuleList([nn.Linear(32, 32)])}, "experts.0.weight is an expert's"),
        ({"router": nn.Linear(32, 32)}, "these blocks have none"),
    ],
)
def test_what_it_cannot_take_is_refused(device, parts, message):
    with pytest.raises(ValueError, match=message):
        Fp8([nn.ModuleDict(parts)], device)


def test_misuse_is_refused(device):
    block = nn.ModuleDict({name: nn.Linear(32, 32) for name in ("q_proj", "o_proj")}).to(device)
    fp8, x = Fp8([block], device), torch.randn(4, 32, device=device)
    with pytest.raises(ValueError, match=r"32 channels .* got shape \(4, 16\)"), fp8.training_pass(True):
        block.q_proj(x[:, :16])
    with pytest.raises(RuntimeError, match="running already"), fp8.training_pass(True), fp8.training_pass(True):
        block.q_proj(x)
    with pytest.raises(ValueError, match="o_proj cannot run in FP8"), fp8.training_pass(True):
        F.linear(block.q_proj(x), block.o_proj.weight)


def test_a_device_without_fp8_is_named(monkeypatch):
    monkeypatch.setattr(fp8_module.card, "card_of", lambda device: Card(80, 108, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    monkeypatch.setattr("fla.ops.kernels.INTERPRETED", False)
    for device, name in (("cuda", "NVIDIA A100"), ("cpu", "the CPU")):
        with pytest.raises(ValueError, match=f"sm_89 or newer.* is on {name}"):
            Fp8([nn.Linear(32, 32)], torch.device(device))
