import json
import re
import shutil
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from fla.reporting.history import read_history
from fla.reporting.plot import save_plot
from fla.train.compare import lay_out, main
from tests.train.common import finish, read_metrics, run, small_config, start, write_documents

RELEASED = Path(__file__).parent / "format-1/run"


def write_run(folder, steps=40, tokens=100, speed=50, held_out=()):
    """The loss at step n is 10 - n / 10. `held_out` gives some steps further keys."""
    lines = [
        {"step": n, "loss": 10 - n / 10, "tokens": n * tokens, "tokens_per_second": speed} | dict(held_out).get(n, {})
        for n in range(1, steps + 1)
    ]
    Path(folder).mkdir(parents=True)
    log = Path(folder, "metrics.jsonl")
    log.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return log


@pytest.fixture
def compare(capsys):
    """The table's rows by run, and the notes."""

    def call(*arguments):
        capsys.readouterr()
        main(list(map(str, arguments)))
        lines = capsys.readouterr().out.splitlines()
        headings, _, *rows = (re.split(r" +\| +", line[2:-2].strip()) for line in lines if line.startswith("|"))
        table = {name: dict(zip(headings[1:], cells, strict=True)) for name, *cells in rows}
        return table, [line for line in lines if line.startswith("note")]

    return call


def test_the_table_has_each_run_and_each_held_out_source(compare):
    scores = {20: {"eval_loss/web": 9, "eval_loss/a/b": 7}, 40: {"eval_loss": 6.5, "eval_loss/web": 8}}
    write_run("runs/kda", held_out=scores)
    write_run("runs/llama", steps=20, tokens=200, speed=1, held_out={20: {"eval_loss": 5}})
    table, notes = compare("runs/kda", "runs/llama/")
    assert list(table["kda"]) == [
        *("steps", "tokens", "time", "tokens/s", "training"),
        *("held out", "held out: a/b", "held out: web"),
    ]
    assert {name: list(row.values()) for name, row in table.items()} == {
        "kda": ["40", "4,000", "0:01:20", "50", "6.0500", "6.5000", "7.0000 (step 20)", "8.0000"],
        "llama": ["20", "4,000", "1:06:40", "1", "8.0000", "5.0000", "-", "-"],
    }
    assert not notes and Path("compare.png").read_bytes().startswith(b"\x89PNG")


def test_the_curves_go_by_tokens_and_by_time():
    short = read_history(write_run("short", steps=3, held_out={2: {"eval_loss/web": 4}}))
    long = read_history(write_run("long", steps=600, speed=100))
    (by_tokens, by_time), (web_by_tokens, web_by_time) = lay_out({"short": short, "long": long})
    assert (by_tokens.x, by_time.x, web_by_time.y) == ("tokens", "minutes", "held out: web (nats a token)")
    assert by_tokens.curves["short"] == {100: 9.9, 200: 9.8, 300: 9.7}
    assert by_time.curves["short"] == {2 / 60: 9.9, 4 / 60: 9.8, 6 / 60: 9.7}
    assert by_tokens.curves["long"] == pytest.approx({n * 100: 10 - n / 10 for n in range(2, 600, 3)})
    assert (web_by_tokens.curves, web_by_time.curves["short"]) == ({"short": {200: 4}, "long": {}}, {4 / 60: 4})


def test_runs_of_different_lengths_are_compared_where_the_shortest_ends(compare):
    write_run("long", held_out={10: {"eval_loss": 3}, 40: {"eval_loss": 2}})
    write_run("short", steps=10, held_out={10: {"eval_loss": 3}})
    assert "--max-tokens 1000 compares" in compare("long", "short")[1][0]
    table, notes = compare("long", "--max-tokens", 1000, "short")
    assert table["long"] == table["short"] and table["long"]["training"] == "9.0000" and not notes
    assert compare("long", "--max-tokens", "1e3", "short")[0] == table


def test_released_and_resumed_runs_are_read(compare):
    config = small_config(output="resumed", save_every=2, eval_every=2)
    assert run(config, until=3) + run(config) == [1, 2, 3, 3, 4]
    shutil.copytree(RELEASED, "released")
    table, _ = compare("resumed", "released")
    last = read_metrics("resumed")[-1]
    assert [table["resumed"][key] for key in ("steps", "tokens", "training", "held out")] == [
        *("4", "512"),
        *(f"{last[key]:.4f}" for key in ("loss", "eval_loss")),
    ]
    assert list(table["released"].values()) == ["4", "512", "0:00:00", "7,895", "5.4045", "-"]
    assert read_history(RELEASED / "metrics.jsonl")[-1].seconds == pytest.approx(0.09994, abs=1e-5)


def test_runs_of_a_mix_are_compared_on_each_source(compare):
    for name in ("words", "wiki", "news"):
        write_documents(f"{name}.jsonl", [f"{name} {number}" for number in range(30)])
    mix = {"data": {"sums": "corpus.jsonl", "words": "words.jsonl"}, "eval_data": {"wiki": "wiki.jsonl"}}
    runs = {"a": {}, "b": {"eval_data": None}, "c": {"eval_data": {"wiki": "news.jsonl"}}, "d": {"eval_tokens": 20}}
    for name, keys in runs.items():
        run(small_config(output=name, steps=1, **mix | keys))
    table, (data, wiki) = compare(*runs)
    (last,) = read_metrics("a")
    for name in ("sums", "words", "wiki"):
        assert table["a"][f"held out: {name}"] == f"{last[f'eval_loss/{name}']:.4f}"
    assert table["b"]["held out"] == f"{last['eval_loss']:.4f}" and table["b"]["held out: wiki"] == "-"
    assert "held-out part" in data and data.endswith(": a, b, c against d")
    assert "tokens of wiki" in wiki and wiki.endswith(": a, d against c")


def test_the_time_is_the_logs_own_where_it_has_one():
    log = write_run("run", steps=4, held_out={3: {"seconds": 70}, 4: {"seconds": 75.5}})
    assert [step.seconds for step in read_history(log)] == [2, 4, 70, 75.5]


@pytest.mark.slow
def test_runs_on_other_tokens_are_pointed_out(compare):
    write_documents("other.jsonl", ["another text\n" * 9] * 20)
    runs = {"a": {}, "b": {"seed": 1}, "c": {"data": "other.jsonl"}, "d": {"eval_tokens": 8}}
    for name, keys in runs.items():
        run(small_config(output=name, steps=1, **keys))
    (note,) = compare(*runs)[1]
    assert note.endswith("may not compare: a, b against c against d")


def test_names_are_kept_apart_and_drawn_as_they_are(compare):
    for name in ("x/run", "y/run", r"_a$\b$"):
        log = write_run(name, steps=2)
    shutil.copy(log, "copy.jsonl")
    names = ["x/run", "y/run", r"_a$\b$", "copy.jsonl"]
    assert list(compare("x/run/metrics.jsonl", *names[1:], "--output", "new/plot.svg")[0]) == names
    assert all(name in Path("new/plot.svg").read_text() for name in names)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text + '{"step": 4, "lo',
        lambda text: text + "\0" * 9,
        lambda text: text.rstrip(),
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
    ],
    ids=["killed", "power cut", "no last line end", "from an editor"],
)
def test_a_log_as_it_may_be_left_gives_the_same_steps(change):
    log = write_run("run", steps=3)
    clean = read_history(log)
    log.write_bytes(change(log.read_text()).encode())
    assert read_history(log) == clean and len(clean) == 3


def test_lost_steps_keep_their_time(compare):
    log = write_run("run")
    log.write_text("".join(log.read_text().splitlines(keepends=True)[30:]))
    table, (note,) = compare("run")
    assert table["run"]["time"] == "0:01:20" and "lacks 30 of its 40 steps" in note


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text * 2, "line 4: step 1 at 100 tokens follows step 3"),
        (lambda text: text.replace(b"9.8", b"NaN"), "line 2: loss is NaN"),
        (lambda text: text.replace(b"9.8", b'"9.8"'), 'line 2: loss is "9.8"'),
        (lambda text: text.replace(b"9.8", b"9,8"), "line 2 is not one step's metrics"),
        (lambda text: text.replace(b": 50", b": 0"), "line 1: tokens_per_second is 0"),
        (lambda text: text.replace(b"9.8", b'9.8, "seconds": null'), "line 2: seconds is null"),
        (lambda text: b'{"text": "a corpus"}\n', "line 1 has no step"),
        (lambda text: b"[1]\n", "line 1 is not one step's metrics"),
        (lambda text: text.decode().encode("utf-16"), "not UTF-8"),
        (lambda text: b"", "no finished step"),
    ],
)
def test_a_bad_log_is_refused_by_its_line(change, message):
    log = write_run("run", steps=3)
    log.write_bytes(change(log.read_bytes()))
    with pytest.raises(SystemExit, match=f"metrics.jsonl.*{message}"):
        main(["run"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("runs", "runs has no metrics.jsonl"),
        ("runs/b", "does not exist"),
        ("runs/a ./runs/a/metrics.jsonl", "given twice"),
        ("runs/a --max-tokens 99", "leaves nothing of a"),
        ("runs/a --output runs/a/metrics.jsonl", "ending in one of .png"),
    ],
)
def test_bad_arguments_are_refused(line, message):
    write_run("runs/a")
    with pytest.raises(SystemExit, match=message):
        main(line.split())


@pytest.mark.slow
def test_it_runs_as_a_command():
    assert "5.4045" in finish(start("-m", "fla.train.compare", RELEASED)) and Path("compare.png").exists()


def test_a_legend_of_twenty_sources_is_whole_and_covers_no_curve(monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path: figures.append(figure))
    save_plot(Path("loss.png"), {f"held out: corpora/common-crawl/part-{n}": {1: n, 2: n} for n in range(22)}, "x", "y")
    (figure,) = figures
    figure.draw_without_rendering()
    legend, axes = (part.get_window_extent() for part in (*figure.legends, *figure.axes))
    assert all(figure.bbox.contains(*corner) for corner in legend.corners())
    assert not legend.overlaps(axes) and axes.width > 5.5 * figure.dpi
