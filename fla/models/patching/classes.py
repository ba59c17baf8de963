"""Give a module a subclass with our forward.

An instance's own `forward` would not last: Hub kernels replace it at each `.train()`, and `DataParallel`'s copies would
share it. The subclass keeps the name, by which transformers and accelerate wrap, split and save a model.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from fla.models import decoding
from fla.runtime.modules import Forgets


@functools.cache
def subclass(original: Any, ours: Callable) -> type:
    @functools.wraps(original.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return ours(self, *args, **kwargs)

    members = {
        "forward": forward,
        "unpatched": original,
        "extra_repr": lambda self: "patched by fla",
        "__module__": original.__module__,
        "__reduce_ex__": lambda self, protocol: (blank, (original, ours), self.__getstate__()),
    }
    if is_model := issubclass(original, PreTrainedModel):
        members["__setattr__"] = set_on_model
    if issubclass(original, GenerationMixin):
        members["generate"] = functools.wraps(original.generate)(lambda *args, **kwargs: generate(*args, **kwargs))
    if hasattr(original, "kernel_layer_name"):  # The Hub has no layer of this name, and newer releases do not look.
        members |= {"kernel_layer_name": "patched by fla", "kernel_condition": staticmethod(lambda module: False)}
    return type(original.__name__, (original, Forgets) if is_model else (original,), members)


def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`fla.patch` gives a causal LM its `fla_stepper`."""
    stock = model.unpatched.generate.__get__(model)
    if "fla_stepper" not in vars(model) or not decoding.is_original(model, "generate"):
        return stock(*args, **kwargs)
    return decoding.generate(model.fla_stepper(model), stock, decoding.named(args, kwargs))


def set_on_model(model: Any, name: str, value: Any) -> None:
    """Liger Kernel sets a forward that would go round ours. It runs inside ours, which marks the documents for it."""
    is_ligers = name == "forward" and str(getattr(value, "__module__", None)).startswith("liger_kernel.")
    model.unpatched.__setattr__(model, "own_forward" if is_ligers else name, value)


def blank(original: type, ours: Callable) -> Any:
    """For pickle, which would find the original class by its name."""
    return object.__new__(subclass(original, ours))


def forward_name(module: nn.Module) -> str:
    """accelerate's hooks take the place of `forward`, and keep it under another name."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def has_own_forward(module: nn.Module) -> bool:
    """Whether something other than accelerate or Hub kernels has set a forward on the instance."""
    forward = getattr(module, forward_name(module))
    return getattr(forward, "__func__", None) is not type(module).forward and "_kernel_repo" not in vars(module)


def foreign_methods(module: nn.Module, stock: type, names: list[str] | None = None) -> list[str]:
    """That class's methods for which a subclass or a library has put in other code. DeepSpeed adds a harmless one."""
    names = names or [
        name for name, x in vars(stock).items() if inspect.isfunction(x) and not name.startswith(("__", "_old_init"))
    ]
    codes = {name: getattr(inspect.unwrap(getattr(type(module), name)), "__code__", None) for name in names}
    return [name for name, code in codes.items() if code is None or code.co_filename != inspect.getfile(stock)]


def named_arguments(module: Any, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = list(inspect.signature(module.unpatched.forward).parameters)[1:] if args else []
    return dict(zip(names, args, strict=False)) | kwargs


def call_unpatched(module: Any, arguments: dict[str, Any]) -> Any:
    own = vars(module).get("own_forward")
    return module.unpatched.forward(module, **arguments) if own is None else own(**arguments)


def install(module: Any, ours: Callable) -> None:
    """A forward that was set on the instance, as TRL and accelerate set one on a model, runs inside ours."""
    if hasattr(module, "unpatched") and has_own_forward(module):
        return  # It was set around ours.
    if has_own_forward(module):
        module.own_forward = getattr(module, forward_name(module))
    if not hasattr(module, "unpatched"):
        module.__class__ = subclass(module.__class__, ours)
    name = forward_name(module)
    for stale in (name, "_kernel_repo", "_kernel_funcs"):  # With the last, `.train()` would fetch the Hub's ops.
        vars(module).pop(stale, None)
    if name != "forward":
        setattr(module, name, type(module).forward.__get__(module))
