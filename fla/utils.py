"""Small helpers that depend on nothing else in the package."""

import difflib
import functools
import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from types import UnionType
from typing import Any, ParamSpec, TypeVar, get_args, get_origin

import torch

__all__ = ["tensor_cache"]

Params = ParamSpec("Params")
Result = TypeVar("Result")

# What transformers and its Trainer hand down to every layer. They concern the loss, the outputs that a model collects,
# a cache that is passed separately or flash attention's launch, so none can change what an op or a layer computes.
HARMLESS_KEYWORDS = frozenset(
    {
        "cache_position",
        "max_length_k",
        "max_length_q",
        "num_items_in_batch",
        "output_attentions",
        "output_hidden_states",
        "output_router_logits",
        "return_dict",
        "shift_labels",
        "use_cache",
    }
)
# The keywords that say where a call's documents are
MARKS = (
    *("cu_seqlens", "cu_seqlens_cpu", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    *("position_ids", "seq_idx", "cp_context", "documents"),
)
_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a mapping of keys to values",
    list: "a list",
    type(None): "null",
}


def tensor_cache(fn: Callable[Params, Result]) -> Callable[Params, Result]:
    """Remember the results of the last four calls, by the identity of their arguments.

    A tensor changed in place is still the same argument.
    """
    calls: deque[tuple[dict[Any, Any], Result]] = deque(maxlen=4)

    @functools.wraps(fn)
    def cached(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        for seen, result in tuple(calls):
            if seen.keys() == given.keys() and all(seen[name] is given[name] for name in given):
                return result
        result = fn(*args, **kwargs)
        calls.append((given, result))
        return result

    return cached


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive integer, got {size!r}")


def check_positive(**numbers: object) -> None:
    for name, number in numbers.items():
        if isinstance(number, bool) or not isinstance(number, int | float) or not 0 < number < float("inf"):
            raise ValueError(f"{name} must be a positive number, got {number!r}")


def check_flags(**flags: object) -> None:
    """0, 1 and None count too. Text would be true whatever it says."""
    for name, flag in flags.items():
        if flag not in (True, False, None):
            raise ValueError(f"{name} must be true or false, without quotes, got {flag!r}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}")


def check_type(key: str, value: object, annotation: Any) -> None:
    """Refuse a value that is not of the annotated type. An int serves as a float; a bool is not a number.

    A type that YAML lacks, as a user's config class may have, is left to that class.
    """
    members = get_args(annotation) if isinstance(annotation, UnionType) else [annotation]
    kinds = [get_origin(member) or member for member in members]
    fits = type(value) in kinds or (type(value) is int and float in kinds)
    if not fits and all(kind in _TYPE_NAMES for kind in kinds):
        wanted = " or ".join(_TYPE_NAMES[kind] for kind in kinds)
        raise ValueError(f"{key} must be {wanted}, not {value!r}")


def check_keys(keys: Iterable[object], valid: Collection[str], prefix: str = "", **other_names: str) -> None:
    """`other_names` maps what a user may write to the key that is meant, for the hint."""
    for key in keys:
        if key not in valid:
            hint = other_names.get(name := nearest(key, [*valid, *other_names]), name)
            raise ValueError(f"unknown key '{prefix}{key}'; the nearest valid one is '{prefix}{hint}'")


def nearest(key: object, valid: Collection[str]) -> str:
    return difflib.get_close_matches(str(key).lower(), valid, n=1, cutoff=0)[0]


def check_keywords(keywords: Mapping[str, object], harmless: Collection[str] = ()) -> None:
    """Refuse what is left in a `**kwargs`, unless it cannot change a result. None asks for nothing."""
    for name, value in keywords.items():
        if name in HARMLESS_KEYWORDS or name in harmless or value is None or (name == "is_causal" and value is True):
            continue
        raise TypeError(f"unexpected keyword argument '{name}': fla does not implement it here, and will not ignore it")


@functools.cache
def setting_of(variable: str, *others: str) -> str:
    """A switch in the environment: "1", which is the default, "0" or one of the others. It is read once."""
    if (setting := os.environ.get(variable, "1")) not in ("0", "1", *others):
        raise ValueError(f"{variable} must be {' or '.join(('0', '1', *others))}, got {setting!r}")
    return setting


def widened(x: torch.Tensor) -> torch.Tensor:
    """x in float32, or in float64 if it has that already."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def autocast_dtype(x: torch.Tensor) -> torch.dtype:
    """The dtype in which a linear layer multiplies x."""
    if x.dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(device := x.device.type):
        return torch.get_autocast_dtype(device)
    return x.dtype


def autocast_once(x: torch.Tensor) -> torch.Tensor:
    """Cast x as autocast would, so that the projections that read it share one copy for their backward."""
    return x if (dtype := autocast_dtype(x)) == x.dtype else x.to(dtype)
