"""Fill Triton's disk cache on every core: run the cases without launching a kernel, then compile what they asked for.

The process is of no use afterwards. Whatever is missed here is compiled when it is first launched, only more slowly.
"""

import contextlib
import gc
import hashlib
import multiprocessing
import os
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

import triton

REQUESTS: dict[str, tuple[Any, tuple]] = {}


def record_requests() -> None:
    """Call before any kernel exists: ours keep the `_do_compile` that they are defined with."""
    os.environ["FLA_REPLAY"] = "0"  # A launch that is skipped cannot be recorded.
    compile_variant = triton.JITFunction._do_compile

    def record(kernel: Any, key: Any, *args: Any) -> Any:
        if multiprocessing.parent_process():
            return compile_variant(kernel, key, *args)
        variant = f"{kernel.cache_key}{key}{os.environ.get('DISABLE_MMA_V3')}"  # Triton's disk cache tells these apart.
        REQUESTS[hashlib.sha256(variant.encode()).hexdigest()] = kernel, (key, *args)
        return None  # Triton then skips the launch.

    def record_candidate(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> list[float]:
        tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        return [0.0]

    triton.JITFunction._do_compile = record
    triton.runtime.Autotuner._bench = record_candidate


@contextlib.contextmanager
def with_our_loop() -> Iterator[None]:
    """FLA_REPLAY=0 also sends `generate` to transformers' loop, which has other kernels. Here it only stops replays."""
    from fla.utils import setting_of

    with mock.patch.dict(os.environ, FLA_REPLAY="1"), mock.patch("fla.runtime.replay.setting_of", lambda name: "0"):
        setting_of.cache_clear()
        try:
            yield
        finally:
            setting_of.cache_clear()


def compile_request(name: str, claims: Path) -> str | None:
    """Returns the error, if any."""
    kernel, args = REQUESTS[name]
    try:
        (claims / name).touch(exist_ok=False)
    except FileExistsError:  # Our sides share most kernels.
        return None
    try:
        compiled = kernel._do_compile(*args)
        triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)  # Triton 3.6 runs a C compiler here.
    except Exception as error:
        return f"{kernel.__name__}: {str(error)[-200:]}"
    return None


def compile_requests(claims: Path, jobs: int) -> list[str]:
    """Returns the errors. Forks, because Triton's front end holds the GIL and its requests cannot be pickled."""
    driver = triton.runtime.driver.active
    target = driver.get_current_target()
    driver.get_current_target = lambda: target  # A forked process must not call CUDA,
    gc.freeze()  # nor free a tensor.
    os.nice(10)  # The workers' imports and torch.compile have one core each, and must not queue for it.
    # Kernels take turns: variants of one kernel that were compiled together would each build the launcher they share.
    turns: dict[Any, count] = defaultdict(count)
    names = sorted(REQUESTS, key=lambda name: next(turns[id(REQUESTS[name][0])]))
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        return [error for error in pool.map(compile_request, names, [claims] * len(names)) if error]
