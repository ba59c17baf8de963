"""The figures of one case. The caller sees to it that nothing else runs."""

import statistics
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from benchmarks.calls import DEVICE, Call
from benchmarks.cases import Case
from benchmarks.finetuning import ROWS
from benchmarks.generation import FEW_TOKENS, NEW_TOKENS, REPEATS

ROUNDS, CALLS = 4, 3
# Other gradients are sums over all tokens, in which rounding can dominate.
COMPARED = ("q", "k", "v", "g", "beta", "x", "model.embeddings.weight")
Pass = Callable[[], dict[str, Tensor]]


def passes_of(call: Call, backward: bool) -> dict[str, Pass]:
    """The forward and the step. Each returns its results by name."""
    function, inputs, parameters = call

    @torch.no_grad()
    def forward() -> dict[str, Tensor]:
        return {name: x for name, x in zip(("o", "state"), function(**inputs), strict=False) if x is not None}

    if not backward:
        return {"forward": forward}
    output = forward()["o"]
    output_grad = torch.randn_like(output) if output.ndim else torch.ones_like(output)
    leaves = {name: x.requires_grad_() for name, x in {**inputs, **parameters}.items() if x.is_floating_point()}

    def step() -> dict[str, Tensor]:
        grads = torch.autograd.grad(function(**inputs)[0], list(leaves.values()), output_grad)
        return dict(zip(leaves, grads, strict=True))

    return {"forward": forward, "step": step}


def traffic_bytes(inputs: Iterable[Tensor], outputs: Iterable[Tensor], grads: Iterable[Tensor] = ()) -> int:
    """A forward reads the inputs and writes the outputs. A backward reads as much, and writes the gradients."""
    forward, written = sum(x.nbytes for x in (*inputs, *outputs)), sum(x.nbytes for x in grads)
    return 2 * forward + written if written else forward


def trace(run: Callable[[], Any], calls: int = CALLS) -> list[tuple[str, float]]:
    """The name and microseconds of everything that so many calls run on the GPU."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        time.sleep(0.005)  # The profiler drops events outside its window, and the GPU's clock drifts from the host's.
        for _ in range(calls):
            run()
        torch.cuda.synchronize()
        time.sleep(0.005)
    return [(x.name, x.device_time) for x in profiler.events() if x.device_type == torch.autograd.DeviceType.CUDA]


def kernel_figures(run: Callable[[], Any], rounds: int) -> dict[str, Any]:
    """From the fastest round among those that lost no event."""
    traces = []
    for done in range(1, 3 * rounds + 1):
        traces.append(trace(run))
        best = min(traces, key=lambda events: (-len(events), sum(us for _, us in events)))
        if done >= rounds and best and len(best) % CALLS == 0:
            launches = len(best) // CALLS
            return {
                "kernel_ms": sum(us for _, us in best) / CALLS / 1000,
                "launches": launches,
                "kernels_us": [f"{us:.1f} {name[:80]}" for name, us in best[-launches:]],
            }
    raise RuntimeError(f"the profiler gave no whole trace of {CALLS} calls; it saw {[len(x) for x in traces]} events")


def wall_figures(run: Callable[[], Any], rounds: int, calls: int = 1) -> dict[str, Any]:
    """By the host's clock. Triton's `do_bench` flushes the cache first, which hides as much of the host's work."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start) / calls)
    return {"wall_ms": statistics.median(times), "rounds_ms": times}


def copy_bandwidth() -> float:
    """Bytes read and written in a millisecond, by a copy that is far larger than the L2 cache."""
    source, target = torch.zeros(2, 2**29, dtype=torch.uint8, device=DEVICE)
    return 2 * source.nbytes / kernel_figures(lambda: target.copy_(source), ROUNDS)["kernel_ms"]


def peak_mb(run: Pass) -> float:
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - held) / 1e6


def sample(x: Tensor) -> list[float]:
    return x.reshape(-1)[:: x.numel() // 4096 * 2 + 1].tolist()  # An odd stride visits every channel.


def traced_figures(case: Case, call: Call) -> dict[str, Any]:
    passes = passes_of(call, "step" in case.passes)
    outputs, grads = passes["forward"](), passes["step"]() if "step" in passes else {}
    compared = outputs | {f"d{name}": grads[name] for name in COMPARED if name in grads}
    row: dict[str, Any] = {}
    if case.group != "patched":  # There the peer's side lets documents leak, so the results differ.
        row["samples"] = {name: sample(x) for name, x in compared.items()}
    for name in case.passes:
        run = passes[name]
        row[name] = {"peak_mb": peak_mb(run)} | kernel_figures(run, 2 if case.group == "sweep" else ROUNDS)
        if not call.parameters:
            written = grads.values() if name == "step" else ()
            row[name]["traffic_bytes"] = traffic_bytes(call.inputs.values(), outputs.values(), written)
        if case.host_bound:
            row[name] |= wall_figures(run, rounds=9, calls=20)
    return row


def generation_figures(call: Call) -> dict[str, Any]:
    """A short call and a whole one differ only by new tokens. The peak is what torch reserved, with any CUDA graphs."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    try:
        traffic = call.function()[1]
        few, whole = (wall_figures(partial(call.function, n), REPEATS)["rounds_ms"] for n in (FEW_TOKENS, NEW_TOKENS))
    except torch.OutOfMemoryError:
        return {"out_of_memory": True}
    figures = {"token_ms": (min(whole) - min(few)) / (NEW_TOKENS - FEW_TOKENS), "wall_ms": min(whole)}
    figures["peak_gb"] = torch.cuda.max_memory_reserved() / 1e9
    return figures | {"traffic_bytes": traffic, "short_rounds_ms": few, "rounds_ms": whole}


def pretraining_figures(call: Call) -> dict[str, Any]:
    """The peak counts everything: weights, gradients, the optimizer's state and activations."""
    run = partial(call.function, **call.inputs)
    row = {"parameters": sum(x.numel() for x in call.parameters.values())}
    try:
        run()
        torch.cuda.reset_peak_memory_stats()
        return row | wall_figures(run, rounds=3) | {"peak_gb": torch.cuda.max_memory_allocated() / 1e9}
    except torch.OutOfMemoryError:
        return row | {"out_of_memory": True}


def finetuning_figures(case: Case, call: Call) -> dict[str, Any]:
    """Medians over the rows after the warm-up. Memory is what torch reserved, so that CUDA graphs count."""
    warm_up, end = (3, ROWS) if case.shape.tokens <= 8192 else (1, 2)
    timed = [partial(call.function, row) for row in range(warm_up, end)]
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    try:
        samples = call.function(0, checked=True)
        for row in range(1, warm_up):
            call.function(row)
        times = [wall_figures(run, rounds=1)["wall_ms"] for run in timed]
        peak, traces = torch.cuda.max_memory_reserved() / 1e9, [trace(run, calls=1) for run in timed]
    except torch.OutOfMemoryError:
        return {"out_of_memory": True}
    kernel_ms = statistics.median(sum(us for _, us in events) for events in traces) / 1000
    figures = {"wall_ms": statistics.median(times), "kernel_ms": kernel_ms, "peak_gb": peak}
    return figures | {"rounds_ms": times, "launches": len(traces[-1]), "first_step": samples, "samples": samples}


def measure(case: Case, call: Call) -> dict[str, Any]:
    if case.group == "finetuning":
        return finetuning_figures(case, call)
    if case.group == "generation":
        return generation_figures(call)
    if case.group == "pretraining":
        return pretraining_figures(call)
    return traced_figures(case, call)
