"""What the recurrent layers share: everything but the shape of their gates."""

import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import initialization
from transformers.cache_utils import Cache

from fla.layers import mixer
from fla.layers.boundaries import find_documents
from fla.layers.cache import RecurrentCacheLayer, State, for_this_pass, position_of, recurrent_cache_layer
from fla.layers.mixer import Config, Layout, OwnGate, Weights
from fla.layers.slots import Slots
from fla.layers.steps import mixer_step
from fla.modules import FusedRMSNormGated, RMSNorm, ShortConvolution, steps
from fla.modules.backend import IMPLS, runs_kernels
from fla.modules.convolution import snapshot_filters
from fla.modules.norms import snapshot_norm
from fla.modules.projection import snapshot_linear
from fla.ops import Impl
from fla.ops.checks import activated
from fla.ops.cp.context import check_share
from fla.ops.rules import GDN2, Rule
from fla.runtime.modules import MarksParameters, are_snapshots, members
from fla.runtime.tracing import is_eager
from fla.utils import autocast_once, check_choice, check_flags, check_keywords, check_positive, check_sizes

MODES = ("chunk", "fused_chunk", "fused_recurrent")
DECAY_PARAMETERS = ("A_log", "dt_bias")
PROJECTIONS = {
    "q": "q_proj",
    "k": "k_proj",
    "v": "v_proj",
    "g": None,
    "beta": "b_proj",
    "gate": "g_proj",
    "output": "o_proj",
}
# Tokenizers, `generate`, PEFT and TRL pass these to every model, and a block its rotary positions to every layer.
UNREAD = (
    *("assistant_tokenizer", "logits_to_keep", "position_embeddings", "special_tokens_mask", "task_ids"),
    *("token_type_ids", "tokenizer"),
)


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


def shared_heads(hidden_size: int, expand_k: float, expand_v: float, num_heads: int) -> tuple[float, int, int, None]:
    """`DeltaLayer`'s arguments, for heads that share `hidden_size` times these factors of keys and of values."""
    check_sizes(hidden_size=hidden_size, num_heads=num_heads)
    check_positive(expand_k=expand_k, expand_v=expand_v)
    K, V = (hidden_size * factor / num_heads for factor in (expand_k, expand_v))
    for name, size in (("expand_k", K), ("expand_v", V)):
        if not math.isclose(size, round(size), rel_tol=1e-5):
            raise ValueError(f"hidden_size ({hidden_size}) times {name} must be a multiple of num_heads ({num_heads})")
    return round(V) / round(K), round(K), num_heads, None


class DeltaLayer(MarksParameters):
    """The parameters and the cache's bookkeeping around `mixer.delta_layer`.

    A subclass names its rule, and adds the decay's projection, `g_proj` and `o_norm`.
    """

    rule: ClassVar[Rule]
    decay_projection: ClassVar[str | None]  # None if the layer has no `A_log` and `dt_bias`
    norm_name: ClassVar[str] = "o_norm"
    lower_bound: float | None = None
    gate_widths: Mapping[str, int] = {}  # Of those that `replace_gates` was given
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
        check_keywords(unknown)
        self.hidden_size, self.expand_v, self.layer_idx = hidden_size, expand_v, layer_idx
        self.mode, self.impl, self.allow_neg_eigval = mode, impl, allow_neg_eigval
        self.use_short_conv, self.conv_size = use_short_conv, conv_size
        self.num_heads, self.head_k_dim = num_heads, head_dim
        self.num_v_heads, self.head_v_dim = value_heads(head_dim, expand_v, num_heads, num_v_heads)
        self.key_dim, self.value_dim = num_heads * head_dim, self.num_v_heads * self.head_v_dim

        self.q_proj = nn.Linear(hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(hidden_size, self.key_dim, bias=False)
        self.v_proj = nn.Linear(hidden_size, self.value_dim, bias=False)
        self.b_proj = nn.Linear(hidden_size, self.num_v_heads, bias=False) if self.rule.erase == "beta" else None
        self.o_proj = nn.Linear(self.value_dim, hidden_size, bias=False)
        if use_short_conv:
            self.q_conv1d = ShortConvolution(self.key_dim, conv_size, conv_bias, impl=impl)
            self.k_conv1d = ShortConvolution(self.key_dim, conv_size, conv_bias, impl=impl)
            self.v_conv1d = ShortConvolution(self.value_dim, conv_size, conv_bias, impl=impl)
        if self.decay_projection is None:
            for name in DECAY_PARAMETERS:
                self.register_parameter(name, None)
        else:
            # Their rounding compounds over every token, so they start in float32 under a 16-bit default dtype too.
            dtype, heads = torch.promote_types(torch.get_default_dtype(), torch.float32), self._decay_heads()
            self.A_log = nn.Parameter(torch.empty(heads, dtype=dtype))
            self.dt_bias = nn.Parameter(
                torch.empty(heads * (head_dim if self.rule.decay == "channel" else 1), dtype=dtype)
            )

    def replace_gates(
        self,
        g: nn.Module | None = None,
        beta: nn.Module | None = None,
        b: nn.Module | None = None,
        w: nn.Module | None = None,
    ) -> None:
        """Have modules find these arguments of the op from the layer's input. Their results get no activation.

        Each takes `[B, T, hidden_size]` to `[B, T, channels]`, token by token. g is the log decay and beta scales the
        erase and the write. In beta's place, b scales the erase by key channel. w scales the write by value channel.
        The parameters that they supersede are removed. docs/variants.md has an example.
        """
        if self.decay_projection is None or self.rule.erase != "beta":
            raise ValueError(
                "replace_gates is for KimiDeltaAttention and GatedDeltaNet, whose gates can give the others"
            )
        by_channel, heads = self.rule.decay == "channel", self.num_v_heads
        given = {name: gate for name, gate in {"g": g, "beta": beta, "b": b, "w": w}.items() if gate is not None}
        for name, gate in given.items():
            if not isinstance(gate, nn.Module):
                raise ValueError(f"the gate {name} must be an nn.Module, got {type(gate).__name__}")
            if lost := dict(gate.named_buffers()).keys() - gate.state_dict(keep_vars=True).keys():
                raise ValueError(
                    f"the buffer {min(lost)} of the gate {name} must be persistent: "
                    "from_pretrained leaves any other uninitialised"
                )
        if self.gate_widths:
            raise ValueError(f"this layer's gates {', '.join(self.gate_widths)} are replaced already: give all at once")
        if b is not None and (beta is not None or not by_channel):
            raise ValueError(
                "the gate b takes the place of beta, and needs KimiDeltaAttention's decay for each channel"
            )
        if g is not None and self.lower_bound is not None:
            raise ValueError("lower_bound bounds the layer's own decay, and has no effect on the gate g")
        if given.keys() & {"beta", "b"} and self.allow_neg_eigval:
            raise ValueError("allow_neg_eigval doubles the layer's own beta, and has no effect on the gate beta or b")
        superseded = {"g": [self.decay_projection, *DECAY_PARAMETERS], "beta": ["b_proj"], "b": ["b_proj"], "w": []}
        for name in given:
            for member in superseded[name]:
                setattr(self, member, None)
        keys = heads * self.head_k_dim
        widths = {"g": keys if by_channel else heads, "beta": heads, "b": keys, "w": self.value_dim}
        self.gates, self.gate_widths = nn.ModuleDict(given), {name: widths[name] for name in given}

    def _rate_range(self) -> tuple[float, float]:
        """The interval that exp(A_log) is drawn from."""
        raise NotImplementedError

    def _decay_heads(self) -> int:
        return self.num_v_heads

    def _gates(self) -> list[OwnGate]:
        """The gates that are not a projection for the op to activate."""
        return [OwnGate(name, self.gates[name], width) for name, width in self.gate_widths.items()]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw A_log and dt_bias. Submodules reset their own parameters."""
        if "g" in self.gate_widths or self.decay_projection is None:
            return
        rate = torch.empty_like(self.A_log, dtype=torch.float32).uniform_(*self._rate_range())
        dt = torch.empty_like(self.dt_bias, dtype=torch.float32).uniform_(math.log(1e-3), math.log(0.1)).exp()
        # This copy spares a parameter that a checkpoint has filled.
        initialization.copy_(self.A_log, rate.clamp(min=torch.finfo(torch.float32).tiny).log())
        initialization.copy_(self.dt_bias, dt.expm1().log())  # softplus(dt_bias) = dt
        self.mark_parameters()

    def mark_parameters(self) -> None:
        for name, decay in self.named_parameters(recurse=False):
            if name in DECAY_PARAMETERS:
                decay._no_weight_decay = True  # type: ignore[attr-defined]

    def _config(self) -> Config:
        own = self.gate_widths
        has_beta = self.rule.erase == "beta" and "beta" not in own and "b" not in own
        rule = activated(
            GDN2 if "b" in own else self.rule,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel="g" not in own and self.decay_projection is not None,
            use_beta_sigmoid_in_kernel=has_beta,
            allow_neg_eigval=self.allow_neg_eigval and has_beta,
            lower_bound=self.lower_bound,
        )
        heads = self.num_heads, self.num_v_heads, self.head_k_dim, self.head_v_dim
        return Config(rule, heads, self.mode == "fused_recurrent", self.impl)

    def _weights(self, fusing: bool) -> Weights:
        """Without `fusing`, only the convolutions get snapshots, so that a compiler sees them as one op."""
        gates, sources = self._gates(), PROJECTIONS | {"g": self.decay_projection}
        for gate in gates:
            sources["beta" if gate.name == "b" else gate.name] = None
        sources = {name: source for name, source in sources.items() if source is not None}
        linears = dict(zip(sources, members(self, *sources.values()), strict=True))  # type: ignore[arg-type]
        linears = {name: snapshot_linear(y) if fusing else y for name, y in linears.items() if y is not None}
        (A_log, dt_bias, norm), output = members(self, "A_log", "dt_bias", self.norm_name), linears.pop("output")
        if fusing:
            norm = snapshot_norm(norm, FusedRMSNormGated if "gate" in linears else RMSNorm)
        convolutions = members(self, "q_conv1d", "k_conv1d", "v_conv1d") if self.use_short_conv else []
        filters = snapshot_filters(convolutions, self.impl)
        return Weights(tuple(linears.values()), filters, A_log, dt_bias, norm, output, tuple(gates), tuple(linears))

    def has_step(self) -> bool:
        return are_snapshots(*self._weights(True).convolutions)

    def step(self, x: Tensor, cache: Slots, norm: Any) -> Tensor:
        """`x + self(norm(x))` in a step of `generate`."""
        weights = self._weights(True)
        y, norm = (steps.normalized(x, norm), None) if weights.gates else (x, norm)
        tokens, gate = mixer.read_in(y, weights, functools.partial(steps.read, norm=norm))
        return mixer_step(tokens, gate, self._config(), weights, cache, self.layer_idx, x)  # type: ignore[arg-type]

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

        Padded tokens are skipped and give zero. Packed documents are marked as in a model, by `cu_seqlens`,
        `position_ids`, `seq_idx` or the mask. A given cache is read and updated, whatever `use_cache` says. With
        `cp_context`, the tokens are one rank's share, and its offsets override all other marks.
        """
        if hidden_states.ndim != 3 or hidden_states.shape[2] != self.hidden_size:
            raise ValueError(f"hidden_states must be [B, T, {self.hidden_size}], got {tuple(hidden_states.shape)}")
        x = autocast_once(hidden_states)
        cache = kwargs.pop("cache", None) if past_key_values is None else past_key_values
        memory = None if cache is None else recurrent_cache_layer(for_this_pass(cache, self.layer_idx), self.layer_idx)
        documents = find_documents(x, attention_mask, kwargs, *position_of(memory))
        check_keywords(kwargs, UNREAD)
        cu_seqlens, context = documents.offsets, documents.context
        if context is not None:
            check_share(context, x, past_key_values=cache)

        fusing = runs_kernels(self.impl, x)
        config, weights = self._config(), self._weights(fusing)
        is_step = x.shape[1] == 1 and cu_seqlens is None and is_eager(x) and are_snapshots(*weights.convolutions)
        inplace = is_step and memory is not None and memory.may_overwrite(len(weights.convolutions))
        layout = Layout(documents.real, cu_seqlens, memory is not None, inplace, context, documents.tree)
        if memory is not None and memory.record_past and cu_seqlens is None:
            return forward_recorded(x, config, weights, layout, memory), None, cache

        parts = *weights.projections, *weights.convolutions, weights.norm, weights.output
        replays = (
            fusing
            and context is None
            and not (documents.tree or torch.is_grad_enabled() or weights.gates)
            and are_snapshots(*parts)
        )
        layer = mixer.replayed_delta_layer if replays else mixer.delta_layer
        y, state = layer(x, config, weights, layout, None if memory is None else memory.state)
        if memory is not None:
            memory.advance(state, x.shape[1], None)
        return y, None, cache


def forward_recorded(
    x: Tensor, config: Config, weights: Weights, layout: Layout, memory: RecurrentCacheLayer
) -> Tensor:
    """Leave the cache a way to take tokens back."""
    (tokens, gate), real = mixer.read_in(x, weights), layout.real

    def rerun(entry: State | None, count: int) -> State | None:
        prefix, shorter = tokens.map(lambda y: y[:, :count]), None if real is None else real[:, :count]
        return mixer.mix(prefix, config, weights, layout._replace(real=shorter), entry)[1]

    o, state = mixer.mix(tokens, config, weights, layout, memory.state)
    memory.advance(state, x.shape[1], rerun)
    return mixer.read_out(o, gate, weights)
