"""`transformers serve` for our models: python -m fla.serve FOLDER, with any of its options and `--imports FILE`."""

import json
import sys
from collections.abc import Callable
from typing import Any

import wrapt
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig
from transformers.cli.serving import model_manager
from transformers.cli.serving.utils import BaseHandler
from transformers.cli.transformers import app

from fla.cli.flags import exit_on_error
from fla.cli.imports import take_imports
from fla.models.config import DeltaConfig

# Of the fields that the server would ignore, these cannot change a reply, and these values ask for nothing.
_HARMLESS = {"user", "metadata", "store", "service_tier", "parallel_tool_calls"}
_NEUTRAL = {"n": 1, "best_of": 1, "tool_choice": "auto", "truncation": "disabled", "modalities": ["text"]}
_NEUTRAL |= {"response_format": {"type": "text"}, "text": {"format": {"type": "text"}}}
_UNLISTED = {"verbosity", "moderation", "conversation"}  # It ignores these without a word.


def honour_request(build: Callable, handler: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Wraps the server's step from a request to the settings of `generate`, which drops much of the request."""
    from fastapi import HTTPException

    body = args[0]
    for field in sorted((handler._unused_fields | _UNLISTED) - _HARMLESS):
        if body.get(field) and body[field] != _NEUTRAL.get(field):
            raise HTTPException(422, f"transformers serve does not support {field}; leave it out")
    built = build(*args, **kwargs)
    settings = built if isinstance(built, dict) else vars(built)  # Older releases build a GenerationConfig.
    asked = json.loads(body.get("generation_config") or "{}") | {k: v for k, v in body.items() if v is not None}
    if asked.keys() & {"temperature", "top_p", "top_k", "min_p"} and "do_sample" not in asked:
        settings["do_sample"] = asked.get("temperature") != 0
        settings["top_k"] = settings.get("top_k") or 0  # `generate` would keep only the likeliest 50.
    if body.get("logit_bias"):
        settings["sequence_bias"] = {(int(token),): float(bias) for token, bias in body["logit_bias"].items()}
    if body.get("max_completion_tokens"):
        settings["max_new_tokens"] = int(body["max_completion_tokens"])
    return built


def name_its_class(load: Callable, owner: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Wraps the loading of a config. The server then looks for the model's class among transformers' own names."""
    config = load(*args, **kwargs)
    kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if kind is not None:
        setattr(model_manager.transformers, kind.__name__, kind)
    return config


@exit_on_error()
def prepare(argv: list[str]) -> list[str]:
    """Adapts the server in this process, and returns the arguments that are its own."""
    if "--continuous-batching" in argv:
        raise ValueError("--continuous-batching pages keys and values, and has no place for a recurrent state")
    rest = take_imports(argv)
    wrapt.wrap_function_wrapper(AutoConfig, "from_pretrained", name_its_class)
    # It has no public hook for this.
    step = next(x for x in ("_build_generation_kwargs", "_build_generation_config") if hasattr(BaseHandler, x))
    wrapt.wrap_function_wrapper(BaseHandler, step, honour_request)
    # It would refuse a request that is longer than this key, which sets no limit for our models.
    DeltaConfig.max_position_embeddings = property(lambda config: None, lambda config, value: None)  # type: ignore[assignment]
    return rest


# The server loads the model in a new process, which runs this file again with the same arguments.
if __name__ in ("__main__", "__mp_main__"):
    arguments = prepare(sys.argv[1:])
    if __name__ == "__main__":
        app(["serve", *arguments])
