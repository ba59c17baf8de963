"""How much of a document a causal LM can take: in all, and in one call after another."""

import logging
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from fla.models.config import DeltaConfig
from fla.models.decoder import CACHE_KEY
from fla.models.patching.families import stock_mixer

logger = logging.getLogger(__name__)


def name_of(model: Any) -> str:
    return model.config.name_or_path or type(model).__name__


def max_positions(model: Any) -> int | None:
    """The length that the config states. Our own models have no limit, whatever theirs says."""
    config = model.config.get_text_config(decoder=True)
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return stated if stated and stated > 0 and not isinstance(config, DeltaConfig) else None


def exceed_positions(model: Any) -> None:
    """Rotary positions go on past the limit. A table of positions ends there, and on a GPU would end the process."""
    limit = max_positions(model)
    message = f"a document is longer than the {limit:,} positions of {name_of(model)}; --context {limit} keeps to them"
    if not getattr(model.config.get_text_config(decoder=True), "rope_parameters", None):
        raise ValueError(message)
    logger.warning(message)


def check_causal(model: Any) -> None:
    """`AutoModelForCausalLM` also loads encoders such as BERT, which see the token that they are to predict."""
    if isinstance(model.config, DeltaConfig):
        return
    logits = model(input_ids=torch.tensor([[1, 2], [1, 3]], device=model.device), use_cache=False).logits
    first, second = logits[:, 0].float()
    if (first - second).norm() > 0.05 * (first - first.mean()).norm():
        raise ValueError(f"{name_of(model)} is not causal: its prediction depends on later tokens")


def takes_pieces(model: Any) -> bool:
    """Whether its cache can be trusted to go on with many tokens at once.

    That of Mamba or Jamba is for one token at a time. Given more, it drops the state without an error.
    """
    # These turn by angles that depend on the length, so the cached keys would not fit the later ones.
    if any(getattr(module, "rope_type", None) in ("dynamic", "longrope") for module in model.modules()):
        return False
    if isinstance(model.config, DeltaConfig):
        return True
    ids = torch.tensor([[1, 2]], device=model.device)
    try:
        cache = model(input_ids=ids, use_cache=True).get(CACHE_KEY)
        layers = getattr(cache, "layers", [])
        is_plain = bool(layers) and all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
        if not is_plain and not any(stock_mixer(type(module)) for module in model.modules()):
            return False
        model(input_ids=ids, use_cache=True, **{CACHE_KEY: cache})
    except (ValueError, RuntimeError):  # As does a Qwen3.5 with no softmax layer.
        return False
    return True
