import pytest
import torch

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
