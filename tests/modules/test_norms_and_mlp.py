import pytest
import torch
import torch.nn.functional as F

from fla.modules import FusedRMSNormGated, GatedMLP, RMSNorm
from fla.modules.l2norm import l2norm
from tests.layers.common import assert_agree, rms_norm

dtypes = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 4e-3), (torch.float16, 5e-4)]
)


def draw(device, dtype):
    """Three tensors, large enough that their squares overflow float16."""
    torch.manual_seed(0)
    return (300 * torch.randn(3, 2, 5, 48)).to(device, dtype)


@dtypes
def test_rms_norm(device, dtype, tolerance):
    x, residual, _ = draw(device, dtype)
    norm = RMSNorm(48, bias=True, eps=1e4, device=device, dtype=dtype)
    assert (norm.weight == 1).all() and (norm.bias == 0).all()
    for parameter in norm.parameters():
        parameter.data.normal_()
    y, total = norm(x, residual.float(), prenorm=True)
    assert (y.dtype, total.dtype) == (dtype, torch.float32)
    assert_agree(total, x.double() + residual, 1e-6)
    assert_agree(y, rms_norm(x.double() + residual, norm.weight, 1e4) + norm.bias, tolerance)
    assert norm(x, prenorm=True)[1].dtype == dtype
    assert norm(x, prenorm=True, residual_in_fp32=True)[1].dtype == torch.float32
    assert_agree(RMSNorm(48, elementwise_affine=False)(x), rms_norm(x.double(), 1, 1e-5), tolerance)


@dtypes
@pytest.mark.parametrize(("activation", "gate"), [("swish", F.silu), ("silu", F.silu), ("sigmoid", torch.sigmoid)])
def test_gated_norm(device, dtype, tolerance, activation, gate):
    x, residual, g = draw(device, dtype)
    g = g / 300
    norm = FusedRMSNormGated(48, activation=activation, device=device)
    norm.weight.data.normal_()
    y = norm(x, g, residual)
    assert y.dtype == dtype and list(norm.state_dict()) == ["weight"]
    assert_agree(y, rms_norm(x.double() + residual, norm.weight, 1e-5) * gate(g.double()), tolerance)


@dtypes
def test_l2norm(device, dtype, tolerance):
    x = draw(device, dtype)[0]
    assert (l2norm(x).dtype, l2norm(x, output_dtype=torch.float32).dtype) == (dtype, torch.float32)
    assert_agree(l2norm(x, 1e6), x / (x.double().square().sum(-1, keepdim=True) + 1e6).sqrt(), tolerance)


def test_mlp(device):
    mlp, x = GatedMLP(48).to(device), draw(device, torch.float32)[0] / 300
    assert_agree(
        mlp(x, unknown=1), (F.silu(x @ mlp.gate_proj.weight.T) * (x @ mlp.up_proj.weight.T)) @ mlp.down_proj.weight.T
    )
    with torch.device("meta"):
        assert [GatedMLP(1024, *sizes).up_proj.out_features for sizes in ((), (2,), (2, 100))] == [2816, 1536, 100]


def test_bad_input_is_refused():
    for message, call in {
        "hidden_act": lambda: GatedMLP(8, hidden_act="powlu"),
        "activation": lambda: FusedRMSNormGated(8, activation="relu"),
        "hidden_size": lambda: RMSNorm(8)(torch.ones(4)),
        "g must have": lambda: FusedRMSNormGated(8)(torch.ones(2, 8), torch.ones(8)),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
