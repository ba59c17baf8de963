"""How a function becomes a kernel, and which releases of Triton that is known to work on."""

import contextlib
import ctypes
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import triton
from packaging.version import Version
from triton import knobs

INTERPRETED = bool(knobs.runtime.interpret)
RELEASE = triton.__version__
OLD_RELEASE = Version(RELEASE).release < (3, 9)
CHECKED_RELEASES = ("3.6.0", "3.7.1", "3.8.0", "3.9.0")  # On a GPU
FAULTY_ASSEMBLER = "12.8"
COMPILING = threading.RLock()  # The choice of assembler is the whole process's.

if INTERPRETED:
    from fla.runtime.interpreter import mend_interpreter

    mend_interpreter()


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    number = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    return number.value // 1000, number.value % 1000 // 10


def hopper_assembler() -> Any:
    """Before 3.9, Triton assembles for Hopper with the older of its two ptxas. We take the newer, as 3.9 does.

    When two warpgroup products read differently swizzled tiles from one place in shared memory, as 32-wide and 64-wide
    tiles may, 12.8 can build an address from a register that nothing wrote. That gives wrong gradients or an illegal
    access, depending on details as small as the dtype.
    """
    given, newer = knobs.nvidia.ptxas, knobs.nvidia.ptxas_blackwell
    if not OLD_RELEASE:
        return newer
    loads_newer = Version(newer.version).major <= driver_version()[0]
    return newer if Version(given.version) < Version(newer.version) and loads_newer else given


@functools.cache
def miscompiles_wgmma() -> bool:
    """Whether Hopper is left with the faulty assembler, as by Triton 3.7 on a driver of CUDA 12."""
    if knobs.runtime.interpret or Version(version := hopper_assembler().version) > Version(FAULTY_ASSEMBLER):
        return False
    warnings.warn(
        f"fla runs its slower kernels without wgmma, because ptxas {version} can miscompile that instruction. For full "
        "speed, update the driver to CUDA 13 or set TRITON_PTXAS_PATH to ptxas 12.9",
        stacklevel=1,
    )
    return True


@contextlib.contextmanager
def assembling_with(assembler: Any) -> Iterator[None]:
    """Triton names the assembler in its disk cache's keys, but remembers the first one that it was asked about."""
    from triton.backends.nvidia.compiler import get_ptxas_version

    with knobs.nvidia.scope():
        knobs.nvidia.ptxas = assembler.path
        get_ptxas_version.cache_clear()
        try:
            yield
        finally:
            get_ptxas_version.cache_clear()


def switch_assembler(compile_variant: Callable) -> Callable:
    def compile_soundly(*args: Any, **kwargs: Any) -> Any:
        on_hopper = triton.runtime.driver.active.get_current_target().arch == 90
        with COMPILING, assembling_with(hopper_assembler()) if on_hopper else contextlib.nullcontext():
            return compile_variant(*args, **kwargs)

    return compile_soundly


def kernel(*sizes: str, jit: Callable = triton.jit) -> Callable[[Callable], Any]:
    """Triton's or Gluon's `jit` for a kernel that is launched. No value of the `sizes` compiles a variant."""

    def decorate(function: Callable) -> Any:
        jitted = jit(function, do_not_specialize=sizes)
        if OLD_RELEASE and not knobs.runtime.interpret:
            jitted._do_compile = switch_assembler(jitted._do_compile)
        return jitted

    return decorate
