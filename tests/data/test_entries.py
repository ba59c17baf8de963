from pathlib import Path

import pytest

from fla.data.entries import from_command, parse_entries
from fla.data.sources import Source


def test_each_source_has_its_own_options_or_else_those_of_the_config():
    data = ["a", {"path": "lab/b", "subset": "en", "column": None, "max_tokens": 5}]
    trained, scored = parse_entries({"data": data, "eval_data": {"c": "c.txt"}, "column": "body", "max_tokens": 9})
    assert [(entry.name, entry.source, entry.max_tokens) for entry in trained + scored] == [
        ("a", Source("a", "body"), 9),
        ("lab/b:en", Source("lab/b", subset="en"), 5),
        ("c", Source("c.txt"), None),
    ]


def test_no_data_is_the_standard_library():
    (entry,), scored = parse_entries({})
    assert (entry.source, scored) == (Source(), [])


@pytest.mark.parametrize(
    ("texts", "data"),
    [
        (["a", "a"], "a"),
        (["null"], None),
        (["a", "2024"], ["a", "2024"]),
        (["[ab]"], "[ab]"),
        (["[x, y]"], "[x, y]"),
        (["[a, b]", "c"], ["a", "b", "c"]),
        (["{path: a, max_tokens: 1e3}", "{web: b}"], [{"path": "a", "max_tokens": 1000}, {"name": "web", "path": "b"}]),
    ],
)
def test_the_command_line_gives_what_a_file_would(texts, data):
    Path("[x, y]").touch()
    assert from_command("data", texts) == data


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": []}, "at least one source"),
        ({"data": ""}, "data must be a name or a path"),
        ({"data": ["a", {"weight": 1}]}, "data, source 2 must be a name or a path"),
        ({"data": {"path:a": None, "weight:1": None}}, "'path:a' in a source needs a space after its colon"),
        ({"data": ["a", 0.5]}, "source 2: path must be text"),
        ({"data": {"path": "a", "wieght": 1}}, "unknown key 'wieght'; a source has path, name, weight"),
        *(({"data": {"path": "a", "weight": x}}, "weight must be a number above 0") for x in (0, "30%", True, 1e999)),
        ({"data": {"path": "a", "max_tokens": 0.5}}, "max_tokens must be a whole number"),
        ({"data": ["a", {"path": "b", "weight": 2}]}, "give each source a weight, or none"),
        ({"data": {"path": "a", "column": "x"}, "column": "y"}, "column would have no effect"),
        ({"eval_data": {"path": "a", "weight": 1}}, "eval_data takes no weight"),
        ({"data": {"web": "a"}, "eval_data": {"web": "b"}}, "two sources .* are called 'web'"),
    ],
)
def test_a_bad_source_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        parse_entries(settings)
