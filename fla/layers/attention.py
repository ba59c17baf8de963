"""Causal softmax attention, for the hybrid models."""

import contextlib
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fla.layers.utils import Line, allowed, can_wait, line_up, packed_offsets
from fla.modules.backend import runs_kernels
from fla.modules.norms import RMSNorm
from fla.modules.projection import project, snapshot_linear
from fla.ops.cp import library
from fla.ops.cp.context import FLACPContext, check_share
from fla.ops.inputs import read_offsets
from fla.utils import autocast_once, widened

# A mask never spans more queries than this, which keeps memory linear in the length.
QUERIES_AT_ONCE = 1024


class Layout(NamedTuple):
    """Where T queries stand among L keys. A field that is None restricts nothing."""

    seen: int | Tensor = 0  # keys before the first query; a tensor in a static cache, which has keys to spare
    mask: Tensor | None = None  # [B, 1, 1 or T, L], True where a key may be read
    positions: Tensor | None = None  # [B, L], if they differ from the keys' indices
    documents: Tensor | None = None  # [B, L], a number for each token's document


def sdpa_backends() -> dict[str, bool]:
    names = "flash", "mem_efficient", "math", "cudnn"
    return {name: getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in names}


@contextlib.contextmanager
def with_backends(chosen: dict[str, bool]) -> Iterator[None]:
    def enable(flags: dict[str, bool]) -> None:
        for name in chosen:
            getattr(torch.backends.cuda, f"enable_{name}_sdp")(flags[name])

    before = sdpa_backends()
    enable(chosen)
    try:
        yield
    finally:
        enable(before)


def without_cudnn() -> contextlib.AbstractContextManager:
    """cuDNN builds a plan for each new length, which takes 0.2 s on an H100. SDPA's other backends stand."""
    enabled = sdpa_backends()
    return with_backends({"cudnn": enabled["cudnn"] and not enabled["flash"]})


def rotate(x: Tensor, positions: Tensor, theta: float) -> Tensor:
    """Turn each pair (i, i + d/2) of x `[B, T, H, d]` by `position * theta ** (-2i / d)`."""
    first, second = widened(x).chunk(2, dim=-1)
    exponents = torch.arange(0, x.shape[-1], 2, device=x.device, dtype=first.dtype) / x.shape[-1]
    angles = positions[:, :, None, None] * theta**-exponents
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def eager_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scaling: float, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    weights = widened(q @ k.transpose(2, 3) * scaling + mask).softmax(-1).to(v.dtype)
    return (weights @ v).transpose(1, 2), weights


class Attention(nn.Module):
    """Computes through the function that `config._attn_implementation` names in transformers' attention interface."""

    is_causal = True
    # Key heads are repeated here: given grouped float32 heads, SDPA on a GPU forms all T * T scores.
    num_key_value_groups = 1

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
        x, cache = autocast_once(hidden_states), past_key_values
        if (context := kwargs.get("cp_context")) is not None:
            check_share(context, x, past_key_values=cache, output_attentions=bool(output_attentions))
        cu_seqlens, offsets = packed_offsets(kwargs, x), None
        line = line_up(attention_mask if kwargs.get("packed_rows") else None)
        if cu_seqlens is not None and can_wait(x):  # Knowing them spares all work on pairs from different documents.
            offsets = read_offsets(cu_seqlens if context is None else context.cu_seqlens_cpu, x.shape[:2].numel())
        if cache is not None:
            self._prepare_cache(cache)
        if context is None:
            layout = self._layout(x, attention_mask, cu_seqlens, line, cache)
        else:
            layout = self._layout_of_share(context, by_document=offsets is not None)

        q, k, v = self._project(x, layout)
        if context is not None:
            k, v = self._with_earlier_ranks(k, v, context, layout)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            cached = cache.update(k, v, self.layer_idx)
            if cu_seqlens is None:
                k, v = cached
            elif offsets != [0, x.shape[1]]:
                cache.layers[self.layer_idx].holds_documents = True  # type: ignore[union-attr]
        if self.num_heads != self.num_kv_heads:
            k, v = (part.repeat_interleave(self.num_heads // self.num_kv_heads, dim=1) for part in (k, v))

        weights = None
        if output_attentions or 0 in q.shape:  # transformers' SDPA call cannot reshape an empty batch.
            bias = self._bias(layout, slice(0, q.shape[2]), slice(0, k.shape[2]), q)
            o, weights = eager_attention(self, q, k, v, bias, self.head_dim**-0.5)
        elif offsets is None:
            with contextlib.nullcontext() if cache is None or torch.compiler.is_compiling() else without_cudnn():
                o = self._attend(q, k, v, layout)
        else:
            o = self._attend_by_document(q, k, v, offsets, line)
        o = o.flatten(2) * self.g_proj(x).sigmoid() if self.use_gate else o.flatten(2)
        return self.o_proj(o), weights if output_attentions else None, cache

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
        return rotate(q, positions, self.rope_theta), rotate(k, positions, self.rope_theta), v

    def _prepare_cache(self, cache: Cache) -> None:
        if self.layer_idx >= len(cache.layers):
            return
        entry: Any = cache.layers[self.layer_idx]
        if getattr(entry, "holds_documents", False):
            if entry.get_seq_length() > 0:
                raise ValueError(
                    "a non-empty key-value cache of packed documents cannot be continued: pad them instead"
                )
            entry.holds_documents = False
        if cache.offloading:
            entry.prefetch()  # The cache fetches ahead only from one softmax layer to the next.

    def _layout(
        self, x: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, line: Line, cache: Cache | None
    ) -> Layout:
        length = x.shape[1]
        seen = 0 if cache is None else cache.get_seq_length(self.layer_idx)
        if cu_seqlens is not None:
            if seen > 0:
                raise ValueError("packed input cannot continue a non-empty key-value cache")
            place = line.unpack(torch.arange(len(x) * length, device=x.device)[None], x.shape[:2])
            documents = torch.bucketize(place, cu_seqlens, right=True) - 1
            return Layout(positions=place - cu_seqlens[documents], documents=documents)
        if isinstance(seen, Tensor):
            seen = seen.clone()  # The cache counts in place.
        if mask is None:
            return Layout(seen)

        keys = length if cache is None else cache.get_mask_sizes(length, self.layer_idx)[0]
        if (
            mask.ndim not in (2, 4)
            or mask.shape[-1] > keys
            or (isinstance(seen, int) and mask.shape[-1] < seen + length)
        ):
            raise ValueError(
                f"attention_mask must cover the cached tokens and the new ones, {seen} + {length}, "
                f"got shape {tuple(mask.shape)}"
            )
        if mask.ndim == 2 and length > 1 and can_wait(x) and mask.all():
            return Layout(seen)  # Worth the wait: SDPA's fastest kernels take no mask.
        mask = mask.bool()[:, None, None] if mask.ndim == 2 else allowed(mask)
        mask = F.pad(mask.to(x.device), (0, keys - mask.shape[-1]))
        return Layout(seen, mask, positions=mask[:, 0].any(1).cumsum(1) - 1)

    def _layout_of_share(self, context: FLACPContext, by_document: bool) -> Layout:
        """The keys of earlier ranks count as seen: those of the first document or, for a graph that serves any, all."""
        seen = context.pre_num_conv_tokens if by_document else context.rank * context.length
        if self.window_size is not None:
            seen = min(seen, self.window_size - 1)
        starts = torch.cat([-context.start_position[None], context.cu_seqlens[1:]])
        place = torch.arange(-seen, context.length, device=starts.device)[None]
        documents = torch.bucketize(place, starts, right=True) - 1
        return Layout(seen, positions=place - starts[documents], documents=documents)

    def _with_earlier_ranks(self, k: Tensor, v: Tensor, context: FLACPContext, layout: Layout) -> tuple[Tensor, ...]:
        """k and v `[1, T, H, d]`, after those that the layout has seen."""
        reach = context.length if self.window_size is None else min(context.length, self.window_size - 1)
        if context.world_size == 1 or reach == 0:
            return k, v
        both = library.prepend_earlier(torch.cat([k, v], dim=2)[0], context.group_name, reach, layout.seen)
        return both[None].chunk(2, dim=2)

    def _attend_by_document(self, q: Tensor, k: Tensor, v: Tensor, offsets: list[int], line: Line) -> Tensor:
        """Any keys beyond the queries' number come first, and belong to the first document."""
        batch, _, length, _ = q.shape
        lengths = [end - start for start, end in pairwise([*offsets, batch * length]) if end > start]

        def pieces(x: Tensor) -> tuple[Tensor, ...]:
            sizes = [lengths[0] + x.shape[2] - length, *lengths[1:]]
            return line.pack(x.transpose(1, 2)).transpose(1, 2).split(sizes, 2)

        documents = zip(pieces(q), pieces(k), pieces(v), strict=True)
        with without_cudnn():
            o = torch.cat([self._attend(q, k, v, Layout(k.shape[2] - q.shape[2])) for q, k, v in documents], dim=1)
        return line.unpack(o, (batch, length))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
        """q `[B, H, T, d]`, k and v `[B, H, L, d]` -> `[B, T, H, d]`."""
        name, length, seen = self.config._attn_implementation, q.shape[2], layout.seen
        attention = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager_attention)
        scaling = self.head_dim**-0.5
        # A block that the backward runs again needs the same backends, although the caller's context has ended.
        backends = None if length <= QUERIES_AT_ONCE or torch.compiler.is_compiling() else sdpa_backends()

        def block(q: Tensor, k: Tensor, v: Tensor, start: int) -> Tensor:
            rows, first, last = slice(start, min(start + QUERIES_AT_ONCE, length)), 0, k.shape[2]
            if isinstance(seen, int):
                last = seen + rows.stop
                if self.window_size is not None and layout.mask is None:
                    first = max(0, seen + start - self.window_size + 1)
            bias = self._bias(layout, rows, slice(first, last), q)
            q, k, v = q[:, :, rows], k[:, :, first:last], v[:, :, first:last]
            with contextlib.nullcontext() if backends is None else with_backends(backends):
                return attention(self, q, k, v, bias, scaling=scaling)[0]

        if name == "sdpa" and layout.positions is None and isinstance(seen, int):
            last = seen + length
            if (seen == 0 or length == 1) and (self.window_size is None or last <= self.window_size):
                return attention(self, q, k[:, :, :last], v[:, :, :last], None, scaling=scaling)[0]
        if length <= QUERIES_AT_ONCE:
            return block(q, k, v, 0)
        # Recomputed in the backward, or the saved masks would add up to T * T.
        starts = [i * QUERIES_AT_ONCE for i in range((length - 1) // QUERIES_AT_ONCE + 1)]
        return torch.cat([checkpoint(block, q, k, v, start, use_reentrant=False) for start in starts], dim=1)

    def _bias(self, layout: Layout, rows: slice, columns: slice, like: Tensor) -> Tensor:
        """The additive mask `[B or 1, 1, rows, columns]`."""
        query = torch.arange(rows.start, rows.stop, device=like.device)[:, None] + layout.seen
        key = torch.arange(columns.start, columns.stop, device=like.device)
        query_position, key_position = query[None, None], key
        if layout.positions is not None:
            query_position, key_position = layout.positions[:, None, query], layout.positions[:, None, None, columns]

        visible = (key <= query)[None, None]
        if layout.documents is not None:
            visible = visible & (layout.documents[:, None, query] == layout.documents[:, None, None, columns])
        if self.window_size is not None:
            visible = visible & (key_position > query_position - self.window_size)
        if layout.mask is not None:
            mask = layout.mask if layout.mask.shape[2] == 1 else layout.mask[:, :, rows]
            # A padded query reads itself, so that no row is empty.
            visible = (visible & mask[..., columns]) | (key == query)
        return torch.zeros_like(visible, dtype=like.dtype).masked_fill_(~visible, float("-inf"))
