"""Whether the kernels can run on a device and on a call's heads. Where they cannot, it falls back or raises."""

import functools
import sys
import warnings
from typing import Any

import torch

from fla.runtime import card as cards

MAX_KEY_SIZE, MAX_VALUE_SIZE = 256, 512
ADVICE = "use impl='reference'"


@functools.cache
def load_kernels() -> Any:
    """The kernels are imported on first use, so that `import fla` needs no Triton."""
    try:
        import fla.ops.kernels as kernels
    except ImportError as error:
        raise RuntimeError(f"the kernels need Triton 3.6 or newer, which failed to import ({error})") from error
    return kernels


@torch.compiler.assume_constant_result
def warn(message: str, deprecated: bool = False) -> None:
    """Warn at the caller's line. Under torch.compile the warning comes once, while tracing."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("fla."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, DeprecationWarning if deprecated else UserWarning, stacklevel=level)


@functools.cache
def fall_back(reason: str) -> None:
    warn(f"fla runs its reference in plain torch, which is much slower, because {reason}")


@functools.cache
def why_no_kernels(device: torch.device) -> str | None:
    """What keeps every kernel from running on this GPU."""
    if reason := cards.why_unsupported(device):
        return reason
    try:
        load_kernels()
    except RuntimeError as error:
        return str(error)
    return None


@torch.compiler.assume_constant_result
def has_kernels(device: torch.device, may_fall_back: bool) -> bool:
    if (reason := why_no_kernels(device)) is None:
        return True
    if not may_fall_back:
        raise RuntimeError(f"{reason}; {ADVICE}")
    fall_back(reason)
    return False


@torch.compiler.assume_constant_result
def require_interpreter(device_type: str) -> None:
    if not (device_type == "cpu" and load_kernels().INTERPRETED):
        raise RuntimeError(
            f"impl='fused' needs tensors on a CUDA GPU, got {device_type}; {ADVICE}, "
            "or set TRITON_INTERPRET=1 before Python starts to run the kernels on the CPU"
        )


def why_not_these_heads(dtype: torch.dtype, K: int, V: int) -> str | None:
    """The limit of the kernels that heads of this dtype and size pass."""
    if K > MAX_KEY_SIZE:
        return f"the kernels take a key size K up to {MAX_KEY_SIZE}, got {K}"
    if V > MAX_VALUE_SIZE:
        return f"the kernels take a value size V up to {MAX_VALUE_SIZE}, got {V}"
    if dtype not in (torch.bfloat16, torch.float32, torch.float16):
        return f"the kernels take float32, bfloat16 or float16, got {str(dtype).removeprefix('torch.')}"
    return None


@torch.compiler.assume_constant_result
def takes_heads(device: torch.device, dtype: torch.dtype, K: int, V: int, may_fall_back: bool) -> bool:
    """Whether the kernels run these heads, on a device that has kernels."""
    reason = why_not_these_heads(dtype, K, V)
    if reason and not may_fall_back:
        raise ValueError(f"{reason}; {ADVICE}")
    # Only the chunked kernels have this limit, and they raise it themselves.
    if may_fall_back and (reason := reason or load_kernels().why_too_large(device, dtype, K)):
        fall_back(reason)
    return not reason
