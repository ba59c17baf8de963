"""What a case of the check is, and how its results are judged."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

CALLS = 3  # The third call of a kind is the first to be replayed.
NO_KERNELS = "it checks only kernels, which do not run here"

Results = dict[str, Tensor]  # The last word in a gradient's name starts with "d".


class Trial(NamedTuple):
    """A case with its inputs drawn."""

    run: Callable[[], Results]
    expect: Callable[[], Results]  # In float64. It is called after `run`.
    bound: Callable[[str], float]  # The relative L2 error that a result may have
    calls: int = CALLS  # All must give the same bits.
    kernels: Callable[[], object] | None = None


class Case(Protocol):
    def obstacle(self, device: torch.device, impl: str) -> str | None:
        """Why it cannot be checked here."""

    def trial(self, device: torch.device, impl: str) -> Trial: ...


def differentiate(
    function: Callable, x: dict[str, Any], names: Sequence[str], upstream: Sequence[Tensor], widen: bool = False
) -> Results:
    """The named results of `function(**x)`, and the gradient of each floating-point input given theirs."""
    floats = {name: y for name, y in x.items() if isinstance(y, Tensor) and y.is_floating_point()}
    leaves = {name: torch.nn.Parameter(y.double() if widen else y) for name, y in floats.items()}
    ys = function(**x | leaves)
    ys = [ys] if isinstance(ys, Tensor) else ys
    grads = torch.autograd.grad(ys, list(leaves.values()), [dy.to(y) for y, dy in zip(ys, upstream, strict=True)])
    return {name: y.detach() for name, y in zip([*names, *(f"d{x}" for x in leaves)], [*ys, *grads], strict=True)}


def judge(trial: Trial) -> list[str]:
    """Prints the errors, and returns what is wrong."""
    try:
        got, *repeats = (trial.run() for _ in range(trial.calls))
    finally:  # Only now is it known if Gluon compiles, and the report of a failure needs this most.
        if trial.kernels:
            print(f"  kernels   {trial.kernels()}")
    want = trial.expect()
    errors = {name: ((y - want[name]).norm() / want[name].norm()).item() for name, y in got.items()}
    for title, backward in ("forward ", False), ("backward", True):
        if found := [f"{name} {e:.1e}" for name, e in errors.items() if (name.split()[-1][0] == "d") == backward]:
            print(f"  {title} ", ", ".join(found))
    wrong = [f"{x} is off by {e:.1e}, over {trial.bound(x):g}" for x, e in errors.items() if not e <= trial.bound(x)]
    changed = [name for name, y in got.items() if not all(torch.equal(y, again[name]) for again in repeats)]
    return wrong + ([f"repeated calls differ in {', '.join(changed)}"] if changed else [])
