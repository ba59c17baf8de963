"""`fla.patch_on_load`: `fla.patch` for the models that other code builds, such as a trainer's reference model."""

import contextvars
import functools
import logging
from collections.abc import Callable
from typing import Any

import wrapt
from transformers import PreTrainedModel

from fla.models.patching import patch
from fla.models.patching.families import stock_mixer
from fla.modules.backend import IMPLS
from fla.ops import Impl
from fla.utils import check_choice

logger = logging.getLogger(__name__)
options: dict[str, Any] | None = None  # Those for `patch`, while it is enabled
is_nested = contextvars.ContextVar("is_nested", default=False)


def patch_on_load(enabled: bool = True, *, impl: Impl | str | None = None) -> None:
    """From now on, apply `fla.patch` to each transformers model with a mixer that it knows, as it is built or loaded.

    Other models are left alone. If `fla.patch` refuses a model, loading raises its ValueError. `enabled=False` stops
    this; the models that were patched stay so.
    """
    global options
    if not isinstance(enabled, bool):
        raise ValueError(f"enabled must be True or False, got {type(enabled).__name__}: fla.patch takes a model")
    check_choice("impl", impl, IMPLS)
    options = {"impl": impl} if enabled else None
    if enabled:
        wrap_transformers()


@functools.cache
def wrap_transformers() -> None:
    """transformers has no hook for a finished model. Every constructor ends in `post_init`."""
    for name in ("from_pretrained", "_from_config", "post_init"):
        wrapt.wrap_function_wrapper(PreTrainedModel, name, then_patch)


def then_patch(method: Callable, owner: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Only the outermost call patches.

    So transformers loads, quantises and places its own classes, and DeepSpeed's `zero.Init`, which would shard the
    modules that the probe builds, has ended.
    """
    if (chosen := options) is None or is_nested.get():
        return method(*args, **kwargs)
    token = is_nested.set(True)
    try:
        result = method(*args, **kwargs)
        model = owner if result is None else result[0] if isinstance(result, tuple) else result
        if any(stock_mixer(type(module)) for module in model.modules()):
            patch(model, **chosen)
            logger.info("patched %s", type(model).__name__)
        return result
    finally:
        is_nested.reset(token)
