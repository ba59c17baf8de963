"""What the two delta-rule layers share: everything but the shape of their gates."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization
from transformers.cache_utils import Cache

from fla.layers.cache import RecurrentCacheLayer, State, position_of, recurrent_cache_layer
from fla.layers.utils import can_wait, hides_previous, line_up, packed_offsets, real_tokens, require
from fla.modules import ShortConvolution
from fla.modules.backend import IMPLS, recompute_inputs
from fla.modules.convolution import check_wrapper
from fla.modules.convolve import Branch, ConvolveOptions, convolve
from fla.modules.norms import normalize_and_project
from fla.modules.plain import has_hooks, is_plain, replayed
from fla.modules.projection import project
from fla.ops import Impl
from fla.ops.dispatch import is_eager
from fla.utils import autocast_once, check_choice, check_flags, check_positive, check_sizes

MODES = ("chunk", "fused_recurrent")
# What a layer's result depends on, besides its parameters and submodules
LAYER_SETTINGS = ("mode", "impl", "allow_neg_eigval", "use_short_conv", "num_heads", "num_v_heads", "head_k_dim")
DECAY_PARAMETERS = ("A_log", "dt_bias")


class Tokens(NamedTuple):
    """The projections that feed the recurrence, each `[B, T, channels]` and not yet activated."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor


class Layout(NamedTuple):
    """How a call's tokens form sequences, and what becomes of their states."""

    real: Tensor | None  # [B, T], False at padding
    cu_seqlens: Tensor | None  # They count the real tokens, row after row.
    keep_state: bool
    inplace: bool


def value_heads(head_dim: int, expand_v: float, num_heads: int, num_v_heads: int | None) -> tuple[int, int]:
    """Check the head sizes and return the number and size of the value heads."""
    num_v_heads = num_heads if num_v_heads is None else num_v_heads
    check_sizes(head_dim=head_dim, num_heads=num_heads, num_v_heads=num_v_heads)
    check_positive(expand_v=expand_v)
    if num_v_heads % num_heads:
        raise ValueError(f"num_v_heads ({num_v_heads}) must be a multiple of num_heads ({num_heads})")
    if not math.isclose(head_dim * expand_v, round(head_dim * expand_v), rel_tol=1e-5):
        raise ValueError(f"expand_v ({expand_v}) times head_dim ({head_dim}) must be a whole number")
    return num_v_heads, round(head_dim * expand_v)


class DeltaLayer(nn.Module):
    """y = o_proj(o_norm(rule(conv(q), conv(k), conv(v), g, beta), gate)).

    A subclass adds the decay's projection, `g_proj` and `o_norm`, and names its rule.
    """

    per_channel_decay: ClassVar[bool]
    decay_projection: ClassVar[str]
    g_proj: nn.Module | None
    o_norm: nn.Module

    def __init__(
        self,
        hidden_size: int,
        expand_v: float,
        head_dim: int,
        num_heads: int,
        num_v_heads: int | None,
        mode: str,
        use_short_conv: bool,
        allow_neg_eigval: bool,
        conv_size: int,
        conv_bias: bool,
        layer_idx: int | None,
        impl: Impl | str | None = None,
        **unknown: Any,
    ) -> None:
        super().__init__()
        check_sizes(hidden_size=hidden_size, conv_size=conv_size)
        check_flags(use_short_conv=use_short_conv, allow_neg_eigval=allow_neg_eigval, conv_bias=conv_bias)
        check_choice("mode", mode, MODES)
        check_choice("impl", impl, IMPLS)
        for name in unknown:
            warnings.warn(f"{type(self).__name__} ignores the unknown option {name!r}", stacklevel=3)
        self.hidden_size, self.expand_v, self.layer_idx = hidden_size, expand_v, layer_idx
        self.mode, self.impl, self.allow_neg_eigval = mode, impl, allow_neg_eigval
        self.use_short_conv, self.conv_size = use_short_conv, conv_size
        self.num_heads, self.head_k_dim = num_heads, head_dim
        self.num_v_heads, self.head_v_dim = value_heads(head_dim, expand_v, num_heads, num_v_heads)
        self.key_dim, self.value_dim = num_heads * head_dim, self.num_v_heads * self.head_v_dim

        self.q_proj = nn.Linear(hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(hidden_size, self.key_dim, bias=False)
        self.v_proj = nn.Linear(hidden_size, self.value_dim, bias=False)
        self.b_proj = nn.Linear(hidden_size, self.num_v_heads, bias=False)
        self.o_proj = nn.Linear(self.value_dim, hidden_size, bias=False)
        if use_short_conv:
            self.q_conv1d = ShortConvolution(self.key_dim, conv_size, conv_bias, impl=impl)
            self.k_conv1d = ShortConvolution(self.key_dim, conv_size, conv_bias, impl=impl)
            self.v_conv1d = ShortConvolution(self.value_dim, conv_size, conv_bias, impl=impl)
        # Their rounding compounds over every token, so they start in float32 under a 16-bit default dtype too.
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        decays = self.num_v_heads * (head_dim if self.per_channel_decay else 1)
        self.A_log = nn.Parameter(torch.empty(self.num_v_heads, dtype=dtype))
        self.dt_bias = nn.Parameter(torch.empty(decays, dtype=dtype))

    def _rate_range(self) -> tuple[float, float]:
        """The interval that exp(A_log) is drawn from."""
        raise NotImplementedError

    def _rule(self, recurrent: bool, **arguments: Any) -> tuple[Tensor, ...]:
        raise NotImplementedError

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw A_log and dt_bias. Submodules reset their own parameters."""
        rate = torch.empty_like(self.A_log, dtype=torch.float32).uniform_(*self._rate_range())
        dt = torch.empty_like(self.dt_bias, dtype=torch.float32).uniform_(math.log(1e-3), math.log(0.1)).exp()
        # This copy spares a parameter that a checkpoint has filled.
        initialization.copy_(self.A_log, rate.clamp(min=torch.finfo(torch.float32).tiny).log())
        initialization.copy_(self.dt_bias, dt.expm1().log())  # softplus(dt_bias) = dt
        self._exempt_from_weight_decay()

    def _exempt_from_weight_decay(self) -> None:
        for name in DECAY_PARAMETERS:
            if (parameter := self._parameters.get(name)) is not None:
                parameter._no_weight_decay = True  # type: ignore[attr-defined]

    # Loading, leaving the meta device and copying each make new parameter objects, without the mark.

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._exempt_from_weight_decay()

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._exempt_from_weight_decay()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._exempt_from_weight_decay()

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Cache | None = None,
        use_cache: bool | None = False,
        output_attentions: bool | None = False,
        **kwargs: Any,
    ) -> tuple[Tensor, None, Cache | None]:
        """Mix `hidden_states` `[B, T, D]` along T. Returns `(y, None, past_key_values)`.

        Padded tokens are skipped and give zero. `cu_seqlens` (or `cu_seq_lens_q`) marks packed documents and
        overrides the mask. A given cache is read and updated, whatever `use_cache` says.
        """
        if hidden_states.ndim != 3 or hidden_states.shape[2] != self.hidden_size:
            raise ValueError(f"hidden_states must be [B, T, {self.hidden_size}], got {tuple(hidden_states.shape)}")
        if kwargs.get("cp_context") is not None:
            raise ValueError("cp_context is not supported: no state passes between ranks")
        x = autocast_once(hidden_states)
        cache = kwargs.get("cache") if past_key_values is None else past_key_values
        memory = None if cache is None else recurrent_cache_layer(cache, self.layer_idx)
        cu_seqlens, real = packed_offsets(kwargs, x), None
        if attention_mask is not None and (cu_seqlens is None or kwargs.get("packed_rows")):
            seen, capacity = position_of(memory)
            real = real_tokens(attention_mask, x, seen, capacity)
            if attention_mask.ndim == 4 and attention_mask.shape[2] > 1:
                message = "a layer takes only padding from a 4-D attention_mask: mark documents with cu_seqlens"
                require(~hides_previous(attention_mask, real, seen).any(), message, x.is_cpu and can_wait(x))

        entry = None if memory is None else memory.state
        inplace = x.shape[1] == 1 and cu_seqlens is None and self._may_overwrite(x, memory)
        layout = Layout(real, cu_seqlens, keep_state=memory is not None, inplace=inplace)
        if memory is not None and memory.record_past and cu_seqlens is None:
            return self._forward_recorded(x, layout, memory), None, cache

        def run() -> list[Tensor]:
            tokens, gate = self._project(x)
            o, state = self._mix(tokens, self._decay(), layout, entry)
            return [self._read_out(o, gate), *(() if state is None or inplace else state.tensors())]

        states = () if entry is None else entry.tensors()
        y, *new = replayed(self, run, (layout.keep_state, inplace), x, real, cu_seqlens, *states)
        if memory is not None:
            memory.advance(State(new[0], tuple(new[1:])) if new else None, x.shape[1], None)
        return y, None, cache

    def _forward_recorded(self, x: Tensor, layout: Layout, memory: RecurrentCacheLayer) -> Tensor:
        """Leave the cache a way to take tokens back."""
        (tokens, gate), real = self._project(x), layout.real
        decay = self._decay()  # Read now: by the time of a crop, offloading may have taken the parameters away.

        def rerun(entry: State | None, count: int) -> State | None:
            prefix = Tokens(*(part[:, :count] for part in tokens))
            return self._mix(prefix, decay, layout._replace(real=None if real is None else real[:, :count]), entry)[1]

        o, state = self._mix(tokens, decay, layout, memory.state)
        memory.advance(state, x.shape[1], rerun)
        return self._read_out(o, gate)

    def _convolutions(self) -> list[Any]:
        return [self._modules[f"{name}_conv1d"] for name in "qkv"] if self.use_short_conv else []

    def _convolves_at_once(self) -> bool:
        """Whether the convolutions, if any, can share a launch."""
        modules = self._convolutions()
        if any(type(m) is not ShortConvolution or m.activation != "silu" or m.impl != self.impl for m in modules):
            return False
        return not any(map(has_hooks, modules)) if torch.compiler.is_compiling() else is_plain(*modules)

    def _may_overwrite(self, x: Tensor, memory: RecurrentCacheLayer | None) -> bool:
        return memory is not None and is_eager(x) and memory.may_overwrite() and self._convolves_at_once()

    def _decay(self) -> dict[str, Tensor]:
        return {"A_log": self.A_log, "dt_bias": self.dt_bias}

    def _project(self, x: Tensor) -> tuple[Tokens, Tensor | None]:
        """The recurrence's inputs, and the output gate."""
        modules = [self.q_proj, self.k_proj, self.v_proj, getattr(self, self.decay_projection), self.b_proj]
        ys = project(x, modules if self.g_proj is None else [*modules, self.g_proj], self.impl)
        return Tokens(*ys[:5]), None if self.g_proj is None else ys[5]

    def _read_out(self, o: Tensor, gate: Tensor | None) -> Tensor:
        return normalize_and_project(self.o_norm, o, None if gate is None else gate.reshape(o.shape), self.o_proj)

    def _mix(
        self, tokens: Tokens, decay: dict[str, Tensor], layout: Layout, entry: State | None
    ) -> tuple[Tensor, State | None]:
        """Convolution and recurrence over the real tokens. Returns o `[B, T, HV, V]` and the state after them."""
        (batch, length), (real, cu_seqlens, keep_state, inplace) = tokens.q.shape[:2], layout
        sequences = batch if cu_seqlens is None else len(cu_seqlens) - 1
        if entry is not None and len(entry.recurrent) != sequences:
            raise ValueError(f"the cache holds {len(entry.recurrent)} sequences, but the input has {sequences}")
        slots = line = None
        if real is not None and inplace:
            slots = torch.arange(batch, device=real.device).masked_fill_(~real[:, 0], -1)
        elif real is not None or (cu_seqlens is not None and batch > 1):
            line = line_up(real)
            tokens, cu_seqlens = Tokens(*map(line.pack, tokens)), line.rows if cu_seqlens is None else cu_seqlens

        (q, k, v), convolutions = self._convolve(tokens, layout._replace(cu_seqlens=cu_seqlens), entry, slots)
        o, recurrent = self._rule(
            recurrent=self.mode == "fused_recurrent" or length == 1,
            q=q.unflatten(2, (self.num_heads, self.head_k_dim)),
            k=k.unflatten(2, (self.num_heads, self.head_k_dim)),
            v=v.unflatten(2, (self.num_v_heads, self.head_v_dim)),
            g=tokens.g.unflatten(2, (self.num_v_heads, self.head_k_dim)) if self.per_channel_decay else tokens.g,
            beta=tokens.beta,
            **decay,
            initial_state=None if entry is None else entry.recurrent,
            output_final_state=keep_state,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            allow_neg_eigval=self.allow_neg_eigval,
            state_v_first=True,
            cu_seqlens=cu_seqlens,
            impl=self.impl,
            **{"inplace_final_state": True, "state_indices": slots} if inplace else {},
        )
        if o.requires_grad and is_eager(o) and self._convolves_at_once():
            recompute_inputs(o, 3)
        if line is not None:
            o = line.unpack(o, (batch, length))
        return o, State(recurrent, tuple(convolutions)) if keep_state else None

    def _convolve(
        self, tokens: Tokens, layout: Layout, entry: State | None, slots: Tensor | None
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Activated q, k and v, and the convolutions' new states."""
        if not (modules := self._convolutions()):
            return [F.silu(part) for part in tokens[:3]], ()
        inputs = list(zip(modules, tokens, (None,) * 3 if entry is None else entry.convolutions, strict=False))
        if self._convolves_at_once():
            branches = [Branch(x, module.weight, module.bias, state) for module, x, state in inputs]
            options = ConvolveOptions(True, layout.keep_state, layout.inplace)
            return convolve(branches, options, self.impl, layout.cu_seqlens, slots)
        for module in modules:
            if type(module) is not ShortConvolution:
                check_wrapper(module)
        arguments = {"output_final_state": layout.keep_state, "cu_seqlens": layout.cu_seqlens, "inplace": False}
        results = [module(x, cache=state, **arguments) for module, x, state in inputs]
        return [y for y, _ in results], [state for _, state in results]
