"""The figures of one case. The caller sees to it that nothing else runs."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from benchmarks.cases import DEVICE, Call, Case

ROUNDS, CALLS = 4, 3
COMPARED = ("q", "k", "v", "g", "beta")  # Other gradients are sums over all tokens, in which rounding can dominate.
Pass = Callable[[], dict[str, Tensor]]


def passes_of(call: Call, backward: bool) -> dict[str, Pass]:
    """The forward and the step. Each returns its results by name."""
    function, inputs = call

    @torch.no_grad()
    def forward() -> dict[str, Tensor]:
        return {name: x for name, x in zip(("o", "state"), function(**inputs), strict=False) if x is not None}

    if not backward:
        return {"forward": forward}
    output_grad = torch.randn_like(forward()["o"])
    leaves = {name: x.requires_grad_() for name, x in inputs.items() if x.is_floating_point()}

    def step() -> dict[str, Tensor]:
        grads = torch.autograd.grad(function(**inputs)[0], list(leaves.values()), output_grad)
        return dict(zip(leaves, grads, strict=True))

    return {"forward": forward, "step": step}


def traffic_bytes(inputs: Iterable[Tensor], outputs: Iterable[Tensor], grads: Iterable[Tensor] = ()) -> int:
    """A forward reads the inputs and writes the outputs. A backward reads as much, and writes the gradients."""
    forward, written = sum(x.nbytes for x in (*inputs, *outputs)), sum(x.nbytes for x in grads)
    return 2 * forward + written if written else forward


def trace(run: Callable[[], Any]) -> list[tuple[str, float]]:
    """The name and microseconds of everything that CALLS calls run on the GPU."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        time.sleep(0.005)  # The profiler drops events outside its window, and the GPU's clock drifts from the host's.
        for _ in range(CALLS):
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


def measure(case: Case, call: Call, rounds: int) -> dict[str, Any]:
    from triton.testing import do_bench

    passes = passes_of(call, case.backward)
    outputs, grads = passes["forward"](), passes["step"]() if case.backward else {}
    compared = outputs | {f"d{name}": grads[name] for name in COMPARED if name in grads}
    row: dict[str, Any] = {"samples": {name: sample(x) for name, x in compared.items()}}
    for name, run in passes.items():
        moved = traffic_bytes(call.inputs.values(), outputs.values(), grads.values() if name == "step" else ())
        row[name] = {"traffic_bytes": moved, "peak_mb": peak_mb(run)} | kernel_figures(run, rounds)
        if case.host_bound:
            row[name]["wall_ms"] = min(do_bench(run, warmup=10, rep=40, return_mode="median") for _ in range(rounds))
    return row
