"""Offsets and indices of packed sequences."""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.checks import INTEGERS, check_tensor
from fla.ops.inputs import read_offsets
from fla.utils import check_sizes

__all__ = ["prepare_chunk_indices", "prepare_cu_seqlens_from_mask", "prepare_lens_from_mask", "prepare_sequence_ids"]


def prepare_lens_from_mask(mask: Tensor) -> Tensor:
    """The number of real tokens in each row of a 0/1 mask `[B, T]`, as int32 `[B]`."""
    if mask.ndim != 2:
        raise ValueError(f"mask must be [B, T], got shape {tuple(mask.shape)}")
    return mask.sum(-1, dtype=torch.int32)


def prepare_cu_seqlens_from_mask(mask: Tensor, dtype: torch.dtype = torch.int32) -> Tensor:
    """Offsets `[B + 1]` of the rows of a 0/1 mask `[B, T]` once their real tokens are packed."""
    return F.pad(prepare_lens_from_mask(mask).cumsum(0, dtype=dtype), (1, 0))


def prepare_chunk_indices(cu_seqlens: Tensor, chunk_size: int, cu_seqlens_cpu: Tensor | None = None) -> Tensor:
    """One row (sequence, chunk within it) for each chunk. Waits for the device unless given `cu_seqlens_cpu`."""
    check_sizes(chunk_size=chunk_size)
    offsets = (cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu).cpu().long()
    chunks = (offsets.diff() + chunk_size - 1) // chunk_size
    sequence = torch.repeat_interleave(chunks)
    within = torch.arange(len(sequence), device="cpu") - (chunks.cumsum(0) - chunks)[sequence]
    return torch.stack([sequence, within], dim=1).to(cu_seqlens)


def prepare_sequence_ids(cu_seqlens: Tensor, cu_seqlens_cpu: Tensor | None = None) -> Tensor:
    """Each token's sequence, as int64 `[T]`. Empty ones count. Waits for the device unless given `cu_seqlens_cpu`."""
    name, offsets = ("cu_seqlens", cu_seqlens) if cu_seqlens_cpu is None else ("cu_seqlens_cpu", cu_seqlens_cpu)
    check_tensor("cu_seqlens", cu_seqlens, ["N + 1"], dtypes=INTEGERS)
    if len(check_tensor(name, offsets, cu_seqlens.shape, dtypes=INTEGERS)) == 0:
        raise ValueError("cu_seqlens must start at 0, got no offsets")
    tokens = torch.arange(read_offsets(offsets, sys.maxsize, name)[-1], device=cu_seqlens.device)
    return torch.searchsorted(cu_seqlens[1:].contiguous(), tokens, right=True)
