import pytest
import torch
from torch import nn

from fla.modules.embedding import embed
from tests.layers.common import assert_agree

SIZES = [(11, 600, 40), (11, 16, 0), pytest.param(32000, 2048, 20000, marks=pytest.mark.gpu)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-3)])
@pytest.mark.parametrize("padding", [None, 1, -1])
@pytest.mark.parametrize(("words", "width", "length"), SIZES)
def test_gradient(device, dtype, tolerance, padding, words, width, length, replays):
    module = nn.Embedding(words, width, device=device, dtype=dtype)
    module.padding_idx = padding
    for seed in range(3):
        torch.manual_seed(seed)
        ids = (words * torch.rand(length, 2, device=device) ** 4).long().T  # Some words are frequent, some absent.
        y, dy = embed(module, ids, "fused"), torch.randn(2, length, width).to(device, dtype)
        assert torch.equal(y, module(ids)) and y.grad_fn.name() == "EmbedBackward"
        nn.init.normal_(module.weight)  # The backward has no need of it.
        expected = torch.zeros(words, width).double().to(device).index_add_(0, ids.flatten(), dy.flatten(0, 1).double())
        if padding is not None:
            expected[padding] = 0
        assert_agree(torch.autograd.grad(y, module.weight, dy)[0], expected, tolerance)
    assert replays


@pytest.mark.parametrize("option", [{"max_norm": 1.0}, {"scale_grad_by_freq": True}, {"sparse": True}])
def test_options_are_heeded(device, option):
    module, ids = nn.Embedding(5, 16, **option, device=device), torch.tensor([[1, 1, 3]], device=device)
    results = embed(module, ids, "fused"), module(ids)
    found, expected = (torch.autograd.grad(y.sum(), module.weight)[0] for y in results)
    assert_agree(*results)
    assert found.layout == expected.layout and torch.equal(found.to_dense(), expected.to_dense())
