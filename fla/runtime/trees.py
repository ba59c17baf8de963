"""Nests of tuples, named or not, for what takes only flat lists of tensors. Torch's pytrees are too slow for that."""

from collections.abc import Iterator
from typing import Any

Form = tuple[type, list[Any]]  # A tuple's type, and for each item its form or None


def flatten(tree: tuple, found: list[Any]) -> Form:
    """Add the tree's leaves to `found`."""
    return type(tree), [flatten(x, found) if isinstance(x, tuple) else found.append(x) for x in tree]  # type: ignore[func-returns-value]


def unflatten(form: Form, new: Iterator[Any]) -> Any:
    return tuple.__new__(form[0], [next(new) if x is None else unflatten(x, new) for x in form[1]])


def leaves(tree: tuple) -> list[Any]:
    found: list[Any] = []
    flatten(tree, found)
    return found
