"""The language-modelling loss."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fla.modules.backend import fused, kernels, runs_kernels
from fla.modules.inputs import IGNORED, LossTerms
from fla.modules.projection import are_bare, snapshot_linear
from fla.ops.cp import FLACPContext, library
from fla.ops.inputs import Impl
from fla.runtime.autograd import once_differentiable
from fla.runtime.modules import has_peft_hooks
from fla.runtime.tracing import can_wait
from fla.utils import autocast_once, widened

PLAIN = LossTerms()
LOGITS_AT_ONCE = 2**27
TILE = 128  # Tokens, in a matmul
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


def across_ranks(targets: Tensor, labels: Tensor | None, count: Any, context: FLACPContext, after: Tensor) -> tuple:
    """A rank's targets, and the divisor of the mean loss. The collectives follow those that made `after`.

    With `labels`, its last token predicts the next rank's first label, unless that starts a document, as rank 0's does.
    """
    if targets.numel() != context.length:
        raise ValueError(f"shift_labels must be this rank's {(1, context.length)}, got {tuple(targets.shape)}")
    targets, name, after = targets.to(after.device), context.group_name, after.detach()
    if context.world_size > 1 and labels is not None:
        first = labels[:, :1].to(after.device).masked_fill(context.start_position == 0, IGNORED)
        following = library.all_gather(first, name, after)[(context.rank + 1) % context.world_size]
        targets = torch.cat([targets[:, :-1], following], dim=1)
    if context.world_size > 1 and count is None:
        count = library.all_gather((targets != IGNORED).sum(), name, after).sum().clamp(min=1)
    return targets, count


def divisor(targets: Tensor, count: int | Tensor | None) -> int | Tensor:
    return (targets != IGNORED).sum().clamp(min=1) if count is None else count


def divided(total: Tensor, targets: Tensor, count: int | Tensor | None) -> Tensor:
    """A summed loss over `count` or, without one, over the number of targets."""
    return total / (count.to(total.device) if isinstance(count := divisor(targets, count), Tensor) else count)


def scored_tokens(targets: Tensor) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """A function that drops most of the hidden states and targets that the loss ignores.

    Their number is on its way to the host during the forward pass, so the GPU is not left idle for it.
    """
    flat, counted = targets.flatten(), None
    if not can_wait(flat):
        return lambda hidden: (hidden, targets)
    count = (flat != IGNORED).sum().to("cpu", non_blocking=flat.is_cuda)
    if flat.is_cuda:
        counted = torch.cuda.current_stream(flat.device).record_event()

    def select(hidden: Tensor) -> tuple[Tensor, Tensor]:
        if counted is not None:
            counted.synchronize()
        if (size := (int(count) // TILE + 1) * TILE) >= len(flat):
            return hidden, targets
        chosen = (flat == IGNORED).argsort(stable=True)[:size]
        return hidden.flatten(0, -2).index_select(0, chosen.to(hidden.device)), flat[chosen]

    return select


def flat_targets(targets: Tensor, l2warp: float | Tensor | None, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The targets and the warp's factor, on x's device."""
    if targets.is_floating_point():
        raise ValueError(f"labels must be integers, got {targets.dtype}")
    l2warp = l2warp.to(x.device) if isinstance(l2warp, Tensor) else l2warp
    factor = None if l2warp is None else x.new_ones((), dtype=torch.float32) * l2warp
    return targets.flatten().to(x.device, torch.long), factor


def token_losses(
    logits: Tensor, targets: Tensor, l2warp: float | Tensor | None, impl: Impl | str | None, terms: LossTerms = PLAIN
) -> Tensor:
    """Each token's loss. `l2warp * z` joins the gradient of its top logit z, but not the value."""
    logits, (targets, factor) = logits.flatten(0, -2), flat_targets(targets, l2warp, logits)
    if runs_kernels(impl, logits):
        return fused(kernels().cross_entropy_forward, kernels().cross_entropy_backward, terms, logits, targets, factor)[
            0
        ]
    scaled = widened(logits) if terms.scale == 1 else widened(logits) * terms.scale
    losses = F.cross_entropy(scaled, targets, ignore_index=IGNORED, reduction="none", label_smoothing=terms.smoothing)
    if terms.square:
        losses = losses + terms.square * scaled.logsumexp(1).square().where(targets != IGNORED, 0)
    if factor is None:
        return losses
    penalty = widened(logits.max(-1).values).square() * factor / 2
    return losses + (penalty - penalty.detach())


def cross_entropy(logits: Tensor, targets: Tensor, l2warp: float | Tensor | None, impl: Impl | str | None) -> Tensor:
    """The loss summed over tokens."""
    return token_losses(logits, targets, l2warp, impl).sum()


class LinearCrossEntropy(torch.autograd.Function):
    """The forward finds the gradients while it has the logits, which spares forming those again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: tuple, size: int, wanted: tuple[bool, bool]
    ) -> Tensor:
        ctx.scale = FLOAT16_SCALE if hidden.dtype == torch.float16 else 1
        loss, *grads = kernels().linear_cross_entropy(hidden, weight, *labels, size, wanted, ctx.scale)
        ctx.dtypes = hidden.dtype, weight.dtype
        ctx.save_for_backward(*grads)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        pairs, dloss = zip(ctx.saved_tensors, ctx.dtypes, strict=True), dloss / ctx.scale
        return *(x if x is None else kernels().rescale(x, dloss, dtype) for x, dtype in pairs), None, None, None


def linear_cross_entropy(
    head: Any,
    hidden: Tensor,
    targets: Tensor,
    vocab_size: int,
    l2warp: float | Tensor | None,
    impl: Impl | str | None,
    least: int = 1,
    terms: LossTerms = PLAIN,
    sums: bool = True,
) -> Tensor:
    """`cross_entropy(head(hidden), targets)`, a slice of at `least` so many tokens at a time. Or each token's loss.

    A head with adapters or hooks is called, so that they take part, and the backward forms its logits again.
    """
    tokens = 1 << (max(1, LOGITS_AT_ONCE // vocab_size).bit_length() - 1)  # A power of two, to fill the products' tiles
    tokens, hidden, bare = max(tokens, least), autocast_once(hidden), snapshot_linear(head)
    if runs_kernels(impl, hidden) and are_bare(hidden, bare) and bare.down is None and sums:
        wanted = tuple(torch.is_grad_enabled() and x.requires_grad for x in (hidden, bare.weight))
        labels = *flat_targets(targets, l2warp, hidden), terms
        return LinearCrossEntropy.apply(hidden.flatten(0, -2), bare.weight, labels, tokens, wanted)

    def slice_loss(hidden: Tensor, targets: Tensor) -> Tensor:
        losses = token_losses(head(hidden), targets, l2warp, impl, terms)
        return losses.sum() if sums else losses

    if targets.numel() <= tokens or (not isinstance(head, tuple) and has_peft_hooks(head)):
        return slice_loss(hidden, targets)
    slices = zip(hidden.flatten(0, -2).split(tokens), targets.flatten().split(tokens), strict=True)
    found = [checkpoint(slice_loss, *pair, use_reentrant=False) for pair in slices]
    return torch.stack(found).sum() if sums else torch.cat(found)
