"""flash-linear-attention's helpers for padding."""

from torch import Tensor

from fla.ops.utils.index import prepare_cu_seqlens_from_mask

__all__ = ["get_unpad_data", "index_first_axis", "pad_input"]


def get_unpad_data(attention_mask: Tensor) -> tuple[Tensor, Tensor, int]:
    """For a 0/1 mask `[B, T]`: the flat indices of its ones, their int32 offsets, and the longest row's length."""
    cu_seqlens = prepare_cu_seqlens_from_mask(attention_mask)
    return attention_mask.flatten().nonzero().flatten(), cu_seqlens, int(cu_seqlens.diff().max())


def index_first_axis(x: Tensor, indices: Tensor) -> Tensor:
    """`x[indices]`."""
    return x[indices]


def pad_input(hidden_states: Tensor, indices: Tensor, batch_size: int, seq_len: int) -> Tensor:
    """Put packed tokens back at their flat `indices` in `[B, T, ...]`, with zeros elsewhere."""
    padded = hidden_states.new_zeros(batch_size * seq_len, *hidden_states.shape[1:])
    padded[indices] = hidden_states
    return padded.unflatten(0, (batch_size, seq_len))
