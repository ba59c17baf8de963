"""The values of the config keys `data` and `eval_data`: which sources, with which names, weights and options."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fla.data.settings import read_value
from fla.data.sources import FLAGS, Source

# These are also keys of the config, where they hold for each source of `data` that lacks its own.
OPTIONS = (*(key for key in FLAGS if key != "data"), "max_tokens")

_KEYS = ("path", "name", "weight", *OPTIONS)
_TEXT = ("text (put a number in quotes)", lambda x: isinstance(x, str) and x != "")
_LIMITS = {
    "weight": ("a number above 0", lambda x: type(x) in (int, float) and 0 < x < math.inf),
    "max_tokens": ("a whole number above 0", lambda x: type(x) is int and x > 0),
}


@dataclasses.dataclass(frozen=True)
class Entry:
    """One source, as the config has it. Making one looks at no file."""

    name: str
    path: str | None = None
    weight: float | None = None
    max_tokens: int | None = None
    options: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def source(self) -> Source:
        return Source(self.path, **self.options)


def parse_entries(settings: Mapping[str, Any]) -> tuple[list[Entry], list[Entry]]:
    """The sources to train on and those to score, from a config's `data`, `eval_data` and `OPTIONS`."""
    shared = {key: settings[key] for key in OPTIONS if settings.get(key) is not None}
    trained = [{}] if settings.get("data") is None else _sources("data", settings["data"])
    scored = [] if settings.get("eval_data") is None else _sources("eval_data", settings["eval_data"])
    if not trained:
        raise ValueError("data must have at least one source")
    if unused := [key for key in shared if all(key in source for source in trained)]:
        raise ValueError(f"{unused[0]} would have no effect, since each source of data has its own")
    if len({source.get("weight") is None for source in trained}) > 1:
        raise ValueError("data: give each source a weight, or none, for shares in proportion to their tokens")
    if any(source.get("weight") is not None for source in scored):
        raise ValueError("eval_data takes no weight: each of its sources is scored by itself")
    entries = [_entry(shared | source) for source in trained], [_entry(source) for source in scored]
    names = [entry.name for group in entries for entry in group]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two sources of data and eval_data are called {twice[0]!r}; drop one, or give each a name")
    return entries


def from_command(key: str, texts: Sequence[str]) -> Any:
    """The key's value, from each `--data TEXT` or `data=TEXT`. A text is a path, or else YAML in brackets."""
    values = [
        read_value(key, text) if re.fullmatch(r"null|[\[{].*[,:].*[]}]", text) and not os.path.exists(text) else text
        for text in dict.fromkeys(texts)
    ]
    return values[0] if len(values) == 1 else [source for value in values for source in _listed(value)]


def _listed(value: Any) -> list[Any]:
    """One source, a list of them, or a mapping from their names."""
    if isinstance(value, dict) and (joined := [key for key, own in value.items() if own is None and ":" in str(key)]):
        raise ValueError(f"{joined[0]!r} in a source needs a space after its colon, as in {{path: web/, weight: 2}}")
    if isinstance(value, dict) and not value.keys() & set(_KEYS):
        return [{"name": name} | (own if isinstance(own, dict) else {"path": own}) for name, own in value.items()]
    return value if isinstance(value, list) else [value]


def _sources(key: str, value: Any) -> list[dict[str, Any]]:
    sources = [source if isinstance(source, dict) else {"path": source} for source in _listed(value)]
    for number, source in enumerate(sources, 1):
        where = key if len(sources) == 1 else f"{key}, source {number}"
        if unknown := [name for name in source if name not in _KEYS]:
            raise ValueError(f"{where}: unknown key {unknown[0]!r}; a source has {', '.join(_KEYS)}")
        if source.get("path") in (None, ""):
            raise ValueError(f"{where} must be a name or a path, or a mapping with one as its path")
        for name, own in source.items():
            wanted, holds = _LIMITS.get(name, _TEXT)
            if own is not None and not holds(own):
                raise ValueError(f"{where}: {name} must be {wanted}, not {own!r}")
    return sources


def _entry(source: Mapping[str, Any]) -> Entry:
    options = {key: source.get(key) for key in OPTIONS if key != "max_tokens"}
    parts = [str(Source(source.get("path"))), options["subset"], options["split"]]
    name = source.get("name") or ":".join(filter(None, parts))
    return Entry(name, source.get("path"), source.get("weight"), source.get("max_tokens"), options)
