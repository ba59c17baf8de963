"""Tables that read well in a terminal, and paste into Markdown."""

from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate


def format_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Each row maps headings to cells. The first column is aligned left, and a cell that a row lacks is a dash."""
    escaped = [{key.replace("|", r"\|"): cell.replace("|", r"\|") for key, cell in row.items()} for row in rows]
    layout: Any = {"colglobalalign": "right", "colalign": ["left"], "missingval": "-"}
    return tabulate(escaped, "keys", "pipe", disable_numparse=True, **layout)
