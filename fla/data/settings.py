"""Reads YAML as people write it."""

import re
from pathlib import Path
from typing import Any

import yaml

from fla.data.text import decode

_EXPONENT = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")


class _Loader(yaml.SafeLoader):
    """PyYAML follows YAML 1.1, where 3e-4 is text, 010 is 8 and the last of two equal keys wins. This does not."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would take for a number."""


def _construct_float(loader: _Loader, node: yaml.ScalarNode) -> float:
    number = loader.construct_yaml_float(node)
    # So that `steps: 1e5` is a whole number.
    return int(number) if _EXPONENT.match(node.value) and number.is_integer() and abs(number) < 2**53 else number


def _construct_int(loader: _Loader, node: yaml.ScalarNode) -> int:
    return int(node.value) if node.value.isdigit() else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:float", _construct_float)
_Loader.add_constructor("tag:yaml.org,2002:int", _construct_int)
for _class in (_Loader, _Dumper):
    _class.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"))


def format_settings(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False)


def read_settings(path: Path) -> dict[str, Any]:
    text = "".join(decode(path))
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


def read_value(key: str, text: str) -> Any:
    """A value from the command line, written as in a file."""
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"{key}={text}: {getattr(error, 'problem', error)}") from None
