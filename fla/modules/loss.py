"""The language-modelling loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fla.modules.backend import fused, kernels, runs_kernels
from fla.modules.projection import are_bare, snapshot_linear
from fla.ops.cp import FLACPContext, library
from fla.ops.inputs import Impl
from fla.runtime.autograd import once_differentiable
from fla.runtime.modules import has_peft_hooks
from fla.utils import autocast_once, widened

IGNORED = -100
LOGITS_AT_ONCE = 2**27
FLOAT16_SCALE = 256  # Keeps small probabilities from underflowing before a loss scaler is heard


def next_token_targets(labels: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Shift labels `[B, T]` left by one. No token predicts across the end of a row or of a packed document."""
    targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED)[:, : labels.shape[1]]  # An empty row stays so.
    if cu_seqlens is None:
        return targets
    cu_seqlens = cu_seqlens.to(labels.device)
    token = torch.arange(labels.numel(), device=labels.device).view(labels.shape)
    end = cu_seqlens[torch.bucketize(token, cu_seqlens, right=True).clamp(max=len(cu_seqlens) - 1)]
    return targets.masked_fill(token + 1 >= end, IGNORED)


def with_seam_target(targets: Tensor, labels: Tensor, context: FLACPContext, hidden: Tensor) -> Tensor:
    """A rank's last token predicts the next rank's first label, unless that starts a document, as rank 0's does."""
    first = labels[:, :1].to(hidden.device).masked_fill(context.start_position == 0, IGNORED)
    following = library.all_gather(first, context.group_name, hidden.detach())[(context.rank + 1) % context.world_size]
    return torch.cat([targets[:, :-1].to(hidden.device), following], dim=1)


def count_on_all_ranks(targets: Tensor, context: FLACPContext, hidden: Tensor) -> Tensor:
    """The divisor of the mean loss."""
    own = (targets != IGNORED).sum().to(hidden.device)
    return library.all_gather(own, context.group_name, hidden.detach()).sum().clamp(min=1)


def flat_targets(targets: Tensor, l2warp: float | Tensor | None, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The targets and the warp's factor, on x's device."""
    if targets.is_floating_point():
        raise ValueError(f"labels must be integers, got {targets.dtype}")
    l2warp = l2warp.to(x.device) if isinstance(l2warp, Tensor) else l2warp
    factor = None if l2warp is None else x.new_ones((), dtype=torch.float32) * l2warp
    return targets.flatten().to(x.device, torch.long), factor


def cross_entropy(logits: Tensor, targets: Tensor, l2warp: float | Tensor | None, impl: Impl | str | None) -> Tensor:
    """The loss summed over tokens. `l2warp * z` joins the gradient of each token's top logit z, but not the value."""
    logits, (targets, factor) = logits.flatten(0, -2), flat_targets(targets, l2warp, logits)
    if runs_kernels(impl, logits):
        k = kernels()
        return fused(k.cross_entropy_forward, k.cross_entropy_backward, IGNORED, logits, targets, factor)[0].sum()
    loss = F.cross_entropy(widened(logits), targets, ignore_index=IGNORED, reduction="sum")
    if factor is None:
        return loss
    penalty = widened(logits.max(-1).values).square().sum() * factor / 2
    return loss + (penalty - penalty.detach())


class LinearCrossEntropy(torch.autograd.Function):
    """The forward finds the gradients while it has the logits, which spares forming those again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: tuple, size: int, wanted: tuple[bool, bool]
    ) -> Tensor:
        ctx.scale = FLOAT16_SCALE if hidden.dtype == torch.float16 else 1
        loss, *grads = kernels().linear_cross_entropy(hidden, weight, *labels, IGNORED, size, wanted, ctx.scale)
        ctx.dtypes = hidden.dtype, weight.dtype
        ctx.save_for_backward(*grads)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        pairs, dloss = zip(ctx.saved_tensors, ctx.dtypes, strict=True), dloss / ctx.scale
        return *(x if x is None else kernels().rescale(x, dloss, dtype) for x, dtype in pairs), None, None, None


def linear_cross_entropy(
    head: nn.Module,
    hidden: Tensor,
    targets: Tensor,
    vocab_size: int,
    l2warp: float | Tensor | None,
    impl: Impl | str | None,
) -> Tensor:
    """`cross_entropy(head(hidden), targets)`, a slice of tokens at a time.

    A head with adapters or hooks is called, so that they take part, and the backward forms its logits again.
    """
    tokens = 1 << (max(1, LOGITS_AT_ONCE // vocab_size).bit_length() - 1)  # A power of two, to fill the products' tiles
    hidden = autocast_once(hidden)
    if runs_kernels(impl, hidden) and are_bare(hidden, snapshot_linear(head)):
        wanted = tuple(torch.is_grad_enabled() and x.requires_grad for x in (hidden, head.weight))
        labels = flat_targets(targets, l2warp, hidden)
        return LinearCrossEntropy.apply(hidden.flatten(0, -2), head.weight, labels, tokens, wanted)

    def slice_loss(hidden: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(head(hidden), targets, l2warp, impl)

    if targets.numel() <= tokens or has_peft_hooks(head):
        return slice_loss(hidden, targets)
    slices = zip(hidden.flatten(0, -2).split(tokens), targets.flatten().split(tokens), strict=True)
    return torch.stack([checkpoint(slice_loss, *pair, use_reentrant=False) for pair in slices]).sum()
