"""A row that holds a prefix tree, as TRL packs a prompt with its completions: each segment continues its parent."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Level(NamedTuple):
    """The segments that have equally many ancestors. They run as one packed row."""

    tokens: Tensor  # Their tokens' places in the row
    offsets: Tensor  # Their boundaries among those
    parents: Tensor  # Each one's parent's place in the level before


def read_tree(tokens: Tensor, mask: Any, keywords: dict[str, Any]) -> tuple[Level, ...]:
    """From `tree_cu_seqlens_q`, the segments' offsets, and `tree_segment_parents`, which has -1 for a root."""
    parents, offsets = keywords["tree_segment_parents"].tolist(), keywords["tree_cu_seqlens_q"].tolist()
    covers = len(tokens) == 1 and offsets == sorted(offsets) and (offsets[0], offsets[-1]) == (0, tokens.shape[1])
    if not covers or mask is not None or len(offsets) != len(parents) + 1:
        raise ValueError("tree_cu_seqlens_q must cut one row, with no attention_mask, into a segment for each parent")
    levels: list[list[int]] = []
    places = {-1: (-1, -1)}  # Each segment's level, and its place there
    for segment, parent in enumerate(parents):
        if parent not in places:
            raise ValueError(f"in tree_segment_parents, segment {segment} must come after its parent {parent}")
        depth = places[parent][0] + 1
        levels += [[]] * (depth == len(levels))
        places[segment] = depth, len(levels[depth])
        levels[depth].append(segment)

    def level(segments: list[int]) -> Level:
        own = torch.cat([torch.arange(offsets[n], offsets[n + 1]) for n in segments])
        bounds = torch.tensor([0, *(offsets[n + 1] - offsets[n] for n in segments)]).cumsum(0).int()
        above = torch.tensor([places[parents[n]][1] for n in segments])
        return Level(*(x.to(tokens.device) for x in (own, bounds, above)))

    return tuple(map(level, levels))
