import pytest
import torch
import torch.nn.functional as F

from fla.modules import loss
from tests.layers.common import assert_agree

dtypes = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 8e-3), (torch.float16, 1e-3)]
)


def draw_targets(device, tokens, words):
    torch.manual_seed(0)
    targets = torch.randint(words, (tokens,))
    targets[:3] = torch.tensor([-100, 0, words - 1])
    return targets.to(device)


def exact(logits, targets, l2warp):
    top = logits.max(-1).values.square().sum() * (l2warp or 0) / 2
    return F.cross_entropy(logits, targets, reduction="sum") + top - top.detach()


def assert_same_loss(actual, expected, inputs, tolerance):
    assert actual.dtype == torch.float32
    assert_agree(actual, expected, tolerance)
    for ours, wanted in zip(*(torch.autograd.grad(x * 0.3, inputs) for x in (actual, expected)), strict=True):
        assert_agree(ours, wanted, tolerance)


@dtypes
@pytest.mark.parametrize(("words", "l2warp"), [(100, None), (100, 0.1), (8200, 0.1), (16400, None)])
def test_cross_entropy(device, impl, dtype, tolerance, words, l2warp):
    targets, logits = draw_targets(device, 6, words), (3 * torch.randn(6, words)).to(device, dtype)
    logits[2, : words // 2] = -torch.inf
    logits[3] += 100
    logits[range(6), -1] += 4 * torch.arange(6, device=device) + 0.3
    targets[4] = logits[4].argmax()
    logits.requires_grad_()
    actual = loss.cross_entropy(logits, targets, l2warp, impl)
    assert_same_loss(actual, exact(logits.double(), targets, l2warp), [logits], tolerance)


@dtypes
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("frozen", [None, "head", "hidden"])
def test_linear_cross_entropy(device, impl, dtype, tolerance, autocast, frozen, monkeypatch):
    monkeypatch.setattr(loss, "LOGITS_AT_ONCE", 9 * 100)
    targets, stored = draw_targets(device, 21, 100), torch.float32 if autocast else dtype
    head = torch.nn.Linear(32, 100, bias=False).to(device, stored).requires_grad_(frozen != "head")
    hidden = torch.randn(21, 32).to(device, stored).requires_grad_(frozen != "hidden")
    with torch.autocast(device.type, dtype, enabled=autocast and dtype != torch.float32):
        actual = loss.linear_cross_entropy(head, hidden, targets, 100, None, impl)
        with torch.no_grad():
            assert loss.linear_cross_entropy(head, hidden, targets, 100, None, impl) == actual
    expected = exact(hidden.double() @ head.weight.double().T, targets, None)
    assert_same_loss(actual, expected, [x for x in (hidden, head.weight) if x.requires_grad], tolerance)


@pytest.mark.gpu
def test_real_sizes_never_hold_the_logits(device):
    targets, head = draw_targets(device, 20000, 32000), torch.nn.Linear(256, 32000, bias=False).to(device).bfloat16()
    hidden = torch.randn(20000, 256, device=device).bfloat16().requires_grad_()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    actual = loss.linear_cross_entropy(head, hidden, targets, 32000, None, "fused")
    assert torch.cuda.max_memory_allocated() - before < 20000 * 32000
    expected = exact(hidden.float() @ head.weight.float().T, targets, None)
    assert_same_loss(actual, expected, [hidden, head.weight], 8e-3)


def test_float16_keeps_small_probabilities(device):
    head = torch.nn.Linear(16, 100, bias=False).to(device, torch.float16)
    head.weight.data[1:], head.weight.data[0] = 0, 1.1
    hidden, targets = torch.ones(4, 16).to(head.weight), torch.zeros(4, dtype=torch.long, device=device)
    actual = loss.linear_cross_entropy(head, hidden, targets, 100, None, "fused")
    expected = exact(hidden.double() @ head.weight.double().T, targets, None)
    assert_agree(*(torch.autograd.grad(x * 2**16, head.weight)[0][1:] for x in (actual, expected)), 0.02)
