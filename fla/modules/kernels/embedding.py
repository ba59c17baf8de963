"""An embedding's gradient. A program adds up one word's tokens in their order, so the result repeats bit for bit."""

import torch
import triton.language as tl
from torch import Tensor

from fla.modules.kernels.common import gather
from fla.ops.kernels.tiles import cdiv, like
from fla.runtime.compiler import kernel
from fla.runtime.replay import launch, replayed

CONFIG = {"BT": 32, "BD": 256, "num_warps": 4}  # The commonest word sets the time, and a byte may be a third of all.


@kernel("padding")
def embed_back_kernel(
    dy: tl.tensor,
    order: tl.tensor,
    offsets: tl.tensor,
    dweight: tl.tensor,
    padding: int,
    D: tl.constexpr,
    BT: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """`order` lists the tokens word by word, and `offsets` says where each word's begin."""
    word, block = tl.program_id(0) // tl.cdiv(D, BD), tl.program_id(0) % tl.cdiv(D, BD)
    d, total = block * BD + tl.arange(0, BD), tl.full([BD], 0.0, tl.float32)
    end = tl.where(word == padding, 0, tl.load(offsets + word + 1))
    for start in range(tl.load(offsets + word), end, BT):
        t = start + tl.arange(0, BT)[:, None]
        rows = tl.load(dy + tl.load(order + t, t < end, 0) * D + d[None, :], (t < end) & (d[None, :] < D), 0.0)
        total += tl.sum(rows.to(tl.float32), 0)
    tl.store(dweight + word.to(tl.int64) * D + d, total, d < D)


@replayed
def embed_backward(dy: Tensor, ids: Tensor, words: int, padding: int) -> Tensor:
    (dy, ids), D = gather(dy, ids), dy.shape[-1]
    ids, order = ids.flatten().int().sort(stable=True)
    offsets = torch.searchsorted(ids, torch.arange(words + 1, dtype=ids.dtype, device=ids.device), out_int32=True)
    dweight = like(dy, words, D)
    launch(embed_back_kernel, words * cdiv(D, CONFIG["BD"]), dy, order, offsets, dweight, padding, D, **CONFIG)
    return dweight
