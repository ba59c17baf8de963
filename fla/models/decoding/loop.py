"""Greedy search and sampling. The host launches each step before it reads the token that feeds it, so no GPU waits."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput

from fla.models.decoder import CACHE_KEY
from fla.models.decoding.batch import Batch, read_prompts
from fla.models.decoding.graphs import Graphs
from fla.models.decoding.sampling import choose, marked, quickened
from fla.models.decoding.stepper import Stepper


class Reading:
    """A copy that is on its way to the host, on a stream where no step has to wait for it."""

    def __init__(self, x: Tensor, stream: Any) -> None:
        self.source = x
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream(x.device))
        with torch.cuda.stream(stream):
            self.copy = x.to("cpu", non_blocking=True)
            self.event = stream and stream.record_event()

    def wait(self) -> Tensor:
        if self.event is not None:
            self.event.synchronize()
        return self.copy


class Ending:
    """The stopping criteria. The limit and the end tokens take fewer launches here than in their own."""

    def __init__(self, criteria: StoppingCriteriaList, logits: Tensor) -> None:
        self.limit = min((x.max_length for x in criteria if type(x) is MaxLengthCriteria), default=sys.maxsize)
        self.pads = any(hasattr(x, "eos_token_id") for x in criteria)  # Else a finished sequence goes on with the rest.
        ends = [marked(x.eos_token_id, logits) for x in criteria if type(x) is EosTokenCriteria]
        self.goes_on = ~torch.stack(ends).any(0) if ends else None
        self.others = StoppingCriteriaList(x for x in criteria if type(x) not in (EosTokenCriteria, MaxLengthCriteria))

    def unfinished(self, before: Tensor, ids: Tensor, scores: Any) -> Tensor:
        """Whatever the limit says."""
        after = before if self.goes_on is None else before & self.goes_on.take(ids[:, -1])
        return after & ~self.others(ids, scores) if self.others else after


def decode(
    stepper: Stepper,
    graphs: Graphs,
    ids: Tensor,
    processors: list[Any],
    criteria: StoppingCriteriaList,
    config: Any,
    streamer: Any,
    call: dict[str, Any],
) -> Any:
    """The processors and the criteria see every sequence to the end. The model sees only those that go on."""
    cache, as_dict = call[CACHE_KEY], config.return_dict_in_generate
    is_wanted, logits = as_dict or hasattr(cache, "_is_user_defined"), read_prompts(stepper.model, ids, config, call)
    batch, ending = Batch(stepper, graphs, len(ids), call, is_wanted), Ending(criteria, logits)
    processors = quickened(processors, logits)
    all_scores: Any = () if as_dict and config.output_scores else None
    all_logits: Any = () if as_dict and config.output_logits else None
    everyone = unfinished = torch.ones(len(ids), dtype=torch.bool, device=ids.device)
    try:
        while True:
            scores = logits = logits.to(torch.float32, copy=True)
            for process in processors:
                scores = process(ids, scores)
            all_scores = None if all_scores is None else (*all_scores, scores)
            all_logits = None if all_logits is None else (*all_logits, logits)
            tokens = choose(scores, bool(config.do_sample))
            tokens = tokens.where(unfinished, config._pad_token_tensor) if ending.pads else tokens
            ids, live = torch.cat([ids, tokens[:, None]], 1), unfinished if ending.pads else everyone
            unfinished = ending.unfinished(unfinished, ids, all_scores)
            news = Reading(unfinished if streamer is None else torch.stack([tokens, unfinished]), graphs.side_stream)
            if has_stepped := ids.shape[1] < ending.limit and batch.steps < batch.room:
                # A cache that is wanted takes each sequence's last token too, unless the call ends with it.
                logits = batch.step(tokens, live & unfinished.any() if is_wanted else live)
            going_on = news.wait()
            if streamer is not None:
                streamer.put(going_on[0].clone())
                going_on = going_on[1]
            if ids.shape[1] >= ending.limit or not going_on.any():
                break
            if not has_stepped:
                raise ValueError(f"{batch.seen + batch.room + 1} tokens exceed the static cache's max_cache_len")
            if ending.pads:
                batch.shrink(going_on, ending.limit - ids.shape[1])
    finally:
        batch.hand_back()
    if streamer is not None:
        streamer.end()
    fields: dict[str, Any] = {"sequences": ids, "scores": all_scores, "logits": all_logits, CACHE_KEY: cache}
    return GenerateDecoderOnlyOutput(**fields) if as_dict else ids
