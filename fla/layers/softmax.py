"""Causal softmax attention within documents, for our hybrids and for transformers' models.

On a GPU in 16 bits, padded and packed calls go to torch's variable-length flash attention, which needs no mask and
never waits for the device. All else goes to SDPA, in memory that is linear in the length.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from fla.layers.documents import Documents
from fla.ops.cp import FLACPContext, library
from fla.runtime.tracing import can_wait
from fla.utils import autocast_once

NAME = "fla"  # In transformers' `AttentionInterface`
QUERIES_AT_ONCE = 1024  # A mask never spans more.
GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
BACKENDS = {
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
}
CHOOSING = threading.RLock()


@contextlib.contextmanager
def choosing(backends: list[SDPBackend]) -> Iterator[None]:
    """The choice is the whole process's, and two threads at once would restore each other's."""
    with CHOOSING, sdpa_kernel(backends):
        yield


def without_cudnn() -> list[SDPBackend]:
    """The enabled backends. cuDNN builds a plan for each new length, in up to 0.2 s on an H100."""
    with CHOOSING:
        return [backend for backend, is_enabled in BACKENDS.items() if is_enabled()]


def only(backends: list[SDPBackend] | None) -> Any:
    if not backends:
        return contextlib.nullcontext()
    return sdpa_kernel(backends) if torch.compiler.is_compiling() else choosing(backends)


class Layout(NamedTuple):
    """Where T queries stand among L keys. A field that is None restricts nothing."""

    seen: int | Tensor = 0  # Keys before the first query; a tensor in a static cache, which has keys to spare
    window: int | None = None  # A query reads this many positions, its own included.
    mask: Tensor | None = None  # [B, 1, 1 or T, L], True where a key may be read
    positions: Tensor | None = None  # [B, L], if they differ from the keys' indices
    numbers: Tensor | None = None  # [B, L], each token's document

    def visible(self, rows: slice, columns: slice, device: torch.device, never_empty: bool) -> Tensor:
        """Booleans `[B or 1, 1, rows, columns]`. With `never_empty`, a padded query reads itself."""
        query = torch.arange(rows.start, rows.stop, device=device)[:, None] + self.seen
        key = torch.arange(columns.start, columns.stop, device=device)
        visible = (key <= query)[None, None]
        if self.numbers is not None:
            visible = visible & (self.numbers[:, None, query] == self.numbers[:, None, None, columns])
        if self.window is not None and self.positions is None:
            visible = visible & (key > query - self.window)
        elif self.window is not None and self.positions is not None:
            visible = visible & (self.positions[:, None, None, columns] > self.positions[:, None, query] - self.window)
        if self.mask is not None:
            visible = visible & (self.mask if self.mask.shape[2] == 1 else self.mask[:, :, rows])[..., columns]
        return visible | (key == query) if never_empty else visible


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Documents,
    layout: Layout,
    scale: float | None,
    dropout: float = 0.0,
    named: Callable | None = None,
) -> Tensor:
    """q `[B, H, T, d]`, k and v `[B, H or fewer, L, d]` -> `[B, T, H, d]`.

    A `named` function of q, k, v and the visible pairs takes the place of flash attention and SDPA.
    """
    q, k, v = map(autocast_once, (q, k, v))
    is_packed, waits = documents.offsets is not None, can_wait(q)
    if documents.context is not None:
        k, v, layout = with_earlier_ranks(k, v, documents.context, layout.window, waits)
    is_padded = documents.real is not None and k.shape[2] == q.shape[2] and getattr(documents.mask, "ndim", 2) == 2
    suits_flash = (is_packed or is_padded) and named is None and not dropout and (waits or documents.context is None)
    if suits_flash and q.is_cuda and has_flash(q.device, q.dtype, q.shape[3], v.shape[3]):
        return flash(q, k, v, documents, layout.window, scale)

    if k.shape[1] != q.shape[1]:  # Given grouped float32 heads, SDPA on a GPU forms all T * T scores.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    in_blocks = functools.partial(attend_in_blocks, scale=scale, dropout=dropout, named=named)
    if not is_packed:
        return in_blocks(q, k, v, layout)
    if not waits:
        if documents.context is None:
            layout = layout._replace(positions=documents.positions, numbers=documents.numbers)
        return in_blocks(q, k, v, layout)

    def pieces(x: Tensor) -> tuple[Tensor, ...]:  # Running each document alone spares all pairs from different ones.
        first, *others = documents.lengths
        return (
            documents.line.pack(x.transpose(1, 2)).transpose(1, 2).split([first + x.shape[2] - q.shape[2], *others], 2)
        )

    each = zip(pieces(q), pieces(k), pieces(v), strict=True)
    o = [in_blocks(q, k, v, Layout(k.shape[2] - q.shape[2], layout.window), varies=True) for q, k, v in each]
    return documents.line.unpack(torch.cat(o, 1), documents.shape)


def with_earlier_ranks(k: Tensor, v: Tensor, context: FLACPContext, window: int | None, waits: bool) -> tuple:
    """k and v after the keys of earlier ranks: those of the first document or, for a graph that serves any, all."""
    seen, reach = context.pre_num_conv_tokens if waits else context.rank * context.length, context.length
    if window is not None:
        seen, reach = min(seen, window - 1), min(reach, window - 1)
    if context.world_size > 1 and reach:
        sizes, both = [k.shape[3], v.shape[3]], torch.cat([k, v], 3)[0].transpose(0, 1)
        k, v = library.prepend_earlier(both, context.group_name, reach, seen).transpose(0, 1)[None].split(sizes, 3)
    if waits:
        return k, v, Layout(seen, window)
    starts = torch.cat([-context.start_position[None], context.cu_seqlens[1:]])
    numbers = torch.bucketize(torch.arange(-seen, context.length, device=starts.device)[None], starts, right=True)
    return k, v, Layout(seen, window, numbers=numbers)


@torch.compiler.assume_constant_result
def has_flash(device: torch.device, dtype: torch.dtype, key_size: int, value_size: int) -> bool:
    """Whether torch's flash attention is built and enabled, and takes such heads forward and backward."""
    capability = torch.cuda.get_device_capability(device)
    largest = 192 if capability[0] in (8, 12) and capability != (8, 0) else 256  # These have less shared memory.
    fits = dtype in (torch.bfloat16, torch.float16) and value_size <= key_size <= largest and key_size % 8 == 0
    is_built = torch.version.hip is None and torch.backends.cuda.is_flash_attention_available()
    return fits and is_built and capability >= (8, 0) and torch.backends.cuda.flash_sdp_enabled()


def flash(q: Tensor, k: Tensor, v: Tensor, documents: Documents, window: int | None, scale: float | None) -> Tensor:
    seen, size, spans = k.shape[2] - q.shape[2], v.shape[3], documents.spans
    v = F.pad(v, (0, q.shape[3] - size)) if size < q.shape[3] else v
    # The op tells the compiler that its results have its inputs' strides, which holds for contiguous ones.
    q, k, v = (documents.line.pack(x.transpose(1, 2))[0].contiguous() for x in (q, k, v))
    key_spans = F.pad(spans[1:] + seen, (1, 0)) if seen else spans
    longest = max(documents.longest, 2)  # At 1, the kernel takes each span for one query.
    options: Any = {"scale": scale, "window_size": (-1 if window is None else window - 1, 0), **GROUPED}
    with only([SDPBackend.FLASH_ATTENTION]):  # From torch 2.16 on it would prefer cuDNN, which we have not tested.
        o: Any = varlen_attn(q, k, v, spans, key_spans, longest, longest + seen, **options)
    return documents.line.unpack(o[None, ..., :size], documents.shape)


def attend_in_blocks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    scale: float | None,
    dropout: float,
    named: Callable | None,
    varies: bool = False,
) -> Tensor:
    """cuDNN gets only plain training, unless that `varies`."""
    length, seen, window = q.shape[2], layout.seen, layout.window
    is_plain = named is None and layout.mask is None and layout.numbers is None and isinstance(seen, int)
    is_plain = bool(is_plain and (seen == 0 or length == 1) and (window is None or seen + length <= window))
    # A block that the backward runs again needs the same backends, although the caller's context has ended.
    backends = None
    if not torch.compiler.is_compiling() and (varies or not is_plain or seen or not q.requires_grad):
        backends = without_cudnn()

    def sdpa(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
        is_causal = True if visible is None and length > 1 else False  # noqa: SIM210  Torch 2.11 traces `bool` symbolically.
        with only(backends):
            return F.scaled_dot_product_attention(q, k, v, visible, dropout, is_causal, scale=scale).transpose(1, 2)

    def block(q: Tensor, k: Tensor, v: Tensor, start: int) -> Tensor:
        rows, first, last = slice(start, min(start + QUERIES_AT_ONCE, length)), 0, k.shape[2]
        if isinstance(seen, int):
            last = seen + rows.stop
            if window is not None and layout.mask is None and layout.numbers is None:
                first = max(0, seen + start - window + 1)
        visible = layout.visible(rows, slice(first, last), q.device, never_empty=named is not None)
        return (named or sdpa)(q[:, :, rows], k[:, :, first:last], v[:, :, first:last], visible)

    if is_plain:
        return sdpa(q, k[:, :, : seen + length], v[:, :, : seen + length], None)
    if length <= QUERIES_AT_ONCE:
        return block(q, k, v, 0)
    # Recomputed in the backward, or the saved masks would add up to T * T.
    starts = [i * QUERIES_AT_ONCE for i in range((length - 1) // QUERIES_AT_ONCE + 1)]
    return torch.cat([checkpoint(block, q, k, v, start, use_reentrant=False) for start in starts], dim=1)


def attention_forward(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, documents: Documents | None = None, **kwargs: Any
) -> tuple[Tensor, None]:
    """For any of transformers' models that is called with `documents=`. All other calls go to its own "sdpa".

    No mask function has this name, so a model with `attn_implementation=NAME` builds no mask.
    """
    is_whole = documents is None or documents.offsets is None
    is_plain = is_whole and getattr(documents, "real", None) is None and kwargs.get("sliding_window") is None
    if documents is None or is_plain or (is_whole and (mask is not None or k.shape[2] != q.shape[2])):
        with only(None if q.requires_grad or torch.compiler.is_compiling() else without_cudnn()):
            return AttentionInterface()["sdpa"](module, q, k, v, mask, **kwargs)
    extras = {name: kwargs.get(name) for name in ("softcap", "s_aux", "position_bias", "indices")} | {"mask": mask}
    if given := [name for name, x in extras.items() if x is not None]:
        raise NotImplementedError(f"{type(module).__name__} gives its attention a {given[0]}, which fla's lacks")
    if k.shape[2] != q.shape[2] or not getattr(module, "is_causal", True) or kwargs.get("is_causal") is False:
        raise NotImplementedError(f"{type(module).__name__} is not causal self-attention without a cache, as fla's is")
    documents = documents.to(q.device)
    keys = documents.real[:, None, None] if is_whole and documents.real is not None else None
    layout = Layout(0, kwargs.get("sliding_window"), keys)
    return attend(q, k, v, documents, layout, kwargs.get("scaling"), kwargs.get("dropout", 0.0)), None


AttentionInterface.register(NAME, attention_forward)
