"""Whether a module is unmodified: no hook, adapter or subclass has changed it, so nothing can tell if it is called.

Only the work of unmodified modules is fused with their neighbours' or replayed. All others are called as usual.
"""

import weakref
from collections.abc import Iterable, Set
from itertools import chain
from operator import attrgetter, is_
from types import FunctionType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules import module as everywhere

ORDINARY = (nn.Parameter, type(None), Tensor)  # Not quantized or sharded
PARAMETER_HOOKS = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
COMPILED = "_compiled_call_impl"  # What `module.compile()` sets


def has_global_hooks() -> bool:
    forward = everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks
    return bool(forward or everywhere._global_backward_hooks or everywhere._global_backward_pre_hooks)


def has_hooks(module: nn.Module) -> bool:
    """Offloading and `device_map` replace the instance's `forward`."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or "forward" in module.__dict__


def is_idle(hook: Any) -> bool:
    """transformers leaves hooks that only `output_hidden_states` uses, and one for checkpointing on the embedding."""
    name = getattr(hook, "__module__", None), getattr(hook, "__name__", None)
    return name[0] == "transformers.utils.output_capturing" or name[1] == "make_inputs_require_grads"


def has_working_hooks(module: nn.Module) -> bool:
    """`module.compile()` counts as one."""
    twin = shallow_copy(module)
    twin._forward_hooks = {key: x for key, x in module._forward_hooks.items() if not is_idle(x)}
    return has_hooks(twin) or vars(module).get(COMPILED) is not None


def hooks_on(parameters: Iterable[Tensor]) -> list[dict]:
    return list(filter(None, chain.from_iterable(map(PARAMETER_HOOKS, parameters))))


def is_watched(model: nn.Module) -> bool:
    """Whether a module or a parameter has a hook other than an idle one, ours or FSDP2's."""
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    held = [getattr(module, kind) for module in model.modules() for kind in kinds]
    held += hooks_on(model.parameters())
    hooks = [getattr(hook, "func", hook) for x in held for hook in x.values() if not is_idle(hook)]
    places = [str(getattr(hook, "__module__", None)) for hook in hooks]
    return has_global_hooks() or not all(place.startswith(("fla.", "torch.distributed.fsdp.")) for place in places)


def has_peft_hooks(module: nn.Module) -> bool:
    """PEFT's hooks tell adapters what to do by a token's row or place, so the input must not be reshaped or cut up."""
    hooks = [getattr(hook, "func", hook) for part in module.modules() for hook in part._forward_pre_hooks.values()]
    return any(str(getattr(hook, "__module__", None)).startswith("peft.") for hook in hooks)


def members(module: nn.Module, *names: str) -> list[Any]:
    """Submodules and parameters of one of our own modules. As attributes, they would slow a step of decoding."""
    if torch.compiler.is_compiling() or not type(module).__module__.startswith("fla."):  # A subclass may override one.
        return [getattr(module, name) for name in names]
    children = module._modules
    return [children[name] if name in children else parameter(module, name) for name in names]


def children_of(module: nn.Module) -> dict[str, Any]:
    """Its submodules by name. As attributes, they would slow a short step."""
    return module._modules


def shallow_copy(x: Any) -> Any:
    """It shares all of x's attributes."""
    twin = object.__new__(type(x))
    vars(twin).update(vars(x))
    return twin


def parameter(module: nn.Module, name: str) -> Any:
    """Quicker than reading the attribute. FSDP1 and `DataParallel` set one that is not registered."""
    return module._parameters[name] if name in module._parameters else getattr(module, name, None)


def is_unmodified(module: Any, kind: type) -> bool:
    return type(module) is kind and not (has_hooks(module) or has_global_hooks())  # type: ignore[arg-type]


def unmodified_weights(module: Any, kind: type) -> tuple[Any, Any] | None:
    """The weight and the bias of a module that is exactly a `kind` and unmodified. For any other module, None."""
    if not is_unmodified(module, kind):
        return None
    try:
        weight, bias = module._parameters["weight"], module._parameters["bias"]
    except KeyError:
        weight, bias = parameter(module, "weight"), parameter(module, "bias")
    return (weight, bias) if type(weight) in ORDINARY and type(bias) in ORDINARY else None


def are_snapshots(*parts: Any) -> bool:
    """Whether none is still a module: each is a tuple of an unmodified one's weights and settings."""
    return all(isinstance(part, tuple) for part in parts)


class Fingerprint:
    """Tells whether any attribute, hook, child or weight below some modules has been exchanged since it was made.

    A model with adapters has thousands of modules, so `matches` runs no Python code for each. Only if that finds
    a change, and some attributes are `unread`, does it look again without those and the idle hooks.
    """

    def __init__(self, roots: list[nn.Module], settings: dict | None = None, unread: Set[str] = frozenset()) -> None:
        modules = [module for root in roots for module in root.modules()]
        held = [x for module in modules for x in vars(module).values() if isinstance(x, dict | list)]
        self.roots, self.empty, self.lists = (
            roots,
            [x for x in held if not x],
            [x for x in held if x and isinstance(x, list)],
        )
        self.dicts = [settings or {}, *map(vars, modules), *(x for x in held if x and isinstance(x, dict))]
        self.tensors = [x for root in roots for x in (*root.parameters(), *root.buffers())]
        (self.values, self.places), self.unread = self.read(), unread
        self.read_values = self.without_unread() if unread else []

    def read(self) -> tuple[list, list]:
        values = list(chain(chain.from_iterable(self.lists), chain.from_iterable(map(dict.values, self.dicts))))
        return values, [*map(Tensor.data_ptr, self.tensors), *map(attrgetter("requires_grad", "dtype"), self.tensors)]

    def without_unread(self) -> list:
        items = (x.items() if isinstance(x, dict) else enumerate(x) for x in (*self.dicts, *self.lists, *self.empty))
        pairs = chain.from_iterable(items)
        return [x for name, x in pairs if name not in self.unread and not (type(x) is FunctionType and is_idle(x))]

    def matches(self, roots: list[nn.Module]) -> bool:
        values, places = self.read()
        if roots != self.roots or places != self.places:
            return False
        if are_identical(values, self.values) and not any(self.empty):
            return True
        return bool(self.unread) and are_identical(self.without_unread(), self.read_values)


def are_identical(these: list, those: list) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))


# What is kept for a module outside it, such as CUDA graphs, so that no copy or pickle of the module has it
KEPT: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


class Forgets(nn.Module):
    """Drops what is `KEPT` for it as soon as its weights are moved, cast or replaced, which frees the old ones."""

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        KEPT.pop(self, None)
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if args[2].get("assign_to_params_buffers"):  # The third argument is the metadata.
            KEPT.pop(self, None)
        super()._load_from_state_dict(*args, **kwargs)


class MarksParameters(nn.Module):
    """Loading, leaving the meta device and copying each make new parameter objects, which lack the old ones' marks."""

    def mark_parameters(self) -> None:
        """Called whenever the parameters may be new."""
        raise NotImplementedError

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self.mark_parameters()

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self.mark_parameters()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.mark_parameters()
