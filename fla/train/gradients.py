"""Where graphed passes leave their gradients: at fixed addresses, and summed over the processes."""

import contextlib
from collections import Counter, deque
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fla.runtime.graphs import write_all, zero_all

BUCKET = 2**24  # Gradients in one reduction
ALIGNMENT = 32  # Elements, so that kernels read each gradient in whole lines


class Bucket(NamedTuple):
    whole: Tensor
    grads: list[Tensor]  # Its parts
    leaves: list[Tensor]


class Buckets:
    """For whole weights. DDP's own reducer cannot be captured with copies in the weights' places.

    `leaves` has the tensor that a pass reads for each parameter. A bucket is filled as soon as the backward pass has
    all its gradients. They are sent in one order, since the processes' passes may fill them in different ones.
    """

    factor = 1  # Of the loss

    def __init__(self, leaves: dict[Tensor, Tensor], processes: int) -> None:
        self._leaves, self._processes, self._found = leaves, processes, Counter[Tensor]()
        self._buckets: list[Bucket] = []
        self.grads: dict[Tensor, Tensor] = {}
        groups: list[list[Tensor]] = []
        for parameter in reversed(leaves):
            if not groups or sum(map(torch.numel, groups[-1])) >= BUCKET:
                groups.append([])
            groups[-1].append(parameter)
        for group in groups:
            *starts, size = accumulate((p.numel() + -p.numel() % ALIGNMENT for p in group), initial=0)
            whole = group[0].new_zeros(size)
            for p, start in zip(group, starts, strict=True):
                self.grads[p] = whole.as_strided(p.shape, torch.empty_like(p, device="meta").stride(), start)
            self._buckets.append(Bucket(whole, [self.grads[p] for p in group], [leaves[p] for p in group]))

    def are_all_found(self) -> bool:
        """Whether the latest pass gave each leaf one gradient, and did not reach its parameter in another way."""
        return all(self._found[leaf] == 1 and p.grad is None for p, leaf in self._leaves.items())

    def get_ready(self) -> None:
        """NCCL makes its connections at first use, which is better not in a capture."""
        for bucket in self._buckets if self._processes > 1 else ():
            dist.all_reduce(bucket.whole.zero_())

    @contextlib.contextmanager
    def collecting(self, adds: bool, reduces: bool) -> Iterator[None]:
        """Around a pass, whose gradients take the place of those so far, or add to them."""
        reductions: list[Any] = []
        unsent = deque(self._buckets if reduces and self._processes > 1 else ())
        self._found.clear()

        def take(leaf: Tensor) -> None:
            self._found[leaf] += 1
            _, grads, leaves = owners[leaf]
            if all(x.grad is not None for x in leaves):
                write_all(grads, [x.grad for x in leaves], adds)  # type: ignore[misc]
                for x in leaves:
                    x.grad = None
                while unsent and all(self._found[x] for x in unsent[0].leaves):
                    reductions.append(dist.all_reduce(unsent.popleft().whole, async_op=True))

        owners = {leaf: bucket for bucket in self._buckets for leaf in bucket.leaves}
        with contextlib.ExitStack() as stack:
            for leaf in owners:
                stack.enter_context(leaf.register_post_accumulate_grad_hook(take))
            yield
        for reduction in reductions:
            reduction.wait()


class Shards:
    """For FSDP2, which averages each pass's gradients over the processes, and adds them to those that it finds."""

    def __init__(self, parameters: list[Tensor], processes: int) -> None:
        self._trained, self.factor = parameters, processes
        self.grads: dict[Tensor, Any] = {}

    def are_all_found(self) -> bool:
        return all(p.grad is not None for p in self._trained)

    def get_ready(self) -> None:
        self.grads = {p: torch.zeros_like(p) for p in self._trained}

    @contextlib.contextmanager
    def collecting(self, adds: bool, reduces: bool) -> Iterator[None]:
        if not adds:
            zero_all([grad.to_local() for grad in self.grads.values()])
        for parameter, grad in self.grads.items():
            parameter.grad = grad
        yield
