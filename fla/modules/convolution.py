"""The short causal depthwise convolution.

    y[t] = act(bias + sum_j weight[:, j] * x[t - W + 1 + j]) + residual[t]

Its state `[N, D, W]` holds each sequence's last W inputs, oldest first.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.types import Device

from fla.modules.backend import IMPLS
from fla.modules.convolution_reference import zero_tail
from fla.modules.convolution_seam import across_seam
from fla.modules.convolve import convolve
from fla.modules.inputs import Branch, ConvolveOptions
from fla.ops.checks import BESIDE_OFFSETS, offsets_of
from fla.ops.cp.context import FLACPContext, check_share
from fla.ops.inputs import Impl, read_offsets
from fla.runtime.autograd import needs_grad
from fla.runtime.modules import has_peft_hooks, unmodified_weights
from fla.utils import check_choice, check_flags, check_keywords

__all__ = ["ShortConvolution", "causal_conv1d", "causal_conv1d_update"]

ACTIVATIONS = (None, "silu", "swish")
NO_ADAPTERS = (
    "PEFT's adapters for nn.Conv1d cannot wrap a ShortConvolution, which is causal and has a state: "
    "name it in modules_to_save, or its weight in LoRA's target_parameters"
)


def _add_residual(y: Tensor, residual: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    return y if residual is None else zero_tail((y + residual).to(y.dtype), cu_seqlens)


def _check_call(activation: str | None, weight: Tensor | None) -> Tensor:
    check_choice("activation", activation, ACTIVATIONS)
    if weight is None:
        raise ValueError("weight must be [D, W], got None")
    return weight


def _offsets(x: Tensor, cu_seqlens: Tensor | None, kwargs: dict[str, Any]) -> Tensor | None:
    """Honour `cu_seq_lens_q` and `seq_idx`, and refuse what else could change the result."""
    cu_seqlens = offsets_of(x, cu_seqlens, kwargs.pop("cu_seq_lens_q", None), kwargs.pop("seq_idx", None))
    # With `use_precomputed`, transformers' OLMo-Hybrid says that it passes a cache.
    check_keywords(kwargs, ("use_precomputed", *(() if cu_seqlens is None else BESIDE_OFFSETS)))
    return cu_seqlens


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    backend: str = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: FLACPContext | None = None,
    *,
    impl: Impl | str | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Convolve x `[B, T, D]` with weight `[D, W]`. Returns y and, if asked for, a new state `[N, D, W]`.

    With `cu_seqlens`, B is 1 and tokens past the last offset give zero. Offsets on the host are checked.
    With `cp_context`, x is one rank's share, and the context's offsets override `cu_seqlens`.
    `cu_seq_lens_q` and `seq_idx` mark sequences as in the ops. `backend` and `chunk_indices` have no effect.
    """
    cu_seqlens = _offsets(x, cu_seqlens, kwargs) if kwargs else cu_seqlens
    branch = Branch(x, _check_call(activation, weight), bias, initial_state)
    if cp_context is not None:
        check_share(cp_context, x, initial_state=initial_state, output_final_state=bool(output_final_state))
        (branch,), cu_seqlens = across_seam([branch], cp_context), cp_context.cu_seqlens
    elif cu_seqlens_cpu is not None and cu_seqlens is None:
        raise ValueError("cu_seqlens_cpu is a copy of cu_seqlens and needs it too, got cu_seqlens=None")
    elif cu_seqlens_cpu is not None and x.ndim == 3 and not torch.compiler.is_compiling():
        read_offsets(cu_seqlens_cpu, x.shape[1], "cu_seqlens_cpu")
    cu_seqlens = None if cu_seqlens is None else cu_seqlens.to(x.device)
    options = ConvolveOptions(activation is not None, bool(output_final_state))
    (y,), states = convolve([branch], options, impl, cu_seqlens)
    return _add_residual(y, residual, cu_seqlens), states[0] if output_final_state else None


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    impl: Impl | str | None = None,
) -> tuple[Tensor, Tensor]:
    """One token for each sequence: x is `[N, D]`, `[N, 1, D]` or `[1, N, D]`. Shifts the cache in place."""
    sequences, channels = cache.shape[:2]
    if x.shape not in ((sequences, channels), (sequences, 1, channels), (1, sequences, channels)):
        raise ValueError(f"x must hold one token for each row of the cache {tuple(cache.shape)}, got {tuple(x.shape)}")
    branch = Branch(x.reshape(sequences, 1, channels), _check_call(activation, weight), bias, cache)
    if needs_grad(branch):  # The backward needs the cache as it was.
        (y,), (state,) = convolve([branch._replace(state=cache.clone())], ConvolveOptions(bool(activation), True), impl)
        cache.copy_(state)
    else:
        (y,), _ = convolve([branch], ConvolveOptions(bool(activation), True, inplace=True), impl)
    return _add_residual(y.reshape(x.shape), None if residual is None else residual.reshape(x.shape), None), cache


def check_wrapper(module: nn.Module) -> None:
    """Refuse those of PEFT's wrappers that would take a `ShortConvolution` for an `nn.Conv1d`."""
    if type(module).__name__ == "Conv1d" and type(module).__module__.startswith("peft."):
        raise ValueError(NO_ADAPTERS)
    if type(module) is not ShortConvolution and has_peft_hooks(module):
        raise ValueError("adapter_names cannot choose a short convolution for each row: run one adapter at a time")


def _refusing_lora(init: Callable[..., None]) -> Callable[..., None]:
    """LoRA builds its factors by calling the layer's class with `nn.Conv1d`'s arguments, the third a kernel size."""

    @functools.wraps(init)
    def checked(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        if len(args) > 2 and isinstance(args[2], tuple):
            raise ValueError(NO_ADAPTERS)
        init(self, *args, **kwargs)

    return checked


class ShortConvolution(nn.Conv1d):
    """`causal_conv1d` with its parameters, stored as a depthwise `nn.Conv1d` stores them."""

    @_refusing_lora
    def __init__(
        self,
        hidden_size: int,
        kernel_size: int,
        bias: bool = False,
        activation: str | None = "silu",
        backend: str = "triton",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        impl: Impl | str | None = None,
        **kwargs: Any,
    ) -> None:
        check_choice("impl", impl, IMPLS)
        check_choice("activation", activation, ACTIVATIONS)
        check_flags(bias=bias)
        check_keywords(kwargs, ["use_fast_conv1d"])  # flash-linear-attention's older name for a `backend`
        super().__init__(
            hidden_size,
            hidden_size,
            kernel_size,
            padding=kernel_size - 1,
            groups=hidden_size,
            bias=bias,
            device=device,
            dtype=dtype,
        )
        self.hidden_size, self.activation, self.impl = hidden_size, activation, impl

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        chunk_indices: Tensor | None = None,
        *,
        inplace: bool = True,
        cp_context: FLACPContext | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns y and the new cache, or None. `mask` `[B, T]` multiplies x.

        Without gradients, a call with one token a sequence shifts `cache` in place, unless `inplace` is False.
        """
        cu_seqlens = _offsets(x, cu_seqlens, kwargs) if kwargs else cu_seqlens
        if cp_context is not None:
            check_share(cp_context, x, mask=mask, cache=cache, output_final_state=bool(output_final_state))
        if mask is not None:
            if cu_seqlens is not None:
                raise ValueError("give mask or cu_seqlens, not both")
            x = x * mask[..., None].to(x.dtype)
        branch = Branch(x, _check_call(self.activation, self.weight), self.bias, cache)
        if cp_context is not None:
            (branch,), cu_seqlens = across_seam([branch], cp_context), cp_context.cu_seqlens
        inplace = inplace and cache is not None and len(cache) == x.shape[:2].numel() and not needs_grad(branch)
        cu_seqlens = None if cu_seqlens is None else cu_seqlens.to(x.device)
        options = ConvolveOptions(self.activation is not None, bool(output_final_state or inplace), bool(inplace))
        (y,), states = convolve([branch], options, self.impl, cu_seqlens)
        return _add_residual(y, residual, cu_seqlens), states[0] if states else None

    def step(
        self,
        x: Tensor,
        residual: Tensor | None,
        cache: Tensor | None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """`forward` on one token for each sequence: x is `[N, 1, D]` or, with `cu_seqlens`, `[1, N, D]`."""
        if x.ndim != 3 or x.shape[1] != (1 if cu_seqlens is None else len(cu_seqlens) - 1):
            raise ValueError(f"x must hold one token for each sequence, got {tuple(x.shape)}; call the module for more")
        # Not a subclass's `forward`, which may call this.
        return ShortConvolution.forward(self, x, residual, None, cache, output_final_state, cu_seqlens)


class Filter(NamedTuple):
    """The snapshot of a `ShortConvolution` with silu."""

    weight: Tensor
    bias: Tensor | None


def snapshot_filters(modules: Sequence[Any], impl: Impl | str | None) -> tuple:
    """A `Filter` for each if they can share a launch, and else the modules themselves."""
    filters = []
    for module in modules:
        weights = unmodified_weights(module, ShortConvolution)
        if weights is None or module.activation != "silu" or module.impl != impl:
            return tuple(modules)
        filters.append(Filter(*weights))
    return tuple(filters)
