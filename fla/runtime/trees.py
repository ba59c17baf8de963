"""Nests of tuples, named or not, for what takes only flat lists of tensors. Torch's pytrees are too slow for that."""

from collections.abc import Iterator
from typing import Any


def leaves(tree: tuple | list) -> list[Any]:
    found = []
    for x in tree:
        if isinstance(x, tuple | list):
            found += leaves(x)
        else:
            found.append(x)
    return found


def with_leaves(tree: Any, new: Iterator[Any]) -> Any:
    """A tree of the same form, with the next of `new` for each leaf."""
    items = [with_leaves(x, new) if isinstance(x, tuple | list) else next(new) for x in tree]
    return tuple.__new__(type(tree), items) if isinstance(tree, tuple) else items
