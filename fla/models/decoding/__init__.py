"""`generate` on a loop of our own, whose steps are CUDA graphs. It serves our models and patched ones."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerationMode

from fla.models.decoding.graphs import Graphs, checked_out, free_graphs
from fla.models.decoding.loop import decode
from fla.models.decoding.stepper import Stepper, is_original

__all__ = ["Stepper", "free_graphs", "generate", "is_original", "named"]

PLACES = list(inspect.signature(GenerationMixin.generate).parameters)[1:]
PLAIN = GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE


def named(args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    if twice := kwargs.keys() & PLACES[: len(args)]:
        raise TypeError(f"generate() got multiple values for argument {min(twice)!r}")
    return dict(zip(PLACES, args, strict=False)) | kwargs


def generate(stepper: Stepper, stock: Callable, call: dict[str, Any]) -> Any:
    """`stock(**call)`, which prepares the inputs, the cache and the processors, with our loop wherever that applies."""
    is_other = any(call.get(name) for name in ("custom_generate", "synced_gpus"))
    if is_other or call.get("cache_implementation") == "paged" or not stepper.may_step():
        return stock(**call)
    options = {name: x for name, x in call.items() if name not in PLACES}
    config = stepper.model._prepare_generation_config(call.get("generation_config"), **options)[0]
    is_plain = config.get_generation_mode(call.get("assistant_model")) in PLAIN
    asks_stock = config.token_healing or config.is_assistant
    if not is_plain or asks_stock or (config.stop_strings is not None and call.get("tokenizer") is None):
        return stock(**call)
    with checked_out(stepper) as graphs:
        if graphs is None:
            return stock(**call)
        if config.stop_strings is not None:  # Beside a `custom_generate`, transformers drops the tokenizer.
            criteria = [*(call.get("stopping_criteria") or ())]
            if StopStringCriteria not in map(type, criteria):
                criteria.append(StopStringCriteria(call["tokenizer"], config.stop_strings))
            call = call | {"stop_strings": None, "stopping_criteria": StoppingCriteriaList(criteria)}
        return stock(**call | {"custom_generate": functools.partial(run_loop, stepper, graphs, call.get("streamer"))})


def run_loop(
    stepper: Stepper,
    graphs: Graphs,
    streamer: Any,
    /,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **call: Any,
) -> Any:
    if stepper.takes(input_ids, generation_config, call):
        return decode(
            stepper, graphs, input_ids, logits_processor, stopping_criteria, generation_config, streamer, call
        )
    return model._sample(input_ids, logits_processor, stopping_criteria, generation_config, streamer=streamer, **call)
