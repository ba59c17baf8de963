"""Tables that read well in a terminal, and paste into Markdown."""

from collections.abc import Mapping, Sequence


def format_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Each row maps headings to cells. The first column is aligned left, and a cell that a row lacks is a dash."""
    columns = []
    for index, heading in enumerate(dict.fromkeys(heading for row in rows for heading in row)):
        cells = [cell.replace("|", r"\|") for cell in (heading, *(row.get(heading, "-") for row in rows))]
        width = max(3, *map(len, cells))
        cells.insert(1, "-" * (width - 1) + (":" if index else "-"))
        columns.append([cell.rjust(width) if index else cell.ljust(width) for cell in cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
