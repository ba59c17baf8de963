"""A run's settings, and the YAML files that hold them."""

import dataclasses
import difflib
import math
import re
import types
import typing
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import yaml

from fla.train.text import read_text


def _tiny_kda() -> dict[str, Any]:
    return {
        "model_type": "kda",
        "hidden_size": 128,
        "num_hidden_layers": 2,
        "num_heads": 2,
        "head_dim": 32,
        "intermediate_size": 256,
    }


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The keys of a config file; docs/training.md explains each. The defaults are configs/kda-tiny.yaml."""

    model: dict[str, Any] = dataclasses.field(default_factory=_tiny_kda)
    data: str | None = None
    output: str | None = None
    steps: int = 400
    seq_len: int = 128
    batch_size: int = 16
    micro_batch_size: int | None = None
    learning_rate: float = 5e-3
    warmup_fraction: float = 0.1
    final_lr_fraction: float = 0.1
    weight_decay: float = 0.1
    adam_beta1: float = 0.9
    adam_beta2: float = 0.95
    max_grad_norm: float | None = 1.0
    precision: str | None = None
    eval_tokens: int = 65536
    eval_every: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            check_type(field.name, getattr(self, field.name), field.type)
        for keys, (wanted, holds) in _LIMITS.items():
            for key in keys:
                value = getattr(self, key)
                if value is not None and not holds(value):
                    raise ValueError(f"{key} must be {wanted}, not {value!r}")


_LIMITS = {
    ("steps", "batch_size", "micro_batch_size", "eval_tokens", "eval_every"): ("at least 1", lambda x: x >= 1),
    ("seq_len",): ("at least 2", lambda x: x >= 2),
    ("learning_rate", "max_grad_norm"): ("above 0 and finite", lambda x: 0 < x < math.inf),
    ("weight_decay",): ("at least 0 and finite", lambda x: 0 <= x < math.inf),
    ("warmup_fraction", "final_lr_fraction"): ("from 0 to 1", lambda x: 0 <= x <= 1),
    ("adam_beta1", "adam_beta2"): ("at least 0 and below 1", lambda x: 0 <= x < 1),
    ("seed",): ("from 0 to 4294967295", lambda x: 0 <= x < 2**32),
    ("precision",): ("bf16 or float32", lambda x: x in ("bf16", "float32")),
    ("data", "output"): ("a path", bool),
}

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
    """Refuse a value that is not of the annotated type. An int serves as a float; a bool is not a number."""
    members = typing.get_args(annotation) if isinstance(annotation, types.UnionType) else [annotation]
    kinds = [typing.get_origin(member) or member for member in members]
    if type(value) not in kinds and not (type(value) is int and float in kinds):
        wanted = " or ".join(_TYPE_NAMES[kind] for kind in kinds)
        raise ValueError(f"{key} must be {wanted}, not {value!r}")


def check_keys(keys: Iterable[object], valid: Collection[str], prefix: str = "") -> None:
    for key in keys:
        if key not in valid:
            raise ValueError(f"unknown key '{prefix}{key}'; the nearest valid one is '{prefix}{_nearest(key, valid)}'")


def _nearest(key: object, valid: Collection[str]) -> str:
    return difflib.get_close_matches(str(key).lower(), valid, n=1, cutoff=0)[0]


def load_config(path: str | Path | None = None, **overrides: Any) -> TrainConfig:
    """The defaults, replaced by the keys of a YAML file and then by `overrides`."""
    settings = ({} if path is None else _read_yaml(Path(path))) | overrides
    check_keys(settings, [field.name for field in dataclasses.fields(TrainConfig)])
    return TrainConfig(**settings)


class _Loader(yaml.SafeLoader):
    """PyYAML follows YAML 1.1, where 3e-4 is text, and lets the last of two equal keys win. This does neither."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _construct_exponent(loader: _Loader, node: yaml.ScalarNode) -> float:
    number = float(node.value)
    # So that `steps: 1e5` is a whole number.
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


_Loader.add_implicit_resolver("!exponent", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789"))
_Loader.add_constructor("!exponent", _construct_exponent)


def _read_yaml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"no config file at {path}")
    text = read_text(path)
    # Pasted from a web page, it looks like a space but becomes part of a key or a value.
    if pasted := re.search("^[^#\"'\n]*\xa0", text, re.MULTILINE):
        number = text.count("\n", 0, pasted.start()) + 1
        raise ValueError(f"{path}, line {number}: a no-break space; replace it with a plain one")
    try:
        settings = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{path}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{path}: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold lines of the form 'key: value'; text to train on goes after --data")
    return settings
