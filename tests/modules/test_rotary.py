import pytest
import torch
import torch.nn.functional as F

from fla.modules.rotary import rotate
from tests.layers.common import assert_agree


@pytest.mark.parametrize(("size", "turned", "rows"), [(32, 32, 2), (48, 12, 1), (256, 64, 2)])
def test_rotation_and_its_gradient(size, turned, rows, impl, device):
    torch.manual_seed(0)
    q, k = (torch.randn(2, 9, heads, size, device=device, requires_grad=True) for heads in (3, 1))
    cos, sin = torch.randn(2, rows, 9, turned, device=device)
    matrix = torch.eye(size, device=device, dtype=torch.float64).repeat(rows, 9, 1, 1)
    for i in range(turned):
        matrix[..., i, i] = cos[..., i]
        matrix[..., i, (i + turned // 2) % turned] = sin[..., i] * (-1 if i < turned // 2 else 1)
    for x, y in zip((q, k), rotate(q, k, cos, sin, impl), strict=True):
        expected, dy = x.double() @ matrix.mT, torch.randn_like(x)
        assert_agree(y, expected)
        assert_agree(torch.autograd.grad(y, x, dy, retain_graph=True)[0], torch.autograd.grad(expected, x, dy)[0])


@pytest.mark.slow
@pytest.mark.parametrize(("heads", "turned"), [(2, 8), (2, 32), (1, 8)])
def test_a_compiled_token_reaches_attention_with_aligned_strides(heads, turned, monkeypatch):
    """Attention on a GPU refuses other strides, even along an axis of one token. The CPU's is only watched."""
    (q, k, v), (cos, sin) = torch.randn(3, 2, 1, heads, 32), torch.randn(2, 1, 1, turned)

    def attend(q, k, v):
        rotated = rotate(2 * q, 2 * k, cos, sin, "reference")
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (*rotated, v)))

    compiled, strides = torch.compile(attend, fullgraph=True, dynamic=False), []
    assert_agree(compiled(q, k, v), attend(q, k, v))
    op = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu

    def watched(q, k, *args, run=op.default, **kwargs):
        strides.extend([*q.stride()[:3], *k.stride()[:3]])
        return run(q, k, *args, **kwargs)

    monkeypatch.setattr(op, "default", watched)
    compiled(q, k, v)
    assert [stride % 8 for stride in strides] == [0] * 6
