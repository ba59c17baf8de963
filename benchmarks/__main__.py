"""Time fine-tuning, generation, ops, layers and models beside flash-linear-attention, the peer.

This writes results.json after each case, and report.md and sweep.png at the end.
Every side's kernels are compiled first, on all cores. Then the sides take turns at each case, so that a timing, or the
peer's autotuner, has the GPU and the host to itself, and only one case's tensors exist at a time.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from benchmarks import report, tables
from benchmarks.cases import CASES, select
from benchmarks.client import Client
from benchmarks.sides import DOWNLOADS, PEERS, SIDES, unpack_cudnn, unpack_peer
from benchmarks.tuning import write_json
from benchmarks.worker import Settings

STARTED = time.monotonic()
Plan = dict[str, list[str]]  # Each side's cases


def say(message: str) -> None:
    print(f"[{time.monotonic() - STARTED:4.0f} s] {message}", file=sys.stderr, flush=True)


def compile_side(side: str, cases: list[str], client: Client) -> None:
    failed = {case: reply["error"] for case in cases if "error" in (reply := client.ask(case))}
    if failed:
        say(f"{side}: cannot compile {', '.join(failed)} in advance:\n{next(iter(failed.values()))[-1000:]}")
    reply = client.ask("compile")
    errors = [reply["error"][-500:]] if "error" in reply else reply["errors"]
    say(f"{side}: {reply.get('kernels', 0)} kernels to compile, {len(errors)} errors {' '.join(errors[:1])}")
    client.close()


def make_plan(patterns: list[str], sides: list[str]) -> Plan:
    cases = select(patterns)
    plan = {side: [case for case in select(SIDES[side].cases) if case in cases] for side in SIDES if side in sides}
    if not any(plan.values()):
        raise ValueError(f"none of these cases is run by {', '.join(sides)}")
    return {side: cases for side, cases in plan.items() if cases}


def sides_to_tune(sides: list[str]) -> list[str]:
    if not (peers := [side for side in sides if side in PEERS]):
        raise ValueError(f"--tune-only tunes {' and '.join(PEERS)}, but --sides names neither")
    return peers


def fit_to_card(plan: Plan, capability: tuple[int, int]) -> Plan:
    unfit = [side for side in plan if (SIDES[side].variant_of or side == "cudnn") and capability != (9, 0)]
    if len(unfit) == len(plan):
        raise ValueError(f"only a Hopper card can run {', '.join(unfit)}")
    if unfit:
        say(f"leaving out {', '.join(unfit)}, which only a Hopper card can run")
    return {side: cases for side, cases in plan.items() if side not in unfit}


def run(plan: Plan, task: str, start: Callable[[str, str, list[str]], Client], path: Path) -> dict[str, Any]:
    """`start` gives the client of a side, a task and its cases."""
    clients = {side: start(side, task, cases) for side, cases in plan.items()}
    pool = ThreadPoolExecutor(2 * len(plan))
    compiling = [
        pool.submit(compile_side, side, cases, start(side, "compile", cases))
        for side in plan
        for slow in (False, True)  # The ops compile in a process of their own, which need not wait for transformers.
        if SIDES[side].precompiled and (cases := [case for case in plan[side] if bool(CASES[case].needs) == slow])
    ]
    pool.shutdown(wait=False)  # Waiting for the threads would hold up an interrupt.
    for side_done in compiling:
        side_done.result()
    ready = [client for client in clients.values() if "error" not in client.facts()]
    say(f"{len(ready)} of {len(clients)} sides are ready")
    facts = {name: value for client in ready for name, value in client.facts().items()}
    if ready and task == "measure":
        facts |= ready[0].ask("bandwidth")
        if "error" in facts:
            say(f"cannot measure the bandwidth:\n{facts.pop('error')[-1000:]}")
    results: dict[str, Any] = {"facts": facts, "cases": {}}
    for case in select([case for cases in plan.values() for case in cases]):
        rows = results["cases"][case] = {side: clients[side].ask(case) for side in plan if case in plan[side]}
        report.compare(rows)
        write_json(path, results)
        say(case + "".join(f", {side} failed" for side, row in rows.items() if "error" in row))
    return results


def benchmark(args: argparse.Namespace) -> dict[str, Any]:
    plan = make_plan(args.cases, sides_to_tune(args.sides) if args.tune_only else args.sides)
    if not torch.cuda.is_available():
        raise ValueError("the benchmark needs an NVIDIA GPU, and torch finds none; only --report works without one")
    plan = fit_to_card(plan, torch.cuda.get_device_capability())
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        version = unpack_peer(args.peer, Path(scratch), "stack" in plan) if plan.keys() & PEERS else ""
        if "cudnn" in plan:
            unpack_cudnn(args.cudnn, Path(scratch))

        def start(side: str, task: str, cases: list[str]) -> Client:
            settings = Settings(side, task, cases, scratch, version, str(args.winners.resolve()), args.jobs)
            command = [sys.executable, "-m", "benchmarks.worker", json.dumps(settings)]
            client = Client(command, SIDES[side].env or {}, args.out / f"{side}-{task}.log")
            stack.callback(client.close)
            return client

        task, file = ("tune", "tuning.json") if args.tune_only else ("measure", "results.json")
        return run(plan, task, start, args.out / file)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", default=["*"], help="such as finetune, generate, kda:train or '*:long' (default: all)")
    add("--sides", nargs="+", default=list(SIDES), choices=SIDES, help="default: all; cudnn and no-wgmma need Hopper")
    add("--peer", default="0.6.2", help="a release, or a folder of its and the stack's wheels (default: %(default)s)")
    add("--cudnn", default="1.35.1", help="the same for nvidia-cudnn-frontend (default: %(default)s)")
    add("--winners", type=Path, default=DOWNLOADS / "winners.json", help="the file of the peer's tuned configurations")
    add("--tune-only", action="store_true", help="fill that file, and time nothing")
    add("--jobs", type=int, default=min(16, os.cpu_count() or 1), help="compilers for each side (default: %(default)s)")
    add("--out", type=Path, default=Path("runs/bench"), help="the folder to write to (default: %(default)s)")
    add("--report", type=Path, metavar="JSON", help="only write the report and the plot of these results")
    args = parser.parse_args()
    try:
        results = json.loads(args.report.read_text()) if args.report else benchmark(args)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    if args.tune_only:
        print(*report.problems(results), f"The peer's winners are in {args.winners}", sep="\n")
    else:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / "report.md").write_text(text := report.markdown(results))
        print(text, flush=True)
        if tables.sweep_curves(results, "forward"):
            from benchmarks.plot import save_plot

            save_plot(results, args.out / "sweep.png")
    sys.exit(1 if report.problems(results) else 0)


if __name__ == "__main__":
    main()
