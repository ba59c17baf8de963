"""Plain modules: those that no hook, adapter or subclass has changed, so that nothing can tell if they are called.

Only plain modules are fused with their neighbours or replayed. All others are called as usual.
"""

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as everywhere

from fla.modules.backend import runs_kernels
from fla.ops.replay import replay

Kind = TypeVar("Kind", bound=type)

# For each type that can be plain, all that its result depends on besides tensors
SETTINGS: dict[type, Callable[[Any], Hashable]] = {nn.Embedding: type, nn.Linear: type, nn.Sequential: len}


def plain(*attributes: str) -> Callable[[Kind], Kind]:
    def register(kind: Kind) -> Kind:
        SETTINGS[kind] = attrgetter("__class__", *attributes)
        return kind

    return register


def has_global_hooks() -> bool:
    forward = everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks
    return bool(forward or everywhere._global_backward_hooks or everywhere._global_backward_pre_hooks)


def has_hooks(module: nn.Module) -> bool:
    """Offloading and `device_map` replace the instance's `forward`."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or "forward" in module.__dict__


def has_peft_hooks(module: nn.Module) -> bool:
    """PEFT's hooks tell adapters what to do by a token's row or place, so the input must not be reshaped or cut up."""
    hooks = [getattr(hook, "func", hook) for part in module.modules() for hook in part._forward_pre_hooks.values()]
    return any(str(getattr(hook, "__module__", None)).startswith("peft.") for hook in hooks)


def describe(module: Any, settings: list[Hashable], parameters: list[Any]) -> bool:
    """Add the settings and parameters of a module and of all within it. Returns whether those within are plain."""
    if (read := SETTINGS.get(type(module))) is None:
        return False
    settings += read(module), *module._parameters, *module._modules
    parameters += module._parameters.values()
    for child in module._modules.values():
        if child is None:
            settings.append(None)
        elif has_hooks(child) or not describe(child, settings, parameters):
            return False
    return True


def are_ordinary(parameters: list[Any]) -> bool:
    """Not quantized or sharded."""
    return set(map(type, parameters)) <= {nn.Parameter, Tensor, type(None)} and not has_global_hooks()


def is_plain(*modules: nn.Module) -> bool:
    """Under `torch.compile` none is: tracing their calls costs nothing."""
    parameters: list[Any] = []
    return (
        not torch.compiler.is_compiling()
        and all(not has_hooks(x) and describe(x, [], parameters) for x in modules)
        and are_ordinary(parameters)
    )


def replayed(
    module: Any, function: Callable[..., Sequence[Any]], settings: Hashable, *tensors: Tensor | None
) -> Sequence[Any]:
    """`function()`, a part of the module's forward that depends only on the module, `settings` and `tensors`."""
    x: Any = tensors[0]
    if torch.is_grad_enabled() or not runs_kernels(module.impl, x):
        return function()
    device, operands = x.device.type, list(tensors)
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    key = [settings, autocast, x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision]
    if not (describe(module, key, operands) and are_ordinary(operands)):
        return function()
    with torch.cuda.device(x.get_device()):
        return replay(lambda *_: function(), tuple(key), operands)
