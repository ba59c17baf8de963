"""A token as n rows of the gated delta rule: the first has its decay, and the last its query."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.checks import INTEGERS, check_tensor
from fla.ops.cp.context import FLACPContext, check_share
from fla.ops.inputs import Tensors
from fla.utils import check_sizes


def as_rows(n: int, q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor, *rest: Tensor | None) -> Tensors:
    """`rest` is the initial state, the offsets and their copy."""
    check_sizes(num_householder=n)
    (B, T, _, _), (state, *offsets) = check_tensor("q", q, ["B", "T", "H", "K"]).shape, rest
    HV = check_tensor("v, with num_householder rows a token,", v, (B, T * n, "HV", "V")).shape[2]
    g = q.new_zeros(B, T, HV) if g is None else check_tensor("g", g, (B, T, HV))
    q, g = F.pad(q.unsqueeze(2), (0, 0, 0, 0, n - 1, 0)), F.pad(g.unsqueeze(2), (0, 0, 0, n - 1))
    offsets = [None if y is None else check_tensor("cu_seqlens", y, dtypes=INTEGERS) * n for y in offsets]
    return Tensors(q.flatten(1, 2), k, v, g.flatten(1, 2), beta, None, None, state, *offsets)


def context_of_rows(context: FLACPContext | None, q: Tensor, n: int) -> FLACPContext | None:
    """Only as far as the op reads it."""
    if context is None:
        return None
    # Copying the counts would tie a compiled graph to one layout of documents.
    unread = dataclasses.replace(check_share(context, q), pre_num_ranks=0, post_num_ranks=0, pre_num_conv_tokens=0)
    return dataclasses.replace(unread, cu_seqlens=context.cu_seqlens * n, length=context.length * n)


def last_rows(o: Tensor, n: int) -> Tensor:
    return o[:, n - 1 :: n].contiguous()


def states_of_tokens(states: Tensor, x: Tensors, n: int, size: int) -> Tensor:
    """Of the states entering each chunk of rows, every n-th in a sequence enters a chunk of tokens."""
    if x.cu_seqlens is None:
        return states[:, ::n]
    known = x.cu_seqlens if x.cu_seqlens_cpu is None else x.cu_seqlens_cpu
    counts = (known.diff() + size - 1) // size
    place = torch.arange(states.shape[1], device=known.device) - (counts.cumsum(0) - counts).repeat_interleave(counts)
    return states[:, place % n == 0]
