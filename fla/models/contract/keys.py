"""Checks the keys and values of a config that a user wrote."""

import difflib
import types
import typing
from collections.abc import Collection, Iterable, Mapping
from typing import Any

_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a mapping of keys to values",
    list: "a list",
    type(None): "null",
}


def check_type(key: str, value: object, annotation: Any) -> None:
    """Refuse a value that is not of the annotated type. An int serves as a float; a bool is not a number.

    A type that YAML lacks, as a user's config class may have, is left to that class.
    """
    members = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else [annotation]
    kinds = [typing.get_origin(member) or member for member in members]
    fits = type(value) in kinds or (type(value) is int and float in kinds)
    if not fits and all(kind in _TYPE_NAMES for kind in kinds):
        wanted = " or ".join(_TYPE_NAMES[kind] for kind in kinds)
        raise ValueError(f"{key} must be {wanted}, not {value!r}")


def check_keys(
    keys: Iterable[object], valid: Collection[str], prefix: str = "", other_names: Mapping[str, str] | None = None
) -> None:
    """`other_names` maps what a user may write to the key that is meant, for the hint."""
    meant = {name: name for name in valid} | dict(other_names or {})
    for key in keys:
        if key not in valid:
            hint = meant[nearest(key, meant)]
            raise ValueError(f"unknown key '{prefix}{key}'; the nearest valid one is '{prefix}{hint}'")


def nearest(key: object, valid: Collection[str]) -> str:
    return difflib.get_close_matches(str(key).lower(), valid, n=1, cutoff=0)[0]
