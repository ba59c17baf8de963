"""Let a call that `torch.utils.checkpoint` runs again see what it saw the first time."""

import inspect
from collections.abc import Callable
from typing import Any

import torch


def as_at_first(snapshot: Callable[[], Any]) -> tuple[bool, Any]:
    """Whether this call is part of a backward pass and, if so, what `snapshot` gave in the forward pass.

    That is None under reentrant checkpointing, which cannot be told from `no_grad` until it is too late.
    """
    if torch.compiler.is_compiling():
        return False, None
    is_again, hooks = (
        torch._C._current_graph_task_id() != -1,
        torch._C._autograd._top_saved_tensors_default_hooks(False),
    )
    pack: Any = hooks and inspect.unwrap(hooks[0])
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return is_again, None
    held = inspect.getclosurevars(pack).nonlocals  # Both passes' hooks hold the one object that stands for the region.
    if not is_again and "frame" in held:
        vars(held["frame"]).setdefault("snapshots", []).append(snapshot())
    elif is_again and "target_frame_ref" in held:
        return True, next(
            vars(pack).setdefault("snapshots", iter(getattr(held["target_frame_ref"](), "snapshots", ()))), None
        )
    return is_again, None
