import copy

import pytest
import torch
import torch.nn.functional as F

from fla.modules import FusedRMSNormGated, GatedMLP, RMSNorm
from fla.modules.fused_norm_gate import rms_norm_gated
from fla.modules.l2norm import l2norm
from tests.layers.common import assert_agree, rms_norm
from tests.modules.test_convolution import assert_same_with_gradients

dtypes = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 4e-3), (torch.float16, 5e-4)]
)


def draw(device, dtype):
    """Three tensors, large enough that their squares overflow float16."""
    torch.manual_seed(0)
    return (300 * torch.randn(3, 2, 5, 48)).to(device, dtype)


@dtypes
def test_rms_norm(device, impl, dtype, tolerance):
    x, residual, _ = draw(device, dtype)
    norm = RMSNorm(48, bias=True, eps=1e4, device=device, dtype=dtype, impl=impl)
    assert (norm.weight == 1).all() and (norm.bias == 0).all()
    for parameter in norm.parameters():
        parameter.data.normal_()
    y, total = norm(x, residual.float(), prenorm=True)
    assert (y.dtype, total.dtype) == (dtype, torch.float32)
    assert_agree(total, x.double() + residual, 1e-6)
    assert_agree(y, rms_norm(x.double() + residual, norm.weight, 1e4) + norm.bias, tolerance)
    assert norm(x, prenorm=True)[1].dtype == dtype
    assert norm(x, prenorm=True, residual_in_fp32=True)[1].dtype == torch.float32
    assert_agree(RMSNorm(48, elementwise_affine=False, impl=impl)(x), rms_norm(x.double(), 1, 1e-5), tolerance)


@dtypes
@pytest.mark.parametrize(("activation", "gate"), [("swish", F.silu), ("silu", F.silu), ("sigmoid", torch.sigmoid)])
def test_gated_norm(device, impl, dtype, tolerance, activation, gate):
    x, residual, g = draw(device, dtype)
    g = g / 300
    norm = FusedRMSNormGated(48, activation=activation, device=device, impl=impl)
    norm.weight.data.normal_()
    y = norm(x, g, residual)
    assert y.dtype == dtype and list(norm.state_dict()) == ["weight"]
    assert_agree(y, rms_norm(x.double() + residual, norm.weight, 1e-5) * gate(g.double()), tolerance)


def test_the_gated_norm_as_a_function(device, impl):
    x, residual, g = (y.div(300).requires_grad_() for y in draw(device, torch.float32))
    weight, bias = (torch.randn(48, device=device, requires_grad=True) for _ in range(2))
    actual = rms_norm_gated(x, g, weight, bias, "sigmoid", residual, True, False, 0.5, impl=impl)
    total = x.double() + residual
    expected = [(rms_norm(total, weight, 0.5) + bias) * g.double().sigmoid(), total]
    assert_same_with_gradients(actual, expected, [x, g, weight, bias, residual], 1e-5)
    small = x / 1000  # So that eps shows
    y, total = rms_norm_gated(small.bfloat16(), g, None, None, prenorm=True, residual_in_fp32=True, impl=impl)
    assert (y.dtype, total.dtype) == (torch.bfloat16, torch.float32)
    assert_agree(y, rms_norm(total.double(), 1, 1e-6) * F.silu(g.double()), 4e-3)


def test_the_gated_norm_compiles_whole(device, impl):
    """Megatron-Core calls it from a compiled function."""
    (x, _, g), weight = draw(device, torch.float32) / 300, torch.randn(48, device=device)
    compiled = torch.compile(rms_norm_gated, fullgraph=True, backend="eager")
    expected = rms_norm(x.double(), weight, 1e-6) * g.double().sigmoid()
    assert_agree(compiled(x, g, weight, None, "sigmoid", impl=impl), expected, 1e-6)


SHAPES = [(3, 700, 5), (7, 2050), *(pytest.param(x, marks=pytest.mark.gpu) for x in [(70000, 128), (5000, 2048)])]


@dtypes
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("form", ["sigmoid", "silu", "float32 residual", "residual", "prenorm"])
def test_the_kernels_gradients(device, dtype, tolerance, shape, form):
    torch.manual_seed(0)
    x, other = (torch.randn(shape[::-1]).to(device, dtype).permute(*reversed(range(len(shape)))) for _ in range(2))
    x, other = x.requires_grad_(), (other.float() if form == "float32 residual" else other).requires_grad_()
    gated = form in ("sigmoid", "silu")
    options = {"activation": form} if gated else {"bias": True}
    norm = (FusedRMSNormGated if gated else RMSNorm)(shape[-1], **options, device=device, impl="fused")
    for parameter in norm.parameters():
        parameter.data.normal_()
    if gated:
        actual = [norm(x, other)]
        expected = [rms_norm(x.double(), norm.weight, 1e-5) * getattr(F, form)(other.double())]
    else:
        actual = norm(x, None if form == "prenorm" else other, prenorm=True)
        total = x.double() + (0 if form == "prenorm" else other)
        expected = [rms_norm(total, norm.weight, 1e-5) + norm.bias, total]
    inputs = [x, *norm.parameters()] + [other] * (form != "prenorm")
    assert_same_with_gradients(actual, expected, inputs, max(tolerance, 1e-5))


def test_only_the_sum_is_used(device):
    x = torch.ones(3, 8, device=device, requires_grad=True)
    RMSNorm(8, device=device, impl="fused")(x, 2 * x, prenorm=True)[1].sum().backward()
    assert (x.grad == 3).all()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
@pytest.mark.parametrize("tokens", [3, 50])
def test_the_fused_mlp(device, dtype, tolerance, tokens):
    torch.manual_seed(0)
    mlp = GatedMLP(300, intermediate_size=100, impl="fused").to(device, dtype)
    x = torch.randn(2, tokens, 300).to(device, dtype).requires_grad_()
    gate, up, down = (layer.weight.double().T for layer in (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
    expected = (F.silu(x.double() @ gate) * (x.double() @ up)) @ down
    with torch.no_grad():
        assert_agree(mlp(x), expected, tolerance)
    assert_same_with_gradients([mlp(x)], [expected], [x, *mlp.parameters()], tolerance)


def test_the_backward_uses_the_weights_that_the_forward_was_given(device):
    mlp, x = GatedMLP(8, intermediate_size=16, impl="fused").to(device), torch.randn(20, 8, device=device)
    other = copy.deepcopy(mlp)
    for parameter in other.parameters():
        parameter.data.normal_()
    y = torch.func.functional_call(mlp, dict(other.named_parameters()), x)
    assert_same_with_gradients([y], [other(x)], list(other.parameters()), 1e-6)


def test_impl_rules():
    x = torch.ones(2, 8, device="meta")
    for module in (RMSNorm(8, impl="fused"), GatedMLP(8, impl="fused")):
        with pytest.raises(RuntimeError, match="needs tensors on a CUDA GPU"):
            module.to("meta")(x)
    assert GatedMLP(8, fuse_swiglu=False, impl="fused").to("meta")(x).shape == x.shape


@dtypes
def test_l2norm(device, dtype, tolerance):
    x = draw(device, dtype)[0]
    assert (l2norm(x).dtype, l2norm(x, output_dtype=torch.float32).dtype) == (dtype, torch.float32)
    assert_agree(l2norm(x, 1e6), x / (x.double().square().sum(-1, keepdim=True) + 1e6).sqrt(), tolerance)


def test_mlp(device):
    mlp, x = GatedMLP(48).to(device), draw(device, torch.float32)[0] / 300
    assert_agree(
        mlp(x, seq_idx=x), (F.silu(x @ mlp.gate_proj.weight.T) * (x @ mlp.up_proj.weight.T)) @ mlp.down_proj.weight.T
    )
    with pytest.raises(TypeError, match="residual"):
        mlp(x, residual=x)
    with torch.device("meta"):
        assert [GatedMLP(1024, *sizes).up_proj.out_features for sizes in ((), (2,), (2, 100))] == [2816, 1536, 100]


def test_bad_input_is_refused():
    x = torch.ones(2, 8)
    for message, call in {
        "got 'relu'": lambda: rms_norm_gated(x, x, None, None, "relu"),
        "g must be a tensor": lambda: rms_norm_gated(x, None, None, None),
        r"x must have shape \[..., D\]": lambda: rms_norm_gated(x[0, 0], x[0, 0], None, None),
        r"weight must have shape \[8\]": lambda: rms_norm_gated(x, x, x, None),
        r"bias must have shape \[8\]": lambda: rms_norm_gated(x, x, None, torch.ones(1)),
        "hidden_act": lambda: GatedMLP(8, hidden_act="powlu"),
        "activation": lambda: FusedRMSNormGated(8, activation="relu"),
        "hidden_size": lambda: RMSNorm(8)(torch.ones(4)),
        "g must have": lambda: FusedRMSNormGated(8)(torch.ones(2, 8), torch.ones(8)),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_the_returned_sum_is_a_tensor_of_its_own(device, impl):
    x = torch.ones(2, 48, device=device)
    RMSNorm(48, device=device, impl=impl)(x, prenorm=True)[1].add_(1)
    assert (x == 1).all()


def test_the_kernels_refuse_a_second_derivative(device):
    x = torch.randn(2, 48, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="impl='reference'"):
        torch.autograd.grad(RMSNorm(48, device=device, impl="fused")(x).sum(), x, create_graph=True)
