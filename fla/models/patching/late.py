"""An output whose logits and cache are formed only if someone reads them. In training, few programs do."""

import functools
import operator
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import DynamicCache

from fla.modules.projection import Linear
from fla.runtime.autograd import versions_of

UNREAD: weakref.WeakSet["Head | LateCache"] = weakref.WeakSet()
# These visit every field of an output, in every step, and have no use for the late ones.
VISITORS = (
    *("torch.distributed.", "torch.nn.parallel.distributed", "accelerate.utils.operations", "deepspeed."),
    *("dataclasses", "transformers.utils.generic"),
)


def state_of(weights: list[Tensor]) -> list:
    """PEFT freezes an adapter's weights when it turns the adapter off."""
    return [*versions_of(weights), *(x.requires_grad for x in weights)]


def autocast_now(x: Tensor) -> tuple:
    return x.device.type, torch.get_autocast_dtype(x.device.type), torch.is_autocast_enabled(x.device.type)


class Head:
    """A call of the head that has been put off. `layer` is a snapshot or a module."""

    def __init__(self, layer: Any, hidden: Tensor, loss: Tensor, is_sharded: bool) -> None:
        self.layer, self.hidden, self.loss, self.logits = layer, hidden, loss, None
        self.autocast, self.state = autocast_now(hidden), state_of(self.weights())
        # FSDP and DDP start their backward pass from the tensors that they found in the output.
        self.follows_loss = is_sharded
        UNREAD.add(self)
        if is_sharded:  # The whole weight is freed after the pass.
            self.before_change()

    def weights(self) -> list[Tensor]:
        parts = self.layer if type(self.layer) is Linear else self.layer.parameters()
        return [x for x in parts if isinstance(x, Tensor)]

    @torch.enable_grad()
    def before_change(self) -> None:
        UNREAD.discard(self)
        if type(self.layer) is not Linear:
            self.read()
        elif self.logits is None and self.state == state_of(self.weights()):
            self.layer = Linear._make(x.clone() if isinstance(x, Tensor) else x for x in self.layer)
            self.state = state_of(self.weights())

    def before_backward(self) -> None:
        """A change by hand may follow, which through `.data` leaves no trace."""
        if self in UNREAD and type(self.layer) is Linear and self.layer.is_trained():
            self.before_change()

    def read(self) -> Tensor:
        if self.logits is None:
            if self.state != state_of(self.weights()):
                raise RuntimeError(
                    "output.logits is formed when first read: read it before changing the head's weights or adapters"
                )
            UNREAD.discard(self)
            with torch.inference_mode(False), torch.enable_grad(), torch.autocast(*self.autocast):
                hidden = self.hidden
                if self.follows_loss:  # An empty sum is 0 even if the loss is not finite.
                    hidden = hidden + self.loss.flatten()[:0].sum().to(hidden)
                self.logits = self.layer(hidden)
        return self.logits


@functools.cache
def watch_optimizers() -> None:
    """Tell what is unread when an optimizer is about to change its weights."""

    def before_step(optimizer: Any, *_: Any) -> None:
        trained = {id(x) for group in optimizer.param_groups for x in group["params"]} if UNREAD else ()
        for late in list(UNREAD):
            if any(id(x) in trained for x in late.weights()):
                late.before_change()

    register_optimizer_step_pre_hook(before_step)


class LateLogits:
    """It stands for the logits inside the output. Code that meets it there, as accelerate does, can use it as such."""

    def __init__(self, head: Head, dtype: torch.dtype) -> None:
        self.head, self.dtype, self.tensor = head, dtype, None

    def read(self) -> Tensor:
        if self.tensor is None:
            with torch.enable_grad():
                self.tensor = self.head.read().to(self.dtype)  # type: ignore[assignment]
        return self.tensor  # type: ignore[return-value]

    def float(self) -> "LateLogits":
        return LateLogits(self.head, torch.float32)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.read(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return function(*map_aggregate(args, formed), **map_aggregate(kwargs or {}, formed))


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul", "neg", "lt", "gt"):
    setattr(LateLogits, f"__{_name}__", lambda x, *y, name=_name: getattr(operator, name)(x.read(), *y))


class LateCache:
    """The cache that transformers returns unasked, which would keep a pass from its CUDA graph. `run` makes it.

    Once the `tensors` may have changed it stays in the output as it is, and raises if it is used.
    """

    def __init__(self, run: Callable[[], Any], tensors: list[Tensor]) -> None:
        self.run, self.tensors, self.cache = run, tensors, None
        self.autocast, self.state = autocast_now(tensors[0]), state_of(tensors)
        UNREAD.add(self)

    def weights(self) -> list[Tensor]:
        return self.tensors

    def before_change(self) -> None:
        self.state = []

    before_backward = before_change

    def read(self) -> Any:
        if self.cache is None and self.state == state_of(self.tensors):
            with torch.enable_grad(), torch.autocast(*self.autocast):
                self.cache = self.run()
        return self if self.cache is None else self.cache

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not (name == "layers" or hasattr(DynamicCache, name)):
            raise AttributeError(name)
        if (cache := self.read()) is self:
            raise RuntimeError("in training, pass use_cache=True to use the cache after a backward pass or a change")
        return getattr(cache, name)


def formed(x: Any) -> Any:
    return x.read() if type(x) in (LateLogits, LateCache) else x


def is_visitor() -> bool:
    """Whether the caller's caller is one of the `VISITORS`."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith(VISITORS)


@functools.cache
def forming_fields(kind: Any) -> type:
    """A subclass of one of transformers' outputs."""

    class Output(kind):
        def __post_init__(self) -> None:
            super().__post_init__()
            logits, loss = super().get("logits"), self.loss
            if type(logits) is LateLogits and loss is not logits.head.loss and getattr(loss, "requires_grad", False):
                logits.head.loss, logits.head.follows_loss = loss, True

        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            return value.read() if type(value) in (LateLogits, LateCache) and not is_visitor() else value

        def values(self) -> Iterable:
            return super().values() if is_visitor() else [self[name] for name in self.keys()]

        def items(self) -> Iterable:
            return super().items() if is_visitor() else [(name, self[name]) for name in self.keys()]

        def __getitem__(self, key: Any) -> Any:
            if isinstance(key, slice):
                return tuple(self[name] for name in list(self.keys())[key])
            return formed(super().__getitem__(key if isinstance(key, str) else list(self.keys())[key]))

        def get(self, key: str, default: Any = None) -> Any:
            return formed(super().get(key, default))

        def __reduce__(self) -> Any:
            return kind(**{name: x for name, x in self.items() if type(x) is not LateCache}).__reduce__()

    Output.__name__ = Output.__qualname__ = kind.__name__
    return Output


def with_late_fields(output: Any, **fields: Any) -> Any:
    """`output.logits` are the hidden states so far."""
    watch_optimizers()
    start = output.logits if output.logits.requires_grad else output.loss
    for late in fields.values() if start.requires_grad else ():  # Tell each when a backward pass reaches it.
        tell = weakref.WeakMethod(getattr(late, "head", late).before_backward)
        start.register_hook(lambda _, tell=tell: (method := tell()) and method())
    return forming_fields(output.__class__)(**{**output, **fields})
