"""Gives Triton's interpreter what a replay needs of a compiled kernel: a launch that takes addresses."""

import ctypes

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fla.runtime import replay


def describe(x):
    """A function that turns an argument like x, but with addresses for its tensors, back into one with tensors."""
    if isinstance(x, tuple):
        parts, make = list(map(describe, x)), getattr(type(x), "_make", tuple)
        return lambda given: make(part(y) for part, y in zip(parts, given, strict=True))
    if not torch.is_tensor(x):
        return lambda given: given
    shape, strides, dtype = x.shape, x.stride(), x.dtype
    if x.numel() == 0:
        return lambda address: torch.empty(shape, dtype=dtype)
    size = (1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))) * x.itemsize
    return lambda at: torch.frombuffer((ctypes.c_char * size).from_address(at), dtype=dtype).as_strided(shape, strides)


class Variant:
    function = packed_metadata = None

    def __init__(self, run):
        self.run = run


def install(monkeypatch):
    if torch.cuda.is_available():
        return
    from triton.runtime.interpreter import InterpretedFunction

    interpret = InterpretedFunction.run

    def run(kernel, *args, grid, warmup, **config):
        with _disable_current_modes():
            interpret(kernel, *args, grid=grid, warmup=warmup, **config)
        rebuild = describe((*args, *(config[name] for name in kernel.arg_names[len(args) :])))

        def launch(x, y, z, stream, function, metadata, launch_metadata, enter_hook, exit_hook, *args):
            kernel.run(*rebuild(args), grid=(x, y, z), warmup=False, num_warps=config.get("num_warps", 4))

        return Variant(launch)

    monkeypatch.setattr(InterpretedFunction, "run", run)
    monkeypatch.setattr(replay, "stream_of", lambda index: 0)
