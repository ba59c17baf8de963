import json
import sys
from contextlib import closing
from unittest.mock import Mock

from benchmarks.__main__ import run
from benchmarks.client import Client

WORKER = """
import os, sys
from unittest.mock import Mock
for slow_to_import in ("torch", "benchmarks.calls", "benchmarks.measure", "benchmarks.cases"):
    sys.modules[slow_to_import] = Mock()
from benchmarks.worker import serve

class Worker:
    facts, broken = {"card": "H100"}, False

    def answer(self, request):
        print("noise")
        Worker.broken = request == "fault"
        if request == "crash":
            os._exit(3)
        if request in ("raise", "fault", "gla:train"):
            raise ValueError(request)
        return {"errors": []} if request == "compile" else {"pid": os.getpid()}

def clean_up():
    assert not Worker.broken

serve(Worker, clean_up)
"""


def client_of(source, tmp_path):
    return Client([sys.executable, "-c", source], {}, tmp_path / "worker.log")


def test_a_worker_outlives_an_error_and_is_replaced_after_a_fault(tmp_path):
    with closing(client_of(WORKER, tmp_path)) as client:
        first = client.ask("case")
        assert "ValueError: raise" in client.ask("raise")["error"]
        assert client.ask("case") == first
        assert "ValueError: fault" in client.ask("fault")["error"]
        assert client.ask("case")["pid"] != first["pid"]
        assert "status 3" in client.ask("crash")["error"]
        assert "pid" in client.ask("case")


def test_a_worker_that_cannot_start_is_tried_once(tmp_path):
    with closing(client_of("raise SystemExit('no einops')", tmp_path)) as client:
        assert all("no einops" in client.ask("case")["error"] for _ in range(2))
    assert (tmp_path / "worker.log").read_text().count("no einops") == 1


def test_a_worker_does_not_inherit_the_settings_that_tell_sides_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("DISABLE_MMA_V3", "1")
    monkeypatch.setenv("FLA_GLUON", "0")
    with closing(client_of("import json, os; print(json.dumps(list(os.environ)))", tmp_path)) as client:
        assert {"DISABLE_MMA_V3", "FLA_GLUON", "OMP_NUM_THREADS"} & set(client.facts()) == {"OMP_NUM_THREADS"}


def test_a_failing_case_does_not_stop_the_rest(tmp_path):
    clients = {task: client_of(WORKER, tmp_path) for task in ("compile", "measure")}
    with closing(clients["measure"]):
        run(
            {"ours": ["gla:train", "gla:long"]},
            "measure",
            lambda side, task, cases: clients[task],
            tmp_path / "results.json",
        )
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["facts"]["card"] == "H100"
    assert [list(rows["ours"]) for rows in results["cases"].values()] == [["error"], ["pid"]]


def test_the_ops_compile_apart_from_what_needs_transformers(tmp_path):
    start = Mock(return_value=Mock(facts=dict, ask=lambda request: {"errors": []}))
    plan = {"ours": ["kda:train", "model:train"], "sdpa": ["pretrain:llama:4096"]}
    run(plan, "measure", start, tmp_path / "results.json")
    compilers = [call.args for call in start.call_args_list if call.args[1] == "compile"]
    assert compilers == [("ours", "compile", ["kda:train"]), ("ours", "compile", ["model:train"])]
