"""An output whose logits and cache are formed only if someone reads them. In training, few programs do."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fla.modules.projection import Linear
from fla.runtime.autograd import versions_of

UNREAD: weakref.WeakSet["Head"] = weakref.WeakSet()


def autocast_now(x: Tensor) -> tuple:
    return x.device.type, torch.get_autocast_dtype(x.device.type), torch.is_autocast_enabled(x.device.type)


class Head:
    """A call of the head that has been put off. `layer` is a snapshot or a module."""

    def __init__(self, layer: Any, hidden: Tensor, loss: Tensor, is_sharded: bool) -> None:
        self.layer, self.hidden, self.loss, self.logits = layer, hidden, loss if is_sharded else None, None
        self.autocast, self.versions = autocast_now(hidden), versions_of(self.weights())
        watch_optimizers()
        UNREAD.add(self)
        if is_sharded:  # The whole weight is freed after the pass.
            self.keep_weights()

    def weights(self) -> list[Tensor]:
        return (
            [x for x in self.layer if isinstance(x, Tensor)]
            if type(self.layer) is Linear
            else [*self.layer.parameters()]
        )

    @torch.enable_grad()
    def keep_weights(self) -> None:
        """They are about to change."""
        UNREAD.discard(self)
        if type(self.layer) is not Linear:
            self.read()
        elif self.versions == versions_of(self.weights()):
            self.layer = Linear._make(x.clone() if isinstance(x, Tensor) else x for x in self.layer)
            self.versions = versions_of(self.weights())

    def read(self) -> Tensor:
        if self.logits is None:
            if self.versions != versions_of(self.weights()):
                raise RuntimeError(
                    "output.logits is formed when first read: read it before changing the head's weights"
                )
            UNREAD.discard(self)
            with torch.inference_mode(False), torch.enable_grad(), torch.autocast(*self.autocast):
                # FSDP starts its backward pass from the tensors that it found in the output.
                self.logits = self.layer(
                    self.hidden if self.loss is None else self.hidden + 0 * self.loss.to(self.hidden)
                )
        return self.logits


@functools.cache
def watch_optimizers() -> None:
    def before_step(optimizer: Any, *_: Any) -> None:
        trained = {id(x) for group in optimizer.param_groups for x in group["params"]} if UNREAD else ()
        for head in list(UNREAD):
            if any(id(x) in trained for x in head.weights()):
                head.keep_weights()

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
        return function(*map(formed, args), **{name: formed(x) for name, x in (kwargs or {}).items()})


class LateCache:
    """The cache that transformers returns unasked, which would keep a pass from its CUDA graph. `run` makes it."""

    def __init__(self, run: Callable[[], Any], tensors: list[Tensor]) -> None:
        self.run, self.tensors, self.cache = run, tensors, None
        self.autocast, self.versions = autocast_now(tensors[0]), versions_of(tensors)

    def read(self) -> Any:
        if self.cache is None:
            if self.versions != versions_of(self.tensors):
                raise RuntimeError("in training, pass use_cache=True to read the cache after the weights have changed")
            with torch.enable_grad(), torch.autocast(*self.autocast):
                self.cache = self.run()
        return self.cache


def formed(x: Any) -> Any:
    return x.read() if type(x) in (LateLogits, LateCache) else x


@functools.cache
def forming_fields(kind: Any) -> type:
    """A subclass of one of transformers' outputs."""

    class Output(kind):
        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            if type(value) not in (LateLogits, LateCache):
                return value
            # FSDP and the output's own constructor visit every field, and have no use for these.
            reader = sys._getframe(1).f_globals["__name__"]
            return (
                value
                if reader.startswith(("torch.distributed.", "dataclasses", "transformers.utils.generic"))
                else value.read()
            )

        def __getitem__(self, key: Any) -> Any:
            if isinstance(key, slice):
                return tuple(self[name] for name in list(self.keys())[key])
            return formed(super().__getitem__(key if isinstance(key, str) else list(self.keys())[key]))

        def get(self, key: str, default: Any = None) -> Any:
            return formed(super().get(key, default))

        def __reduce__(self) -> Any:
            return kind(**{name: self[name] for name in self.keys()}).__reduce__()

    Output.__name__ = Output.__qualname__ = kind.__name__
    return Output


def with_late_fields(output: Any, **fields: Any) -> Any:
    return forming_fields(output.__class__)(**{**output, **fields})
