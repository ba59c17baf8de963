"""A side's process. Its argument is its Settings; it answers each line of stdin with one line of JSON."""

import gc
import importlib
import json
import os
import sys
import traceback
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import measure
from benchmarks.calls import Call
from benchmarks.cases import CASES
from benchmarks.sides import CUDNN_FOLDER, PEERS, ROOT, SIDES, import_ops, lift_guard
from benchmarks.tuning import Winners

COMPILED_LAYERS = 4  # Every kind of layer is among the first four.


class Settings(NamedTuple):
    side: str
    task: str  # "compile", "tune" or "measure"
    cases: list[str]
    scratch: str  # Holds the unpacked peer
    peer_version: str
    winners: str
    jobs: int


class Worker:
    def __init__(self, settings: Settings) -> None:
        import triton

        from benchmarks import precompile

        self.settings, self.winners = settings, None
        card = torch.cuda.get_device_name()
        self.facts: dict[str, Any] = {"card": card, "torch": torch.__version__, "triton": triton.__version__}
        if settings.task == "compile":
            precompile.record_requests()
        if settings.side in PEERS:
            setup = f"{card}, peer {settings.peer_version}, Triton {triton.__version__}"
            if SIDES[settings.side].variant_of:
                setup += ", DISABLE_MMA_V3=1"
            self.winners = Winners(Path(settings.winners), setup, store=settings.task != "compile")
            self.winners.install()
            import_ops(Path(settings.scratch), settings.peer_version)
            self.facts |= {"peer": settings.peer_version, "guard_lifted": lift_guard()}
        else:
            import_ops(ROOT)
        if settings.side == "stack":
            self.facts |= {name: metadata.version(name) for name in ("liger_kernel", "trl", "transformers", "peft")}
        if settings.side == "cudnn":
            sys.path.insert(0, str(Path(settings.scratch, CUDNN_FOLDER)))
            self.facts["cudnn"] = importlib.import_module("cudnn").__version__
        for module in {CASES[name].needs for name in settings.cases} - {""}:
            try:
                importlib.import_module(module)
            except Exception:  # Only the cases that need it are to fail.
                traceback.print_exc()
        if settings.task == "measure":
            measure.trace(lambda: None)  # The profiler takes seconds to start, which the sides can spend together.
        gc.freeze()  # Or the collection after each case would walk all of transformers.

    def draw(self, name: str) -> Call:
        case, options = CASES[name], SIDES[self.settings.side].options or {}
        if self.settings.task == "compile" and case.group in ("finetuning", "generation", "pretraining"):
            options = options | {"layers": COMPILED_LAYERS}
            if case.group == "generation":  # No kernel runs, and sampling from garbage fails an assertion on the GPU.
                options["sampled"] = False
        torch.manual_seed(0)
        return case.draw(case.shape, **options)

    def run_once(self, name: str) -> None:
        call, passes = self.draw(name), CASES[name].passes
        if passes:
            for run in measure.passes_of(call, "step" in passes).values():
                run()
        else:
            call.function(**call.inputs)

    def case(self, name: str) -> dict[str, Any]:
        case = CASES[name]
        tuned_on = case.tuned_on or name
        if self.winners and self.winners.case != tuned_on:
            self.winners.enter(tuned_on, tune=case.group != "generation")  # The host bounds generation.
            if tuned_on != name:
                self.run_once(tuned_on)
        if self.settings.task == "measure":
            return measure.measure(case, self.draw(name))
        self.run_once(name)
        return {}

    def answer(self, request: str) -> dict[str, Any]:
        from benchmarks import precompile

        if request == "bandwidth":
            return {"bytes_per_ms": measure.copy_bandwidth()}
        if request == "compile":
            errors = precompile.compile_requests(Path(self.settings.scratch), self.settings.jobs)
            return {"kernels": len(precompile.REQUESTS), "errors": errors}
        if (self.settings.task, self.settings.side, CASES[request].group) == ("compile", "ours", "generation"):
            with precompile.with_our_loop():
                return self.case(request)
        return self.case(request)


def release_memory() -> None:
    """Raises after a fault on the GPU, from which only a new process recovers."""
    gc.collect()  # A model that a cycle keeps alive would count towards the next peak.
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def serve(start: Callable[[], Any], clean_up: Callable[[], None]) -> None:
    """The first line holds the facts of the worker that `start` makes. `last` marks the line before an early exit."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What libraries print must not pass for a reply.
    worker = start()
    print(json.dumps(worker.facts), file=replies)
    for request in sys.stdin:
        try:
            reply = worker.answer(request.strip())
        except Exception:
            reply = {"error": traceback.format_exc()}
        try:
            clean_up()
        except Exception:
            print(json.dumps({"error": traceback.format_exc()} | reply | {"last": True}), file=replies)
            return
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    serve(lambda: Worker(Settings(*json.loads(sys.argv[1]))), release_memory)
