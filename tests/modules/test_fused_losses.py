"""The two losses as modules, against `F.cross_entropy` in float64."""

import pytest
import torch
import torch.nn.functional as F

from fla.modules import FusedCrossEntropyLoss, FusedLinearCrossEntropyLoss, loss
from tests.layers.common import assert_agree

CASES = [
    {},
    {"reduction": "sum", "label_smoothing": 0.1, "logit_scale": 0.5},
    {"reduction": "none", "ignore_index": 3, "label_smoothing": 0.2},
]


def draw(device, options, *shapes):
    torch.manual_seed(0)
    tensors = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    targets = torch.tensor([[4, 0, 3, 49, 7], [3, 1, 1, 20, 9]], device=device)
    return (
        tensors,
        [x.detach().double().requires_grad_() for x in tensors],
        targets.where(targets != 3, options.get("ignore_index", -100)),
    )


def formula(logits, targets, reduction="mean", logit_scale=1.0, lse_square_scale=0.0, ignore_index=-100, **options):
    logits, counts = logits.flatten(0, -2) * logit_scale, targets != ignore_index
    losses = F.cross_entropy(logits, targets.flatten(), reduction="none", ignore_index=ignore_index, **options)
    losses = (losses + lse_square_scale * logits.logsumexp(1) ** 2).view(targets.shape) * counts
    return losses if reduction == "none" else losses.sum() / (counts.sum() if reduction == "mean" else 1)


def assert_alike(ours, theirs, tensors, exact, more=0):
    assert_agree(ours, theirs, 1e-5)
    weights = torch.rand_like(ours) if ours.ndim else torch.ones_like(ours)
    wanted = torch.autograd.grad((theirs * weights).sum() + more, exact)
    for grad, expected in zip(torch.autograd.grad(ours, tensors, weights), wanted, strict=True):
        assert_agree(grad, expected, 1e-5)


@pytest.mark.parametrize("options", [*CASES, {"lse_square_scale": 0.05, "logit_scale": 2.0, "inplace_backward": True}])
def test_on_logits(options, impl, device):
    tensors, exact, targets = draw(device, options, (10, 50))
    expected = formula(*exact, targets.flatten(), **{key: x for key, x in options.items() if key != "inplace_backward"})
    assert_alike(FusedCrossEntropyLoss(**options, impl=impl)(*tensors, targets.flatten()), expected, tensors, exact)


@pytest.mark.parametrize("bias", [[], [(50,)]], ids=["bare", "biased"])
@pytest.mark.parametrize("options", CASES)
def test_on_hidden_states_in_slices(options, bias, impl, device, monkeypatch):
    monkeypatch.setattr(loss, "LOGITS_AT_ONCE", 200)
    tensors, exact, targets = draw(device, options, (2, 5, 16), (50, 16), *bias)
    ours = FusedLinearCrossEntropyLoss(**options, impl=impl)(tensors[0], targets, *tensors[1:])
    assert_alike(ours, formula(F.linear(*exact), targets, **options), tensors, exact)


@pytest.mark.parametrize("options", CASES[:2])
def test_l2warp_pulls_down_each_top_logit(options, impl, device):
    tensors, exact, targets = draw(device, options, (2, 5, 16), (50, 16))
    ours = FusedLinearCrossEntropyLoss(**options, use_l2warp=True, l2_penalty_factor=0.3, impl=impl)
    penalty = 0.3 * F.linear(*exact).amax(2).square().mean() / 2
    assert_alike(
        ours(tensors[0], targets, tensors[1]), formula(F.linear(*exact), targets, **options), tensors, exact, penalty
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("logit_softcapping", 30.0),
        ("process_group", object()),
        ("return_z_loss", True),
        ("reduction", "max"),
        ("label_smoothing", 2),
    ],
)
def test_refusals_name_the_option(key, value):
    with pytest.raises(ValueError, match=key):
        FusedCrossEntropyLoss(**{key: value})


def test_labels_must_fit():
    with pytest.raises(ValueError, match="one label for each token"):
        FusedCrossEntropyLoss()(torch.ones(4, 9), torch.ones(3, dtype=torch.long))
    with pytest.raises(ValueError, match="one label for each token"):
        FusedLinearCrossEntropyLoss()(torch.ones(2, 5, 8), torch.ones(5, 2, dtype=torch.long), torch.ones(9, 8))
