"""Time a middle rank's forward and backward against the same tokens without context parallelism, on one GPU.

All ranks hold one document. The collective is left out: in its place, every rank's map is this one's.
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from benchmarks import calls, measure, ops
from benchmarks.calls import Call, Shape
from fla.ops.cp import build_cp_context, comm

RULES = {"KDA": ops.kda, "Gated DeltaNet": ops.gdn}
HEADER = (
    "| Op | Kernels alone | As a rank | Ratio | Wall time alone | As a rank | Ratio | Launches | Bytes sent each way |"
)


class Absent(ProcessGroup):
    """A group whose other ranks do not exist."""

    group_name = "absent"  # type: ignore[assignment]


@contextmanager
def without_collective() -> Iterator[set[int]]:
    """Gives a set that takes the bytes which the rank would have sent into each."""
    sent = set()

    def all_gather(x: Tensor, group: ProcessGroup) -> Tensor:
        sent.add(x.nbytes)
        return x.expand(group.size(), *x.shape)

    with mock.patch.object(comm, "all_gather", all_gather):
        yield sent


def as_middle_rank(call: Call, ranks: int) -> Call:
    offsets = torch.tensor([0, ranks * call.inputs["q"].shape[1]], device=calls.DEVICE)
    context = build_cp_context(offsets, Absent(ranks // 2, ranks))  # type: ignore[arg-type, call-arg]
    return call._replace(function=partial(call.function, cp_context=context))


def figures(call: Call) -> dict[str, Any]:
    step = measure.passes_of(call, backward=True)["step"]
    for _ in range(3):  # Compile, record and replay
        step()
    return measure.kernel_figures(step, measure.ROUNDS) | measure.wall_figures(step, rounds=9, calls=20)


def row(name: str, alone: dict[str, Any], shared: dict[str, Any], sent: int) -> str:
    times = (f"{alone[x]:.3f} | {shared[x]:.3f} | {shared[x] / alone[x]:.2f}" for x in ("kernel_ms", "wall_ms"))
    return f"| {name} | {' | '.join(times)} | {alone['launches']} / {shared['launches']} | {sent:,} |"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.context_parallel", description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=32768, help="on each rank")
    parser.add_argument("--heads", type=int, default=16, help="of 128 channels")
    parser.add_argument("--kernels", action="store_true", help="also list each kernel's microseconds")
    args = parser.parse_args(arguments)
    if args.ranks < 2 or args.tokens < 1 or args.heads < 1:
        parser.error("it takes at least 2 ranks, 1 token and 1 head")
    if calls.DEVICE == "cuda" and not torch.cuda.is_available():
        parser.error("it needs an NVIDIA GPU")

    print(f"Rank {args.ranks // 2} of {args.ranks}, {args.tokens:,} tokens, {args.heads} heads; milliseconds\n")
    print(HEADER, "| --- " * (HEADER.count("|") - 1) + "|", sep="\n")
    listings = []
    for name, rule in RULES.items():
        call = rule(Shape(1, args.tokens, args.heads, args.heads))
        with without_collective() as sent:
            alone, shared = figures(call), figures(as_middle_rank(call, args.ranks))
        print(row(name, alone, shared, *sent), flush=True)
        listings += [f"\n{name}, alone:", *alone["kernels_us"], f"\n{name}, as a rank:", *shared["kernels_us"]]
    if args.kernels:
        print(*listings, sep="\n")


if __name__ == "__main__":
    main()
