"""The cross entropy losses as modules, with flash-linear-attention's arguments. They shift no labels."""

from typing import Any

import torch
from torch import Tensor, nn

from fla.modules.backend import IMPLS
from fla.modules.inputs import LossTerms
from fla.modules.loss import IGNORED, divisor, linear_cross_entropy, token_losses
from fla.modules.projection import Linear
from fla.ops.inputs import Impl
from fla.utils import check_choice, check_positive


class BaseLoss(nn.Module):
    def __init__(
        self, ignore_index: int, reduction: str, terms: LossTerms, impl: Impl | str | None, **absent: Any
    ) -> None:
        super().__init__()
        for name, value in absent.items():
            check_choice(name, value or None, [None])
        check_choice("reduction", reduction, ["mean", "sum", "none"])
        check_choice("impl", impl, IMPLS)
        check_positive(logit_scale=terms.scale)
        if not 0 <= terms.smoothing <= 1:
            raise ValueError(f"label_smoothing must be between 0 and 1, got {terms.smoothing!r}")
        self.ignore_index, self.reduction, self.impl = ignore_index, reduction, impl
        self.label_smoothing, self.logit_scale, self.lse_square_scale = terms

    def _terms(self) -> LossTerms:
        return LossTerms(float(self.label_smoothing), float(self.logit_scale), float(self.lse_square_scale))

    def _targets(self, x: Tensor, target: Tensor) -> Tensor:
        is_flat = x.ndim == 2 or target.ndim == 1
        if x.ndim < 2 or not (x.shape[:-1].numel() == target.numel() if is_flat else x.shape[:-1] == target.shape):
            raise ValueError(
                f"target must have one label for each token of {tuple(x.shape)}, got {tuple(target.shape)}"
            )
        if self.ignore_index == IGNORED:
            return target
        return target.long().masked_fill(target == self.ignore_index, IGNORED)


class FusedCrossEntropyLoss(BaseLoss):
    """`F.cross_entropy(logit_scale * input, target)` in float32, plus `lse_square_scale * logsumexp²` for each token.

    `input` is `[N, V]` and `target` `[N]`. The mean over no tokens is 0. `inplace_backward` has no effect.
    """

    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        logit_softcapping: float | None = None,
        inplace_backward: bool = False,
        process_group: Any = None,
        return_z_loss: bool = False,
        *,
        impl: Impl | str | None = None,
    ) -> None:
        absent = {
            "logit_softcapping": logit_softcapping,
            "process_group": process_group,
            "return_z_loss": return_z_loss,
        }
        super().__init__(
            ignore_index, reduction, LossTerms(label_smoothing, logit_scale, lse_square_scale), impl, **absent
        )

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        targets = self._targets(input, target)
        losses = token_losses(input, targets, None, self.impl, self._terms()).view(target.shape)
        if self.reduction == "none":
            return losses
        return losses.sum() / (divisor(targets, None) if self.reduction == "mean" else 1)


class FusedLinearCrossEntropyLoss(BaseLoss):
    """The same loss of `F.linear(x, weight, bias)`, whose logits exist only a slice at a time.

    x is `[B, T, D]`, `target` `[B, T]` and `weight` `[V, D]`. `use_l2warp` adds `l2_penalty_factor * z / (B * T)` to
    the gradient of each token's top logit z. `num_chunks` and `accumulate_grad_in_fp32` have no effect.
    """

    def __init__(
        self,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        logit_softcapping: float | None = None,
        num_chunks: int = 8,
        reduction: str = "mean",
        use_l2warp: bool = False,
        l2_penalty_factor: float = 1e-4,
        accumulate_grad_in_fp32: bool = True,
        process_group: Any = None,
        *,
        impl: Impl | str | None = None,
    ) -> None:
        absent = {"logit_softcapping": logit_softcapping, "process_group": process_group}
        super().__init__(ignore_index, reduction, LossTerms(label_smoothing, logit_scale), impl, **absent)
        self.use_l2warp, self.l2_penalty_factor = use_l2warp, l2_penalty_factor

    def forward(self, x: Tensor, target: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        targets = self._targets(x, target)
        if not torch.is_autocast_enabled(x.device.type):
            weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
        count = divisor(targets, None) if self.reduction == "mean" else 1
        l2warp = self.l2_penalty_factor / max(targets.numel(), 1) * count if self.use_l2warp else None
        options: dict[str, Any] = {"terms": self._terms(), "sums": self.reduction != "none"}
        loss = linear_cross_entropy(Linear(weight, bias), x, targets, len(weight), l2warp, self.impl, **options)
        return loss.view(target.shape) if self.reduction == "none" else loss / count
