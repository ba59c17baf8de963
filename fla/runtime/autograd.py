"""What the package's autograd functions share."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from fla.runtime.trees import flatten, unflatten

SPARING: list[bool] = []


def needs_grad(x: Iterable[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(y is not None and y.requires_grad for y in x)


def versions_of(tensors: Iterable[Tensor]) -> list[int]:
    """Each rises when its tensor is changed in place."""
    return [x._version for x in tensors]


def keep(ctx: Any, tree: tuple) -> None:
    """Save a nest of tuples of tensors for the backward, which gets it from `kept` with the same names."""
    ctx.set_materialize_grads(False)
    tensors: list[Any] = []
    ctx.form = flatten(tree, tensors)
    ctx.save_for_backward(*tensors)


def kept(ctx: Any, release: bool = False) -> Any:
    """With `release` the caller holds the last reference to each tensor, unless the graph is retained."""
    tree = unflatten(ctx.form, iter(ctx.saved_tensors))
    if release:
        ctx.maybe_clear_saved_tensors()
    return tree


@contextlib.contextmanager
def with_memory_to_spare() -> Iterator[None]:
    """For a caller that knows the whole job's memory: forward passes keep what the backward would find again."""
    SPARING.append(True)
    try:
        yield
    finally:
        SPARING.pop()


def has_memory_to_spare() -> bool:
    return bool(SPARING)


def are_saved_tensors_hooked() -> bool:
    """Whether checkpointing or offloading decides what a backward keeps."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def checkpoint_pass() -> Literal["first", "second"] | None:
    """Which pass of gradient checkpointing is running, if any. What the first saves is dropped, but must match in form.

    With `use_reentrant=True` the first has no gradients, and the second is a forward pass within a backward pass.
    """
    if (hooks := torch._C._autograd._top_saved_tensors_default_hooks(False)) is None:
        return None if torch._C._current_graph_task_id() == -1 else "second"
    owner = getattr(hooks[0], "__qualname__", "").partition(".")[0]
    return "first" if owner == "_checkpoint_hook" else "second" if owner == "_recomputation_hook" else None


def is_graph_retained() -> bool:
    """Whether the backward pass that is running leaves the saved tensors for another."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def once_differentiable(backward: Callable) -> Callable:
    """Torch's decorator would pass off a gradient as a constant whenever the incoming one is."""

    def guarded(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph=True asks for a second derivative, which layers and models lack. Only the "
                "naive_recurrent ops have one, and fla.modules with impl='reference'"
            )
        return backward(*args)

    return guarded
