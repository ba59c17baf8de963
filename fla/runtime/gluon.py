"""All that differs between the Gluon of Triton's releases, each under its newest name.

They are looked up by name and not by version, because a build from source carries the last release's number.
"""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma


def either(owner: Any, new: str, old: str) -> Any:
    return getattr(owner, new if hasattr(owner, new) else old)


barrier = either(gl, "barrier", "thread_barrier")  # Renamed in 3.7
async_load = either(async_copy, "async_load", "async_copy_global_to_shared")  # In 3.8
tma_load = either(tma, "async_load", "async_copy_global_to_shared")
tma_store = either(tma, "async_store", "async_copy_shared_to_global")
reinterpret = either(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")  # In 3.9
