"""Launch a call's kernels without Triton's search for the right variant, which takes most of a short call's time."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor


@functools.lru_cache(maxsize=256)
def launches_of(signature: Hashable) -> dict[tuple[int, int], Any]:
    return {}


class Launcher:
    """Calls with the same settings and the same kinds of tensors launch the same variants in the same order.

    So the first such call goes through Triton, and the later ones reuse what it chose. `tensors` are all those that
    the call did not allocate itself.
    """

    def __init__(self, settings: Hashable, tensors: Iterable[Tensor | None]) -> None:
        kinds = [x if x is None else (x.dtype, x.shape, x.stride(), x.data_ptr() % 16) for x in tensors]
        self.known, self.count = launches_of((settings, *kinds)), 0

    def __call__(self, kernel: Any, programs: int, *args: Any, **config: int) -> None:
        self.count += 1
        if known := self.known.get((self.count, id(kernel))):
            run, constants = known
            run(*args, *constants)
        elif (variant := kernel[(programs,)](*args, **config)) is not None:  # The interpreter has no variants.
            constants = [config[name] for name in kernel.arg_names[len(args) :]]
            self.known[self.count, id(kernel)] = variant[programs, 1, 1], constants
