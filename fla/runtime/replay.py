"""Do a repeated call's work on the GPU without the Python that chose it, which takes most of a short call's time.

Calls with the same options and the same kinds of tensors allocate and launch the same things. The second such call is
recorded, and the later ones run the recording. Unlike a CUDA graph, it allocates afresh and takes tensors at any
address. FLA_REPLAY=0 turns this off.
"""

import contextlib
import enum
import functools
import numbers
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from fla.runtime.recorder import Recorder, Recording
from fla.utils import setting_of

Function = TypeVar("Function", bound=Callable)
SCALARS = frozenset([type(None), bool, int, float, str, torch.dtype])
TENSORS = frozenset([Tensor, Parameter])  # The usual types, which are quicker to look up than a subclass
IMMUTABLE = (*SCALARS, numbers.Number, enum.Enum, tuple, type)


class Thread(threading.local):
    recorder: Recorder | None = None


THREAD, RECORDING = Thread(), threading.Lock()


@dataclass
class History:
    """What is known of one kind of call."""

    seen: bool = False
    recording: Recording | None = None


@functools.lru_cache(maxsize=1024)
def history_of(key: Hashable) -> History:
    return History()


forget_recordings = history_of.cache_clear


def describe(tree: tuple | list, tensors: list[Tensor], key: list[Any]) -> None:
    """Collect the tensors, and add to the key all that a function can learn of the tree but their values."""
    key += type(tree), len(tree)
    for x in tree:
        if x is None:
            key.append(x)
        elif (kind := type(x)) in SCALARS:
            key += kind, x  # 1, 1.0 and True are equal.
        elif kind not in TENSORS and (issubclass(kind, tuple) or kind is list):
            describe(x, tensors, key)
        elif kind in TENSORS or isinstance(x, Tensor):
            tensors.append(x)
            key += x.dtype, x.shape, x.stride(), x.data_ptr() % 16, x.get_device()
        else:
            key.append(x)


@functools.cache
def are_kernels_compiled() -> bool:
    from fla.runtime.compiler import INTERPRETED

    return not INTERPRETED


def stream_of(index: int) -> int | None:
    """None in Triton's interpreter, which leaves nothing to replay."""
    return torch._C._cuda_getCurrentRawStream(index) if index >= 0 and are_kernels_compiled() else None


def replayed(function: Function, autocast: bool = False) -> Function:
    """Run the function on its first tensor's GPU, with autocast off unless it is to heed it, and replay it.

    It takes tensors and immutable values in any nest of tuples, and returns such a nest. Those arguments, autocast and
    the precision of float32 products are all that it may read, and they make the key of its recordings. It must need
    no gradient and have no effect but on tensors. A list among the arguments is handed over: the function empties it,
    so that its tensors can be freed early.
    """
    if function.__closure__:
        raise TypeError(f"{function.__qualname__} cannot be replayed: it reads {function.__code__.co_freevars}")

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        tensors: list[Tensor] = []
        key: list[Hashable] = [function, torch._C._get_fp32_precision_getter("cuda", "matmul")]
        describe(args, tensors, key)
        index = tensors[0].get_device()
        casts = torch.is_autocast_enabled(device := "cuda" if index >= 0 else "cpu")
        key.append(autocast and casts and torch.get_autocast_dtype(device))
        if len(set(map(id, tensors))) < len(tensors):  # One tensor in two places
            key += map((ids := list(map(id, tensors))).index, ids)
        with torch.cuda._DeviceGuard(index):
            stream = stream_of(index) if THREAD.recorder is None and setting_of("FLA_REPLAY") == "1" else None
            history = History(seen=False) if stream is None else history_of(tuple(key))
            try:
                if casts:  # A recording has autocast's casts among its steps.
                    torch.set_autocast_enabled(device, autocast and history.recording is None)
                if history.recording and stream is not None:
                    for handed in args:
                        if type(handed) is list:
                            handed.clear()
                    return history.recording.run(tensors, stream)
                if not history.seen:
                    history.seen = True
                    tensors.clear()
                    return function(*args)
                with recording(function, tensors, key) as recorder:
                    result = function(*args)
                history.recording = recorder.finish(result)
                return result
            finally:
                if casts:
                    torch.set_autocast_enabled(device, True)

    return call  # type: ignore[return-value]


@contextlib.contextmanager
def recording(function: Callable, tensors: list[Tensor], key: list[Hashable]) -> Iterator[Recorder]:
    from triton.runtime.jit import KernelInterface

    recorder = Recorder(function.__qualname__, tensors)
    tensors.clear()
    if mutable := {type(x).__name__ for x in key if not (x is function or isinstance(x, IMMUTABLE))}:
        raise recorder.refuse(f"takes a value of type {min(mutable)}, which could change unseen")

    def refuse_launch(kernel: Any, grid: Any) -> Any:
        if THREAD.recorder and not recorder.in_torch:
            raise recorder.refuse("launches with kernel[grid](...), and not with fla.runtime.replay.launch")
        return bind_grid(kernel, grid)

    with RECORDING:
        bind_grid, cached = KernelInterface.__getitem__, torch.is_autocast_cache_enabled()
        try:
            KernelInterface.__getitem__, THREAD.recorder = refuse_launch, recorder
            torch.set_autocast_cache_enabled(False)  # A cached cast would be a tensor of unknown origin.
            with recorder:
                yield recorder
        finally:
            KernelInterface.__getitem__, THREAD.recorder = bind_grid, None
            torch.set_autocast_cache_enabled(cached)


def launch(kernel: Any, programs: int, *args: Any, **config: Any) -> None:
    """Launch a Triton kernel. `config` has its remaining arguments, which are constants, and the compiler's options."""
    # Fusing multiplies and adds is off by default from Triton 3.10 on.
    variant = kernel.run(*args, grid=(programs,), warmup=False, **config, enable_fp_fusion=True)
    kernel.used_global_vals = {}  # They never change, and Triton would compare them at every launch.
    if THREAD.recorder:
        THREAD.recorder.launch(variant, programs, [*args, *(config[name] for name in kernel.arg_names[len(args) :])])
