"""The language-modelling loss."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fla.utils import widened

IGNORED = -100
LOGITS_AT_ONCE = 2**26


def next_token_targets(labels: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Shift labels `[B, T]` left by one. No token predicts across the end of a row or of a packed document."""
    targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
    if cu_seqlens is None:
        return targets
    cu_seqlens = cu_seqlens.to(labels.device)
    token = torch.arange(labels.numel(), device=labels.device).view(labels.shape)
    end = cu_seqlens[torch.bucketize(token, cu_seqlens, right=True).clamp(max=len(cu_seqlens) - 1)]
    return targets.masked_fill(token + 1 >= end, IGNORED)


def cross_entropy(logits: Tensor, targets: Tensor, l2warp: float | Tensor | None = None) -> Tensor:
    """The loss summed over tokens. `l2warp * z` joins the gradient of each token's top logit z, but not the value."""
    logits = logits.flatten(0, -2)
    loss = F.cross_entropy(widened(logits), targets.flatten().to(logits.device), ignore_index=IGNORED, reduction="sum")
    if l2warp is None:
        return loss
    l2warp = l2warp.to(logits.device) if isinstance(l2warp, Tensor) else l2warp
    penalty = widened(logits.max(-1).values).square().sum() * l2warp / 2
    return loss + (penalty - penalty.detach())


def linear_cross_entropy(
    head: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor, vocab_size: int, l2warp: float | Tensor | None
) -> Tensor:
    """`cross_entropy(head(hidden), targets)` a slice of tokens at a time; the backward forms each slice's logits again.

    It calls the head and does not read its weight, so adapters and hooks on the head take part.
    """

    def slice_loss(hidden: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(head(hidden), targets, l2warp)

    tokens = max(1, LOGITS_AT_ONCE // vocab_size)
    if targets.numel() <= tokens:
        return slice_loss(hidden, targets)
    slices = zip(hidden.flatten(0, -2).split(tokens), targets.flatten().split(tokens), strict=True)
    return torch.stack([checkpoint(slice_loss, *pair, use_reentrant=False) for pair in slices]).sum()
