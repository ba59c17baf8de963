"""Which tokens a rank holds, and which other ranks hold parts of the same documents."""

import bisect
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fla.ops.checks import INTEGERS, check_offsets_form, check_tensor
from fla.ops.cp.comm import name_of
from fla.ops.inputs import read_offsets
from fla.utils import check_choice, check_sizes

__all__ = ["FLACPContext", "build_cp_context"]


@dataclass(eq=False)  # Not a tuple, whose tensors DDP and FSDP would all move to the GPU
class FLACPContext:
    """One rank's view of a row of packed documents. `build_cp_context` makes it."""

    group: ProcessGroup | None
    cu_seqlens: Tensor  # The rank's own offsets, from 0 to `length`, without empty documents
    cu_seqlens_cpu: Tensor
    pre_num_ranks: int  # The earlier ranks that hold part of its first document
    post_num_ranks: int  # The later ranks that hold part of its last
    pre_num_conv_tokens: int  # Its first document's tokens on earlier ranks
    conv1d_kernel_size: int | None

    rank: int
    world_size: int
    length: int  # The tokens that each rank holds
    group_name: str  # A torch.library op can take this, and not the group.
    # The counts above, on the device: a compiled graph would take the integers for constants.
    partners: Tensor  # [world_size]: whether `pre_num_ranks` or `post_num_ranks` counts that rank
    start_position: Tensor  # []: `pre_num_conv_tokens`

    @property
    def num_seqs(self) -> int:
        return len(self.cu_seqlens) - 1

    @property
    def is_cp_enabled(self) -> bool:
        return self.group is not None

    @property
    def is_first_rank(self) -> bool:
        return self.pre_num_ranks == 0

    @property
    def is_last_rank(self) -> bool:
        return self.post_num_ranks == 0


def build_cp_context(
    cu_seqlens: Tensor,
    group: ProcessGroup | None,
    conv1d_kernel_size: int | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    use_tf32x3_affine_chain: bool = True,
    layout: str = "contiguous",
) -> FLACPContext:
    """The context in which rank r of W holds the tokens from `r * T / W` to `(r + 1) * T / W`.

    Args:
        cu_seqlens: [N+1] offsets of the documents among all T tokens, the same on every rank, on the tokens' device.
        group: The ranks. With None, this process holds all the tokens.
        conv1d_kernel_size: The width of the widest convolution that is to take the context.
        cu_seqlens_cpu: A copy of the offsets on the host, which spares waiting for the device.
        use_tf32x3_affine_chain: No effect. The ranks' maps are always chained at that precision.
    """
    check_choice("layout", layout, ["contiguous"])
    if group is not None and not isinstance(group, ProcessGroup):
        raise ValueError(f"group must be None or a ProcessGroup that this process belongs to, got {group!r}")
    rank, size = (0, 1) if group is None else (group.rank(), group.size())
    offsets = _read_all_offsets(cu_seqlens, cu_seqlens_cpu)
    length, rest = divmod(offsets[-1], size)
    if rest or not length:
        raise ValueError(f"cu_seqlens must end at a positive multiple of the group's {size} ranks, got {offsets[-1]}")
    if conv1d_kernel_size is not None:
        check_sizes(conv1d_kernel_size=conv1d_kernel_size)
        if size > 1 and length < conv1d_kernel_size - 1:
            raise ValueError(
                f"a convolution of width {conv1d_kernel_size} needs at least {conv1d_kernel_size - 1} tokens on each "
                f"rank, but {offsets[-1]} tokens on {size} ranks leave {length}"
            )

    start, end = rank * length, (rank + 1) * length
    first, last = bisect.bisect_right(offsets, start) - 1, bisect.bisect_left(offsets, end)
    inner = sorted({offset - start for offset in offsets[first + 1 : last]})
    own = torch.tensor([0, *inner, length], dtype=torch.int32, device="cpu")
    first_rank, last_rank = offsets[first] // length, (offsets[last] - 1) // length
    partners = torch.tensor([first_rank <= r <= last_rank and r != rank for r in range(size)], device="cpu")
    return FLACPContext(
        group=group,
        cu_seqlens=own.to(cu_seqlens.device, non_blocking=True, copy=True),
        cu_seqlens_cpu=own,
        pre_num_ranks=rank - first_rank,
        post_num_ranks=last_rank - rank,
        pre_num_conv_tokens=start - offsets[first],
        conv1d_kernel_size=conv1d_kernel_size,
        rank=rank,
        world_size=size,
        length=length,
        group_name="" if group is None else name_of(group),
        partners=partners.to(cu_seqlens.device, non_blocking=True),
        start_position=torch.full((), start - offsets[first], device=cu_seqlens.device),
    )


def _read_all_offsets(cu_seqlens: Tensor, copy: Tensor | None) -> list[int]:
    check_offsets_form(cu_seqlens)
    if copy is None:
        return read_offsets(copy := cu_seqlens.cpu(), int(copy[-1]))
    check_tensor("cu_seqlens_cpu", copy, cu_seqlens.shape, torch.device("cpu"), INTEGERS)
    return read_offsets(copy, int(copy[-1]), "cu_seqlens_cpu")


def check_share(context: object, tokens: Tensor, **refused: object) -> FLACPContext:
    """Check that tokens `[1,T,...]` are a rank's share, and that each `refused` argument is None or False.

    It finds the same on every rank, so a caller that checks before its collective leaves none of them waiting.
    """
    if not isinstance(context, FLACPContext):
        raise ValueError(f"cp_context must be None or come from build_cp_context, got {type(context).__name__}")
    for name, value in refused.items():
        if value is not None and value is not False:
            raise ValueError(f"{name} cannot be used with cp_context: leave it out")
    if tokens.shape[:2] != (1, context.length):
        raise ValueError(
            f"with this cp_context each of {context.world_size} ranks holds a batch of 1 with {context.length} tokens, "
            f"got shape {list(tokens.shape)}"
        )
    if tokens.device != context.cu_seqlens.device:
        raise ValueError(
            f"cp_context must be built from cu_seqlens on the tokens' device, {tokens.device}, "
            f"got {context.cu_seqlens.device}"
        )
    return context
