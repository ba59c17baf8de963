"""Command-line parsing that drops nothing, and errors without a traceback."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def exit_on_error(kinds: tuple[type[Exception], ...] = (ValueError, OSError)) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise SystemExit(f"error: {error}") from error


class Parser(argparse.ArgumentParser):
    """Refuses a flag that is given two values, of which argparse would keep the last. Takes no abbreviations."""

    def __init__(self, prog: str, description: str | None) -> None:
        super().__init__(prog=prog, description=description, allow_abbrev=False)
        self.register("action", None, _StoreOnce)

    def add_output(self, default: str | None, meaning: str) -> None:
        meaning += f" (default: {default})" if default else ""
        self.add_argument("--output", type=Path, default=default, metavar="FILE", help=meaning)


class _StoreOnce(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, flag: str | None = None) -> None:
        given = vars(namespace).setdefault("_given", {})
        if flag and self.dest in given and (first := given[self.dest]) != value:
            raise SystemExit(f"error: {flag} is given twice, as {first} and as {value}; it takes one value")
        given[self.dest] = value
        setattr(namespace, self.dest, value)
