"""Corrections to Triton's CPU interpreter (TRITON_INTERPRET=1), for releases 3.6 to 3.9.

Without them it does arithmetic on the raw bits of bfloat16 and silently returns nonsense, cannot loop to a run-time
bound under NumPy 2.4, gives a comparison its operands' type, and fails on `constexpr * tensor` and `int % constexpr`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

OPERATORS = "add sub mul truediv floordiv mod and or xor lshift rshift lt le gt ge"
patched: dict[frozenset[str], Any] = {}  # The language modules that the running launch has patched


def as_float32(x: Any) -> Any:
    if x.dtype.scalar != tl.bfloat16:
        return x
    values = torch.from_numpy(np.array(x.data).view(np.int16)).view(torch.bfloat16)
    return interpreter.TensorHandle(values.float().numpy(), tl.float32)


def as_bfloat16(x: Any) -> Any:
    bits = torch.from_numpy(np.array(x.data, np.float32)).bfloat16().view(torch.int16)
    return interpreter.TensorHandle(bits.numpy().view(np.uint16), tl.bfloat16)


def wrap(owner: Any, name: str, wrapper: Callable) -> None:
    """Replace `owner.name` by `wrapper`, which gets the original as its first argument."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def cast(original: Callable, builder: Any, x: Any, dtype: Any) -> Any:
    return as_bfloat16(as_float32(x)) if dtype.scalar == tl.bfloat16 else original(builder, as_float32(x), dtype)


def arithmetic(original: Callable, builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    y = original(builder, as_float32(a), as_float32(b), *rest)
    if y.data.dtype == bool:
        return interpreter.TensorHandle(y.data, tl.int1)
    return as_bfloat16(y) if a.dtype.scalar == tl.bfloat16 else y


def dot(original: Callable, builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    return original(builder, as_float32(a), as_float32(b), *rest)


def patch_tensor(original: Callable, tensor: Any, scope: Any) -> None:
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))


def constexpr_operator(original: Callable, constant: Any, other: Any) -> Any:
    return NotImplemented if isinstance(other, tl.tensor) else original(constant, other)


def patch_language(original: Callable, function: Callable) -> Any:
    """Triton repeats this on every call of a helper, which takes most of a kernel's time."""
    names = frozenset(x.__name__ for x in function.__globals__.values() if x is tl or x is tl.core)
    if names not in patched:
        patched[names] = original(function)
    return patched[names]


def launch(original: Callable, *args: Any, **kwargs: Any) -> Any:
    patched.clear()
    with np.errstate(all="ignore"):  # The kernels overflow on purpose in entries that they then mask.
        return original(*args, **kwargs)


def round_as_a_gpu(original: Any, builder: Any, x: Any, dtype: Any, rounding: Any) -> Any:
    """The interpreter's own cast to FP8 loses the carry into the exponent, and does not saturate."""
    if (kind := {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}.get(dtype.scalar.name)) is None:
        return original(builder, x, dtype, rounding)
    values = torch.from_numpy(np.array(x.data)).clamp(torch.finfo(kind).min, torch.finfo(kind).max)
    return interpreter.TensorHandle(values.to(kind).view(torch.uint8).numpy(), dtype.scalar)


def mend_interpreter() -> None:
    builder = interpreter.interpreter_builder  # It works out overflow checks, at great cost, and then drops them.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    builder.get_bf16 = lambda value: as_bfloat16(builder.get_fp32(value))
    wrap(interpreter.InterpreterBuilder, "cast_impl", cast)
    wrap(interpreter.InterpreterBuilder, "binary_op", arithmetic)
    wrap(interpreter.InterpreterBuilder, "create_fp_to_fp", round_as_a_gpu)
    wrap(interpreter.InterpreterBuilder, "create_dot", dot)
    wrap(interpreter.GridExecutor, "__call__", launch)
    wrap(interpreter, "_patch_lang", patch_language)
    wrap(interpreter, "_patch_lang_tensor", patch_tensor)
    tl.constexpr.__rmod__ = lambda constant, other: tl.constexpr(other % constant.value)
    for name in OPERATORS.split():
        wrap(tl.constexpr, f"__{name}__", constexpr_operator)
