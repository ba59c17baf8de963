"""RMS norms, computed in float32 and returned in the input's dtype."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from fla.modules.backend import IMPLS, fused, kernels, runs_kernels
from fla.modules.inputs import NormOptions
from fla.modules.projection import are_bare
from fla.modules.scaled import WIDEST_HEAD, are_bare_scaled, scaled_norm
from fla.ops.checks import check_tensor
from fla.ops.inputs import Impl
from fla.runtime.modules import unmodified_weights
from fla.utils import autocast_dtype, check_choice, check_flags, widened

GATE_ACTIVATIONS = ("swish", "silu", "sigmoid")


def reference(options: NormOptions, x: Tensor, *others: Tensor | None) -> tuple[Tensor, Any]:
    """s = x + residual;  y = (s / sqrt(mean(s²) + eps) * weight + bias) * act(gate)"""
    residual, gate, weight, bias = others
    total = widened(x) if residual is None else widened(x) + residual
    if weight is not None:
        weight = weight.to(total.dtype) + options.offset if options.offset else weight.to(total.dtype)
    y = F.rms_norm(total, x.shape[-1:], weight, options.eps)
    if bias is not None:
        y = y + bias
    if gate is not None:
        y = y * (torch.sigmoid if options.gate == "sigmoid" else F.silu)(widened(gate))
    return y.to(options.dtype), options.total_dtype and total.to(options.total_dtype, copy=total is x)


class Norm(NamedTuple):
    """The snapshot of a norm."""

    weight: Tensor | None
    bias: Tensor | None
    hidden_size: int
    eps: float
    activation: str | None
    impl: Impl | str | None
    offset: float = 0.0  # It is added to the weight.

    def __call__(
        self,
        x: Tensor,
        gate: Tensor | None = None,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
        in_block: torch.dtype | None = None,
    ) -> Any:
        """`in_block` is the result's dtype for `add_and_normalize`, which has found that the kernels run."""
        if x.shape[-1:] != (self.hidden_size,):
            raise ValueError(f"x must end in hidden_size = {self.hidden_size}, got shape {tuple(x.shape)}")
        for name, other in (("g", gate), ("residual", residual)):
            if other is not None and other.shape != x.shape:
                raise ValueError(f"{name} must have x's shape {tuple(x.shape)}, got {tuple(other.shape)}")
        total_dtype = residual.dtype if residual is not None else torch.float32 if residual_in_fp32 else x.dtype
        dtypes = in_block or x.dtype, total_dtype if prenorm else None
        options = NormOptions(self.eps, self.activation, *dtypes, in_block is not None, self.offset)
        inputs = x, residual, gate, self.weight, self.bias
        if in_block or runs_kernels(self.impl, x):
            y, total = fused(kernels().norm_forward, kernels().norm_backward, options, *inputs)
        else:
            y, total = reference(options, *inputs)
        return (y, total) if prenorm else y


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
    *,
    impl: Impl | str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`FusedRMSNormGated` as a function of x and g `[..., D]`, and weight and bias `[D]`. The bias is gated too."""
    check_choice("activation", activation, GATE_ACTIVATIONS)
    if check_tensor("x", x).ndim == 0:
        raise ValueError("x must have shape [..., D], got []")
    check_tensor("g", g, device=x.device)
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_tensor(name, parameter, [x.shape[-1]], x.device)
    return Norm(weight, bias, x.shape[-1], float(eps), activation, impl)(x, g, residual, prenorm, residual_in_fp32)


class BaseRMSNorm(nn.Module):
    activation: str | None = None
    bias: Tensor | None

    def __init__(
        self, hidden_size: int, affine: bool, bias: bool, eps: float, impl: Impl | str | None, **factory: Any
    ) -> None:
        super().__init__()
        check_choice("impl", impl, IMPLS)
        check_flags(elementwise_affine=affine, bias=bias)
        self.hidden_size, self.elementwise_affine, self.eps, self.impl = hidden_size, affine, eps, impl
        self.weight = nn.Parameter(torch.ones(hidden_size, **factory)) if affine else None
        self.register_parameter("bias", nn.Parameter(torch.zeros(hidden_size, **factory)) if affine and bias else None)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}"

    def _snapshot(self, weight: Tensor | None, bias: Tensor | None) -> Norm:
        return Norm(weight, bias, self.hidden_size, float(self.eps), self.activation, self.impl)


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
        *,
        impl: Impl | str | None = None,
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, bias, eps, impl, device=device, dtype=dtype)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        return self._snapshot(self.weight, self.bias)(x, None, residual, prenorm, residual_in_fp32)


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
        *,
        impl: Impl | str | None = None,
    ) -> None:
        check_choice("activation", activation, GATE_ACTIVATIONS)
        super().__init__(hidden_size, elementwise_affine, False, eps, impl, device=device, dtype=dtype)
        self.activation = activation

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        return self._snapshot(self.weight, self.bias)(x, g, residual, prenorm, residual_in_fp32)


def snapshot_norm(module: Any, kind: type[BaseRMSNorm]) -> Any:
    """A `Norm` if the module is an unmodified `kind`, and else the module itself."""
    return module._snapshot(*weights) if (weights := unmodified_weights(module, kind)) else module


def normalize_and_project(norm: Any, x: Tensor, gate: Tensor | None, linear: Any) -> Tensor:
    """`linear(norm(x, gate).flatten(2))` for heads `[B, T, H, D]`. Between snapshots nothing is kept."""
    if type(norm) is Norm and runs_kernels(norm.impl, x):
        options, k = NormOptions(norm.eps, norm.activation, x.dtype, None, False, norm.offset), kernels()
        inputs = x, None, gate, norm.weight, norm.bias
        if are_bare(x.flatten(2), linear):
            return fused(
                k.norm_linear_forward, k.norm_linear_backward, (options, linear.form()), inputs, linear.matrices()
            )[0]
        if are_bare_scaled(linear) and x.shape[-1] <= WIDEST_HEAD:
            return scaled_norm(options._replace(dtype=autocast_dtype(x)), inputs, linear)
    return linear((norm(x) if gate is None else norm(x, gate)).flatten(2))


def add_and_normalize(
    norm: Any, x: Tensor, residual: Tensor | None = None, casts: bool = True
) -> tuple[Tensor, Tensor]:
    """`norm(s)`, for linear layers to read, and `s = x + residual`.

    A snapshot does it in one pass with autocast's cast, and its backward adds up the two results' gradients.
    """
    if type(norm) is RMSNorm and runs_kernels(norm.impl, x):
        norm = snapshot_norm(norm, RMSNorm)
    if type(norm) is Norm:
        dtype = autocast_dtype(x) if casts else (x if residual is None else residual).dtype
        return norm(x, None, residual, prenorm=True, in_block=dtype)
    total = x if residual is None else residual + x
    return norm(total), total
