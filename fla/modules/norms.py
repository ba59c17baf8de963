"""RMS norms, computed in float32 and returned in the input's dtype."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from fla.utils import check_choice, widened

GATE_ACTIVATIONS = ("swish", "silu", "sigmoid")


class BaseRMSNorm(nn.Module):
    def __init__(
        self, hidden_size: int, affine: bool, bias: bool, eps: float, device: Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.elementwise_affine = affine
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype)) if affine else None
        self.bias = nn.Parameter(torch.zeros(hidden_size, device=device, dtype=dtype)) if affine and bias else None

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}"

    def _normalize(
        self, x: Tensor, gate: Tensor | None, residual: Tensor | None, prenorm: bool, residual_in_fp32: bool
    ) -> Tensor | tuple[Tensor, Tensor]:
        if x.shape[-1] != self.hidden_size:
            raise ValueError(f"x must end in hidden_size = {self.hidden_size}, got shape {tuple(x.shape)}")
        for name, other in (("g", gate), ("residual", residual)):
            if other is not None and other.shape != x.shape:
                raise ValueError(f"{name} must have x's shape {tuple(x.shape)}, got {tuple(other.shape)}")

        # s = x + residual;  y = (s / sqrt(mean(s²) + eps) * weight + bias) * gate
        total = widened(x) if residual is None else widened(x) + residual
        weight = None if self.weight is None else self.weight.to(total.dtype)
        y = F.rms_norm(total, (self.hidden_size,), weight, self.eps)
        if self.bias is not None:
            y = y + self.bias
        if gate is not None:
            y = y * gate
        if not prenorm:
            return y.to(x.dtype)
        total_dtype = residual.dtype if residual is not None else torch.float32 if residual_in_fp32 else x.dtype
        return y.to(x.dtype), total.to(total_dtype)


class RMSNorm(BaseRMSNorm):
    """`s / sqrt(mean(s²) + eps) * weight + bias`, where `s = x + residual`. With `prenorm` it also returns `s`."""

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        bias: bool = False,
        eps: float = 1e-5,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, bias, eps, device, dtype)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        return self._normalize(x, None, residual, prenorm, residual_in_fp32)


class FusedRMSNormGated(BaseRMSNorm):
    """`RMSNorm` without a bias, times `silu(g)` or `sigmoid(g)`."""

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_choice("activation", activation, GATE_ACTIVATIONS)
        super().__init__(hidden_size, elementwise_affine, False, eps, device, dtype)
        self.activation = activation

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        gate = torch.sigmoid(widened(g)) if self.activation == "sigmoid" else F.silu(widened(g))
        return self._normalize(x, gate, residual, prenorm, residual_in_fp32)
