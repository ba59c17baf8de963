"""The softmax layer of the hybrid models: its projections, rotary positions and cache."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fla.layers.boundaries import allowed, find_documents
from fla.layers.cache import for_this_pass
from fla.layers.documents import Documents
from fla.layers.slots import Slots
from fla.layers.softmax import Layout, attend
from fla.layers.steps import attention_step
from fla.modules import steps
from fla.modules.backend import runs_kernels
from fla.modules.mlp import gate_and_project
from fla.modules.norms import RMSNorm, snapshot_norm
from fla.modules.projection import project, snapshot_linear
from fla.modules.rotary import rotary_tables, rotate
from fla.ops.cp.context import check_share
from fla.utils import autocast_once, widened


def eager_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scaling: float, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    weights = widened(q @ k.transpose(2, 3) * scaling + mask).softmax(-1).to(v.dtype)
    return (weights @ v).transpose(1, 2), weights


def additive(visible: Tensor, like: Tensor) -> Tensor:
    return torch.zeros_like(visible, dtype=like.dtype).masked_fill_(~visible, float("-inf"))


class Attention(nn.Module):
    """A `config._attn_implementation` other than "sdpa" names a function in transformers' attention interface."""

    is_causal = True
    num_key_value_groups = 1  # Such a function gets repeated key heads.

    def __init__(
        self,
        config: PreTrainedConfig,
        layer_idx: int,
        num_heads: int,
        num_kv_heads: int,
        qkv_bias: bool,
        window_size: int | None,
        rope_theta: float | None,
        norm_qk: bool = False,
        use_gate: bool = False,
    ) -> None:
        super().__init__()
        self.config, self.layer_idx = config, layer_idx
        self.num_heads, self.num_kv_heads, self.head_dim = num_heads, num_kv_heads, config.hidden_size // num_heads
        self.window_size, self.rope_theta = window_size, rope_theta
        self.q_proj = nn.Linear(config.hidden_size, num_heads * self.head_dim, bias=qkv_bias)
        self.k_proj = nn.Linear(config.hidden_size, num_kv_heads * self.head_dim, bias=qkv_bias)
        self.v_proj = nn.Linear(config.hidden_size, num_kv_heads * self.head_dim, bias=qkv_bias)
        self.o_proj = nn.Linear(num_heads * self.head_dim, config.hidden_size, bias=False)
        self.norm_qk, self.use_gate = norm_qk, use_gate
        if norm_qk:
            impl = config.impl_if(config.fuse_norm)
            self.q_norm, self.k_norm = (RMSNorm(self.head_dim, eps=config.norm_eps, impl=impl) for _ in "qk")
        if use_gate:
            self.g_proj = nn.Linear(config.hidden_size, num_heads * self.head_dim, bias=False)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Cache | None = None,
        output_attentions: bool | None = False,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None, Cache | None]:
        x, cache = autocast_once(hidden_states), for_this_pass(past_key_values, self.layer_idx)
        seen = 0 if cache is None else self._open(cache)
        documents, scale = find_documents(x, attention_mask, kwargs, seen), self.head_dim**-0.5
        if (context := documents.context) is not None:
            check_share(context, x, past_key_values=cache, output_attentions=bool(output_attentions))
        layout = self._layout(x, documents, seen, cache)
        q, k, v = self._project(x, layout)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            cached = cache.update(k, v, self.layer_idx)
            if (offsets := documents.offsets) is None:
                k, v = cached
            else:
                cache.layers[self.layer_idx].holds_documents = len(offsets) > 2 or offsets[-1] != x.shape[1]  # type: ignore[union-attr]

        weights, function = (
            None,
            ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention),
        )
        if output_attentions or 0 in q.shape:
            k, v = (part.repeat_interleave(self.num_heads // self.num_kv_heads, 1) for part in (k, v))
            visible = layout.visible(slice(0, q.shape[2]), slice(0, k.shape[2]), q.device, never_empty=True)
            o, weights = eager_attention(self, q, k, v, additive(visible, q), scale)
        else:

            def named(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
                return function(self, q, k, v, additive(visible, q), scaling=scale)[0]

            is_named = self.config._attn_implementation != "sdpa"
            o = attend(q, k, v, documents, layout, scale, named=named if is_named else None)
        impl, o = self.config.impl, o.flatten(2)
        output = snapshot_linear(self.o_proj) if runs_kernels(impl, x) else self.o_proj
        y = gate_and_project(self.g_proj(x), "sigmoid", o, output, impl) if self.use_gate else output(o)
        return y, weights if output_attentions else None, cache

    def step(self, x: Tensor, cache: Slots, norm: Any) -> Tensor:
        """`x + self(norm(x))` in a step of `generate`."""
        layers = [self.q_proj, self.k_proj, self.v_proj, *([self.g_proj] if self.use_gate else [])]
        projected = steps.read(x, list(map(snapshot_linear, layers)), norm)
        q, k, v, *gate = (y.unflatten(2, (-1, self.head_dim)) for y in projected)
        norms = tuple(snapshot_norm(y, RMSNorm) for y in (self.q_norm, self.k_norm)) if self.norm_qk else (None, None)
        if (turn := (self.head_dim, self.rope_theta)) not in cache.rotary_tables and self.rope_theta is not None:
            cache.rotary_tables[turn] = rotary_tables(cache.step.lengths[:, None], self.head_dim, self.rope_theta, q)
        settings = norms, cache.rotary_tables.get(turn), self.head_dim**-0.5, self.window_size
        o = attention_step((q, k, v), gate[0] if gate else None, *settings, cache, self.layer_idx)
        return steps.write(o, snapshot_linear(self.o_proj), x)

    def _project(self, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each `[B, T, heads, d]`."""
        layers = [self.q_proj, self.k_proj, self.v_proj]
        projected = project(x, list(map(snapshot_linear, layers)) if runs_kernels(self.config.impl, x) else layers)
        q, k, v = (part.unflatten(2, (-1, self.head_dim)) for part in projected)
        if self.norm_qk:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.rope_theta is None:
            return q, k, v
        index = torch.arange(x.shape[1], device=x.device) + layout.seen
        positions = index[None] if layout.positions is None else layout.positions[:, index]
        return *rotate(q, k, *rotary_tables(positions, self.head_dim, self.rope_theta, q), self.config.impl), v

    def _open(self, cache: Cache) -> int | Tensor:
        """The number of keys in the cache."""
        seen = cache.get_seq_length(self.layer_idx)
        entry: Any = cache.layers[self.layer_idx] if self.layer_idx < len(cache.layers) else None
        if hasattr(entry, "holds_documents") and vars(entry).pop("holds_documents") and seen > 0:
            entry.holds_documents = True
            raise ValueError("a non-empty key-value cache of packed documents cannot be continued: pad them instead")
        if entry is not None and cache.offloading:
            entry.prefetch()  # The cache fetches ahead only from one softmax layer to the next.
        return seen.clone() if isinstance(seen, Tensor) else seen  # A static cache counts in place.

    def _layout(self, x: Tensor, documents: Documents, seen: int | Tensor, cache: Cache | None) -> Layout:
        length, mask, window = x.shape[1], documents.mask, self.window_size
        if documents.tree is not None:
            raise ValueError("the softmax layers of fla's hybrids take no tree_segment_parents: pack whole documents")
        if documents.offsets is not None:
            if seen > 0:
                raise ValueError("packed input cannot continue a non-empty key-value cache")
            return Layout(0, window, positions=documents.positions, numbers=documents.numbers)
        if mask is None:
            return Layout(seen, window)
        keys = length if cache is None else cache.get_mask_sizes(length, self.layer_idx)[0]
        if mask.shape[-1] > keys or (isinstance(seen, int) and mask.shape[-1] < seen + length):
            raise ValueError(
                f"attention_mask must cover the cached tokens and the new ones, {seen} + {length}, "
                f"got shape {tuple(mask.shape)}"
            )
        if documents.real is None:
            return Layout(seen, window)
        mask = mask.bool()[:, None, None] if mask.ndim == 2 else allowed(mask)
        mask = F.pad(mask.to(x.device), (0, keys - mask.shape[-1]))
        return Layout(seen, window, mask, positions=mask[:, 0].any(1).cumsum(1) - 1)
