"""How a function becomes a kernel."""

from collections.abc import Callable
from typing import Any

import torch
import triton
from triton import knobs


def avoid_faulty_assembler() -> None:
    """Switch from ptxas 12.8, the default of Triton 3.6 and 3.7, to the newer one that they ship for Blackwell.

    When two warpgroup products read differently swizzled tiles from one place in shared memory, as 32-wide and 64-wide
    tiles may, 12.8 can build an address from a register that nothing wrote. On Hopper that gives wrong gradients or an
    illegal access, depending on details as small as the dtype.
    """
    if knobs.nvidia.ptxas.version == "12.8":
        newer, runtime = knobs.nvidia.ptxas_blackwell, torch.version.cuda or "12"
        if int(newer.version.split(".")[0]) <= int(runtime.split(".")[0]):  # Or else the driver may not load it.
            knobs.nvidia.ptxas = newer.path


def kernel(*sizes: str, jit: Callable = triton.jit) -> Callable[[Callable], Any]:
    """Triton's or Gluon's `jit` for a kernel that is launched. No value of the `sizes` compiles a variant."""

    def decorate(function: Callable) -> Any:
        jitted = jit(function, do_not_specialize=sizes)
        if compile_variant := getattr(jitted, "_do_compile", None):

            def compile_soundly(*args: Any, **kwargs: Any) -> Any:
                with knobs.nvidia.scope():
                    avoid_faulty_assembler()
                    compiled = compile_variant(*args, **kwargs)
                jitted.used_global_vals = {}  # They never change, and Triton would compare them at every launch.
                return compiled

            jitted._do_compile = compile_soundly
        return jitted

    return decorate
