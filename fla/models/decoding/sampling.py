"""Choose the next tokens. The commonest logits processors have quicker forms here, which give the same scores."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from fla.modules.backend import kernels
from fla.runtime.graphs import CAPTURING
from fla.runtime.tracing import assert_on_device

LARGEST_K = 1024  # The kernel is for a short list of tokens.
Processor = Callable[[Tensor, Tensor], Tensor]


def hold_back(ceilings: Tensor, length: int, input_ids: Tensor, scores: Tensor) -> Tensor:
    """No end before this length. The `ceilings` are -inf at those tokens."""
    return torch.minimum(scores, ceilings) if input_ids.shape[1] < length else scores


def truncate(k: int, p: float, input_ids: Tensor, scores: Tensor) -> Tensor:
    return kernels().truncate(scores.float(), k, p).to(scores.dtype)


def marked(tokens: Tensor, logits: Tensor) -> Tensor:
    """Whether each word of the vocabulary is one of the tokens."""
    return torch.isin(torch.arange(logits.shape[1], device=logits.device), tokens.to(logits.device))


def quickened(processors: list[Any], logits: Tensor) -> list[Processor]:
    """A plain list: transformers' own reads each processor's signature at every token, which can outlast a step."""
    found: list[Processor] = []
    before: Any
    for processor, before in zip(processors, [None, *processors], strict=False):
        kind = type(processor)
        if kind in (MinLengthLogitsProcessor, MinNewTokensLengthLogitsProcessor):
            is_whole = kind is MinLengthLogitsProcessor
            length = processor.min_length if is_whole else processor.prompt_length_to_skip + processor.min_new_tokens
            ceilings = torch.where(marked(processor.eos_token_id, logits), -math.inf, math.inf)
            found.append(functools.partial(hold_back, ceilings, length))
        elif is_top_k(processor):
            found.append(functools.partial(truncate, processor.top_k, 1.0))
        elif is_top_k(before) and is_top_p(processor):
            found[-1] = functools.partial(truncate, before.top_k, processor.top_p)
        else:
            found.append(processor)
    return found


def is_top_k(processor: Any) -> bool:
    return type(processor) is TopKLogitsWarper and processor.filter_value == -math.inf and processor.top_k <= LARGEST_K


def is_top_p(processor: Any) -> bool:
    is_plain = type(processor) is TopPLogitsWarper and processor.filter_value == -math.inf
    return is_plain and processor.min_tokens_to_keep == 1


def choose(scores: Tensor, samples: bool) -> Tensor:
    """`torch.multinomial` divides the probabilities by the same noise, so a seed gives transformers' tokens."""
    if not samples:
        return scores.argmax(1)
    with CAPTURING:
        noise = torch.empty_like(scores).exponential_()
    best, tokens = torch.sub(scores, noise.log_(), out=noise).max(1)
    assert_on_device(best.isfinite().all(), "no token can be sampled: the scores hold a NaN or inf, or are all -inf")
    return tokens
