"""The rules of the package's layout that import-linter does not hold."""

import ast
import graphlib
import sys
from pathlib import Path

import grimp
import pytest

import fla
from fla.runtime import replay
from tests.ops.cases import draw, op
from tests.test_private_names import IN_THE_SOURCE_OF, OTHERS, TRITON, WITH_CUDA, private

PACKAGE = Path(fla.__file__).parent


def nodes(outside=""):
    for path in PACKAGE.glob("**/*.py"):
        if path.parent.name != outside:
            yield from ((path.relative_to(PACKAGE), node) for node in ast.walk(ast.parse(path.read_text())))


def test_only_the_runtime_has_private_names_of_torch_and_triton():
    """test_private_names.py sees to it that its tables leave none out."""
    tables = [item for table in (TRITON, OTHERS, WITH_CUDA, IN_THE_SOURCE_OF) for item in table.items()]
    words = " ".join(f"{owner} {names}" for owner, names in tables if owner.startswith(("torch", "triton")))
    theirs, found = private(words.replace(".", " ").replace(":", " ").split()), set()
    for path, node in nodes(outside="runtime"):
        names = [getattr(node, field, None) for field in ("attr", "name", "module", "value")]
        found |= {(str(path), part) for x in names if isinstance(x, str) for part in x.split(".") if part in theirs}
    assert {"_C", "_modules", "_apply", "_do_compile"} <= theirs
    assert found == set()


def test_only_the_runtime_launches():
    def is_launch(node):
        return isinstance(node, ast.Call) and (
            (isinstance(node.func, ast.Subscript) and isinstance(node.func.slice, ast.Tuple | ast.Lambda))
            or "warmup" in [keyword.arg for keyword in node.keywords]
        )

    assert is_launch(ast.parse("kernel[(programs,)](x)").body[0].value)
    assert [(path, node.lineno) for path, node in nodes(outside="runtime") if is_launch(node)] == []


def test_no_import_goes_in_a_circle():
    """Those inside functions count too."""
    graph = grimp.build_graph("fla", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "fla.modules.kernels" in imports["fla.modules.backend"]
    graphlib.TopologicalSorter(imports).prepare()


def test_no_code_is_made_or_found_from_a_string():
    """But for the modules that a user names in `imports`."""
    banned = {"exec", "eval", "__import__", "import_module"}
    names = [(path, node.id) for path, node in nodes() if isinstance(node, ast.Name)]
    names += [(path, node.attr) for path, node in nodes() if isinstance(node, ast.Attribute) and node.attr != "eval"]
    assert [(str(path), name) for path, name in names if name in banned] == [("cli/imports.py", "import_module")]


def test_a_forward_is_at_most_eight_frames_from_its_launches(replays, monkeypatch):
    triton, depths = pytest.importorskip("triton"), []

    def note_depth(kernel, *args, **config):
        frame, depth = sys._getframe(), 0
        while frame := frame.f_back:
            depth += frame.f_globals["__name__"].startswith("fla.")
        depths.append(depth)

    for kind in (triton.JITFunction, triton.runtime.interpreter.InterpretedFunction):
        monkeypatch.setattr(kind, "run", note_depth)
    monkeypatch.setattr(replay.Recorder, "launch", lambda *args: None)
    x = draw("kda", raw=True, offsets=[0, 7, 130])
    x["q"].requires_grad_()
    for _ in range(2):
        op("kda", impl="fused", split_size=64)(**x)
    assert len(depths) == 12 and max(depths) <= 8
