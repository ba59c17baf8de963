"""Save the files beside a variant's that it imports, so that the saved folder loads anywhere."""

import ast
import re
import tokenize
from pathlib import Path

# Outside a `try`, transformers answers a failed import of ours with "pip install fla".
MISSING = [
    "except ModuleNotFoundError as error:",
    "    raise ImportError(",
    '        f"This model needs the package fla-delta, which is imported as fla ({error}). "',
    '        "Run `pip install .` in a clone of fla-delta. The package named fla is another project."',
    "    ) from error",
]


def save_with_helpers(source: Path, folder: Path, saved: set[Path] | None = None) -> None:
    """transformers loads a folder's code as a package, and `--imports` as plain modules. The copies work as both."""
    saved = set() if saved is None else saved
    saved.add(source)
    with tokenize.open(source) as file:
        text = file.read()
    lines = text.split("\n")
    imports = (x for x in ast.walk(ast.parse(text)) if isinstance(x, ast.Import | ast.ImportFrom))
    for node in sorted(imports, key=lambda node: -node.lineno):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [str(node.module)]
        helpers = [name for name in names if source.with_name(f"{name}.py").is_file()]
        for helper in {source.with_name(f"{name}.py") for name in helpers} - saved:
            save_with_helpers(helper, folder, saved)
        indent = lines[node.lineno - 1][: node.col_offset]
        if helpers and not any(re.search(rf"from \.{name} import", text) for name in helpers):
            attempt = [f"    {line}" for line in relative(node, helpers)]
            block = ["try:", *attempt, "except ImportError:", f"    {ast.unparse(node)}"]
        elif not indent and any(name.partition(".")[0] == "fla" for name in names):
            block = ["try:", f"    {ast.unparse(node)}", *MISSING]
        else:
            continue
        if not indent.strip():
            after = lines[(node.end_lineno or 0) - 1].encode()[node.end_col_offset :].decode().removeprefix(";").strip()
            lines[node.lineno - 1 : node.end_lineno] = [indent + line for line in (*block, after) if line]
    (folder / source.name).write_text("\n".join(lines), encoding=file.encoding)


def relative(node: ast.Import | ast.ImportFrom, helpers: list[str]) -> list[str]:
    """The same import within a package. transformers copies only the files that stand in a `from .name import`."""
    if isinstance(node, ast.ImportFrom):
        return [ast.unparse(ast.ImportFrom(node.module, node.names, level=1))]
    found = [f"from .{name} import __name__ as _" for name in helpers]
    return found + [f"{'from . ' * (alias.name in helpers)}import {ast.unparse(alias)}" for alias in node.names]
