"""Index arithmetic on sequences and pools of states, in torch and without waiting for the device unless asked."""

from typing import Any

import torch
from torch import Tensor

from fla.ops.inputs import Tensors
from fla.runtime.tracing import assert_on_device


def sequence_of_tokens(T: int, cu_seqlens: Tensor) -> Tensor:
    """Each token's sequence, and N for those past the last offset."""
    t = torch.arange(T, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    # Not a bare slice: on a GPU, torch 2.11's compiler drops the offset of a view that it searches.
    return torch.searchsorted(cu_seqlens[1:] - 1, t)


def reversed_tokens(tokens: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """The order along T that reverses each sequence. It is its own inverse."""
    T = tokens.shape[1]
    t = torch.arange(T, device=tokens.device)
    if cu_seqlens is None:
        return T - 1 - t
    sequence, edges = sequence_of_tokens(T, cu_seqlens), torch.cat([cu_seqlens, cu_seqlens.new_full((1,), T)])
    return (edges[sequence] + edges[sequence + 1] - 1 - t).clamp(0, T - 1)  # The op itself refuses bad offsets.


def read_slots(x: Tensors, slots: Tensor, on_host: bool) -> Tensors:
    """Check the slots, and replace the pool of states by each sequence's own."""
    pool: Any = x.initial_state
    if on_host:
        used = slots[slots >= 0].tolist()
        if len(set(used)) < len(used) or max(used, default=0) >= len(pool):
            raise ValueError(f"state_indices must be distinct and below the pool's size {len(pool)}, got {used}")
    else:
        assert_on_device((slots < len(pool)).all(), "state_indices must be below the pool's size")
    return x._replace(initial_state=pool[slots.clamp(min=0)])


def zero_padded(
    o: Tensor, final_state: Tensor | None, slots: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Zero the results of sequences with a negative slot."""
    padded = (slots < 0)[:, None, None, None]
    final_state = None if final_state is None else final_state.masked_fill(padded, 0)
    if cu_seqlens is not None:
        padded = torch.cat([slots, slots.new_zeros(1)])[sequence_of_tokens(o.shape[1], cu_seqlens), None, None] < 0
    return o.masked_fill(padded, 0), final_state


def compact_states(by_slot: Tensor, x: Tensors, size: int) -> Tensor:
    """The chunks' states as [B,chunks,HV,V,K], without the empty slots of packed input.

    The result's shape depends on the offsets, so without cu_seqlens_cpu this waits for the device.
    """
    B, T = x.q.shape[:2]
    if x.cu_seqlens is None:
        return by_slot.unflatten(0, (B, (T + size - 1) // size))
    known = x.cu_seqlens if x.cu_seqlens_cpu is None else x.cu_seqlens_cpu
    total = ((known.diff() + size - 1) // size).sum().item()
    counts = (x.cu_seqlens.diff() + size - 1) // size
    chunk, ends = torch.arange(total, device=by_slot.device), counts.cumsum(0)
    sequence = torch.searchsorted(ends, chunk, right=True)
    return by_slot[chunk + sequence + (x.cu_seqlens[:-1] // size - ends + counts)[sequence]].unsqueeze(0)
