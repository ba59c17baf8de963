"""Greedy search and sampling. The host launches each step before it reads the token that feeds it, so no GPU waits."""

from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, GenerationConfig, MaxLengthCriteria, StaticLayer, StoppingCriteriaList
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


def decode(
    stepper: Stepper,
    graphs: Graphs,
    ids: Tensor,
    processors: list[Any],
    criteria: StoppingCriteriaList,
    config: GenerationConfig,
    streamer: Any,
    call: dict[str, Any],
) -> Any:
    """The processors and the criteria see every sequence to the end. The model sees only those that go on."""
    cache, as_dict = call[CACHE_KEY], config.return_dict_in_generate
    is_wanted, limit = (
        as_dict or hasattr(cache, "_is_user_defined"),
        min((x.max_length for x in criteria if type(x) is MaxLengthCriteria), default=2**62),
    )
    logits, rows = read_prompts(stepper.model, ids, config, call)
    if rows is not None:
        cache.reorder_cache(rows)
    room = cache.get_max_length() - int(cache.get_seq_length()) if is_bounded(cache) else limit
    batch, processors = Batch(stepper, graphs, len(ids), call, is_wanted), quickened(processors, logits)
    all_scores: Any = () if as_dict and config.output_scores else None
    all_logits: Any = () if as_dict and config.output_logits else None
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)  # Else a finished sequence goes on.
    everyone = unfinished = torch.ones(len(ids), dtype=torch.bool, device=ids.device)
    # The limit and the end tokens need fewer launches than their criteria take.
    ends = [marked(x.eos_token_id, logits) for x in criteria if type(x) is EosTokenCriteria]
    goes_on = ~torch.stack(ends).any(0) if ends else None
    others = StoppingCriteriaList(x for x in criteria if type(x) not in (EosTokenCriteria, MaxLengthCriteria))
    try:
        while True:
            scores = logits = logits.to(torch.float32, copy=True)
            for process in processors:
                scores = process(ids, scores)
            all_scores = None if all_scores is None else (*all_scores, scores)
            all_logits = None if all_logits is None else (*all_logits, logits)
            tokens = choose(scores, bool(config.do_sample))
            tokens = tokens.where(unfinished, config._pad_token_tensor) if pads else tokens
            ids, live = torch.cat([ids, tokens[:, None]], 1), unfinished if pads else everyone
            unfinished = unfinished if goes_on is None else unfinished & goes_on.take(tokens)
            unfinished = unfinished & ~others(ids, all_scores) if others else unfinished
            news = Reading(unfinished if streamer is None else torch.stack([tokens, unfinished]), graphs.side_stream)
            if steps := ids.shape[1] < limit and batch.steps < room:
                # A cache that is wanted takes each sequence's last token too, unless the call ends with it.
                logits = batch.step(tokens, live & unfinished.any() if is_wanted else live)
            going_on = news.wait()
            if streamer is not None:
                streamer.put(going_on[0].clone())
                going_on = going_on[1]
            if ids.shape[1] >= limit or not going_on.any():
                break
            if not steps:
                raise ValueError(f"{cache.get_max_length() + 1} tokens exceed the static cache's max_cache_len")
            if pads:
                batch.shrink(going_on, limit - ids.shape[1])
    finally:
        batch.hand_back()
    if streamer is not None:
        streamer.end()
    if not as_dict:
        return ids
    return GenerateDecoderOnlyOutput(sequences=ids, scores=all_scores, logits=all_logits, **{CACHE_KEY: cache})


def is_bounded(cache: Any) -> bool:
    return any(type(layer) is StaticLayer for layer in cache.layers)
