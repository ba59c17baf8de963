"""Whether a compiler, a transform or a CUDA graph is watching a call, and what to tell it."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fla.runtime.replay import THREAD

PRETENDING: list[bool] = []  # For all threads, since a backward pass has its own


def is_eager(x: Tensor) -> bool:
    """Whether x holds data and nothing but a replay's recorder traces it, so that a call may skip the dispatcher."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > (THREAD.recorder is not None):
        return False
    return type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta


def is_transformed() -> bool:
    """Under forward-mode differentiation or torch.func, which autograd is left to refuse."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def assert_on_device(holds: Tensor, message: str) -> None:
    """It never waits for the device, so it can be traced and captured."""
    torch._assert_async(holds, message)


def can_wait(x: Tensor) -> bool:
    """Whether the host may read values from x's device now."""
    if torch.compiler.is_compiling() or x.is_meta or PRETENDING:
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


@contextlib.contextmanager
def as_if_captured() -> Iterator[None]:
    """Have our code take the paths that it takes in a CUDA graph."""
    PRETENDING.append(True)
    try:
        yield
    finally:
        PRETENDING.pop()


def require(holds: Tensor, message: str, wait: bool = False) -> None:
    """Raise a ValueError or, where that would wait for a GPU unasked or cannot be traced, assert on the device."""
    if not ((wait or holds.is_cpu) and can_wait(holds)):
        assert_on_device(holds, message)
    elif not holds:
        raise ValueError(message)


def mark_static_address(x: Tensor) -> None:
    """Tell `torch.compile` that x stays where it is, so that a CUDA graph need not copy it."""
    torch._dynamo.mark_static_address(x)


def mark_dynamic(x: Tensor, axis: int) -> None:
    """Tell `torch.compile` that this size of x will vary, which spares compiling once for the first."""
    torch._dynamo.maybe_mark_dynamic(x, axis)
