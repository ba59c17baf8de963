"""A recurrent layer's place in a transformers cache."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicLayer, StaticCache, StaticLayer

from fla.runtime.modules import shallow_copy
from fla.runtime.recompute import as_at_first
from fla.runtime.tracing import mark_static_address

NO_PREFIX = "Prefix tuning and cartridges work by keys, which a recurrent layer cannot read: use prompt tuning or LoRA"


class State(NamedTuple):
    """All that a layer remembers of N sequences."""

    recurrent: Tensor  # [N, HV, V, K]
    convolutions: tuple[Tensor, ...]  # [N, channels, W] for q, k and v, or none

    def tensors(self) -> tuple[Tensor, ...]:
        return self.recurrent, *self.convolutions

    def map(self, fn: Callable[[Tensor], Tensor]) -> "State":
        return State(fn(self.recurrent), tuple(fn(state) for state in self.convolutions))


# From the state before a forward, and a count of its tokens, to the state after that many.
Rerun = Callable[[State | None, int], State | None]


class Recorded(NamedTuple):
    entry: State | None
    length: int
    rerun: Rerun


class RecurrentCacheLayer(CacheLayerMixin):
    """Holds a layer's state, counts its tokens (padding included) and can take back recorded ones.

    With `max_cache_len` (-1 for no limit) it is static: its tensors keep their addresses, as a CUDA graph needs.
    """

    is_sliding = False
    supports_early_init = False
    was_assigned = False  # Then its tokens alone would not lead to its state again.
    is_count_assumed = False  # Whether its first state came without a number of tokens

    def __init__(self, max_cache_len: int | None = None, record_past: bool = False) -> None:
        super().__init__()
        self.max_cache_len = max_cache_len
        self.record_past = record_past
        self.state: State | None = None
        self.seen: int | Tensor = 0
        self.history: list[Recorded] = []

    def __copy__(self) -> Self:
        """A copy gets states of its own, since a step overwrites them."""
        twin = shallow_copy(self)
        twin.history, twin.seen = list(self.history), self.seen + 0
        twin.state = None if self.state is None else self.state.map(torch.clone)
        return twin

    @property
    def is_compileable(self) -> bool:  # type: ignore[override]
        return self.max_cache_len is not None and not self.record_past

    @property
    def is_croppable(self) -> bool:  # type: ignore[override]
        """A CUDA graph's steps leave no record, so `generate` is not to count on one."""
        return self.max_cache_len is None

    def may_overwrite(self, convolutions: int) -> bool:
        """Whether there is a whole state, and neither a backward nor a crop can need it after the next forward."""
        if (
            self.state is None
            or len(self.state.convolutions) < convolutions
            or self.record_past
            or torch.is_grad_enabled()
        ):
            return False
        state = self.state.recurrent
        return not state.requires_grad and (not state.is_inference() or torch.is_inference_mode_enabled())

    def advance(self, state: State | None, length: int, rerun: Rerun | None) -> None:
        """Store the state that `length` more tokens led to, or None if they overwrote it.

        Without a rerun they cannot be taken back.
        """
        if self.record_past and rerun is not None:
            entry = self.state
            if entry is not None and self.max_cache_len is not None:
                entry = entry.map(torch.clone)
            self.history.append(Recorded(entry, length, rerun))
        elif self.history:
            self.history = []
        if state is not None:
            self._store(state)
        elif self.state is not None:
            torch.autograd.graph.increment_version(self.state.tensors())
        self.seen += length

    def _store(self, state: State | None) -> None:
        lacks_some = self.state and state and len(self.state.convolutions) < len(state.convolutions)
        if self.max_cache_len is None or lacks_some:
            self.state = state
        elif self.state is not None:
            state = self.state.map(torch.zeros_like) if state is None else state
            for buffer, new in zip(self.state.tensors(), state.tensors(), strict=True):
                buffer.copy_(new)
        elif state is not None:
            self.state = state.map(torch.clone) if torch.is_grad_enabled() or torch.compiler.is_compiling() else state
            self.seen = torch.zeros((), dtype=torch.long, device=state.recurrent.device)
            if not torch.compiler.is_compiling():
                for buffer in (*self.state.tensors(), self.seen):
                    mark_static_address(buffer)
        self.is_initialized = self.state is not None

    def replace(self, state: State) -> None:
        """Go on from a copy of the caller's state, which a step would otherwise overwrite."""
        state = state.map(lambda x: x.clone(memory_format=torch.contiguous_format))
        if self.state is None:
            self._store(state)
        self.state, self.history, self.was_assigned = state, [], True

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def crop(self, tokens_to_remove: int | Tensor) -> None:
        """`crop(-n)` takes back the last n tokens, and commits those before them."""
        count = -int(tokens_to_remove)
        recorded = sum(forward.length for forward in self.history)
        if count < 0:
            raise ValueError(f"crop takes minus the number of tokens to remove, got {-count}")
        if count > recorded:
            raise ValueError(
                f"cannot take back {count} tokens: {recorded} are recorded. Call activate_past_recording() on the "
                "cache before the forward; crops, reordering and packed input end the record"
            )
        self.seen -= count
        while count > 0:
            entry, length, rerun = self.history.pop()
            if count <= length:
                self._store(entry if count == length else rerun(entry, length - count))
            count -= length
        self.history = []

    def reset(self) -> None:
        self._store(None)
        self.seen *= 0
        self.history, self.was_assigned, self.is_count_assumed = [], False, False

    def _select_rows(self, select: Callable[[Tensor], Tensor]) -> None:
        if self.state is not None:
            selected = self.state.map(select)
            if len(selected.recurrent) == len(self.state.recurrent):
                self._store(selected)
            else:
                self.state = selected
        self.history = []

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._select_rows(lambda state: state.index_select(0, beam_idx.to(state.device)))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._select_rows(lambda state: state[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select_rows(lambda state: state.repeat_interleave(repeats, dim=0))

    def get_seq_length(self) -> int | Tensor:  # type: ignore[override]
        return self.seen

    def get_max_length(self) -> int:
        return self.max_cache_len or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return (limit if (limit := self.get_max_length()) > 0 else int(self.seen) + query_length), 0

    def offload(self) -> None:
        """The state does not grow, so it stays on its device."""

    prefetch = offload

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("this cache layer holds a recurrent state, not keys and values: is its layer_idx used twice?")

    lazy_initialization = update


def snapshot(cache: Any) -> Any:
    """A copy that shares the cache's tensors. None if some layer would change those in place."""
    kinds = RecurrentCacheLayer, DynamicLayer
    if (
        cache is None
        or isinstance(cache, StaticCache)
        or not all(type(x) in kinds or is_empty(x) for x in cache.layers)
    ):
        return None
    twin = copy.copy(cache)
    twin.layers = [shallow_copy(layer) for layer in cache.layers]
    for layer in twin.layers:
        layer.history = []
    return twin


def for_this_pass(cache: Any, layer_idx: int | None) -> Any:
    """The cache or, when checkpointing repeats a call, a copy of it as it was then. So it advances only once."""
    is_again, before = as_at_first(lambda: snapshot(cache)) if isinstance(cache, Cache) else (False, None)
    if is_again and (before := snapshot(before)) is not None:
        return before
    if is_again and not all(map(is_empty, cache.layers[layer_idx:][:1])):  # An empty one was made in this pass.
        raise ValueError(
            "checkpointing runs this call again, and its cache has moved on: give torch.utils.checkpoint "
            "use_reentrant=False and the call a fla.models.utils.Cache, or leave the call out of the checkpoint"
        )
    return cache


def is_empty(layer: Any) -> bool:
    if hasattr(layer, "has_previous_state"):  # transformers' own entry for a recurrent state
        return not any(layer.has_previous_state.values())
    return not layer.is_initialized


def position_of(memory: RecurrentCacheLayer | None) -> tuple[int | Tensor, bool]:
    """The tokens so far, and whether the cache is static."""
    return (0, False) if memory is None else (memory.seen, memory.max_cache_len is not None)


def recurrent_cache_layer(cache: Cache, layer_idx: int | None) -> RecurrentCacheLayer:
    """The layer's entry in any transformers cache. On first use it replaces the empty stock entry there."""
    if not isinstance(cache, Cache):
        raise ValueError(f"past_key_values must be a transformers Cache, got {type(cache).__name__}")
    if layer_idx is None:
        raise ValueError("a layer needs layer_idx to use a cache")
    while len(cache.layers) <= layer_idx:
        if cache.layer_class_to_replicate is None:
            raise ValueError(f"layer_idx is {layer_idx}, but the cache has {len(cache.layers)} layers")
        cache.layers.append(cache.layer_class_to_replicate())
    stock = cache.layers[layer_idx]
    if isinstance(stock, RecurrentCacheLayer):
        return stock
    if isinstance(stock, CacheLayerMixin) and stock.is_initialized and stock.get_seq_length() > 0:
        raise ValueError(f"the cache holds keys and values for layer {layer_idx}. {NO_PREFIX}")
    layer = RecurrentCacheLayer(
        max_cache_len=cache.get_max_length()
        if isinstance(cache, StaticCache) or isinstance(stock, StaticLayer)
        else None,
        record_past=getattr(stock, "record_past", False) or getattr(cache, "record_past", False),
    )
    cache.layers[layer_idx] = layer
    return layer
