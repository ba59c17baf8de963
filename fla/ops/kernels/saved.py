"""What the chunked forward keeps for the backward."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla.ops.inputs import Options, Tensors, span_slots
from fla.ops.kernels import configs
from fla.ops.kernels.tiles import contiguous


class Saved(NamedTuple):
    """Prepared's last fields, then the split's. What a call does not use is None."""

    factors: Any
    decay: Any
    scores: Any
    inverse: Any
    norms: Any
    closed_at: Any
    transitions: Any
    starts: Any  # The state entering each segment


def restore(saved: Iterable[Tensor | None]) -> Saved:
    """Autograd's hooks may hand the tensors back in another layout, or at any address."""
    return Saved(*(x.clone() if x is not None and x.data_ptr() % 16 else x for x in map(contiguous, saved)))


def new_saved(x: Tensors, options: Options) -> Saved:
    """Also the op's fake, so sizes may be symbolic."""
    (_, _, HV, V), K, C = x.v.shape, int(x.k.shape[3]), int(options.chunk_size)
    delta, per_channel, new, wide = x.beta is not None, x.g.shape[3] > 1, x.q.new_empty, torch.float32
    spec, slots = configs.make_spec(C, 0, K), span_slots(x.q, x.cu_seqlens, C)
    transitions = starts = None
    if options.split_size:
        segments, side = span_slots(x.q, x.cu_seqlens, options.split_size), K if delta else 1
        transitions, starts = new((segments, HV, side, side), dtype=wide), new((segments, HV, V, K), dtype=wide)
        if x.cu_seqlens is not None:
            starts.zero_()  # Empty slots stay zero.
    return Saved(
        factors=new((slots, HV, 3, C), dtype=wide) if delta and not per_channel else None,
        decay=new((slots, HV, spec.padded_key if per_channel else 1), dtype=wide) if delta else None,
        scores=new((slots, HV, C, C)) if delta else None,
        inverse=new((slots, HV, C, C)) if delta else None,
        norms=new((slots, HV, 2, C), dtype=wide) if options.l2norm else None,
        closed_at=new((slots, HV, spec.level_blocks, C), dtype=torch.int8) if per_channel else None,
        transitions=transitions,
        starts=starts,
    )
