"""A run's data: several corpora mixed by weight, and the text that is scored."""

import contextlib
import dataclasses
import itertools
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from transformers import PreTrainedTokenizerBase

from fla.data.batches import Batch, Sequences, pack
from fla.data.entries import Entry
from fla.data.shards import Corpus, digest_of, load_corpus
from fla.data.sources import RULES

logger = logging.getLogger(__name__)

Record = Mapping[str, Any]  # What a checkpoint keeps of a source: see `Mix.records`.


class Data:
    """The tokens of `data` and then of `eval_data`. A run that resumes passes the rules and records that it stored.

    `digest` stands for what is trained on: the tokens, their order and their shares, and no path or name. With one
    source it is that corpus's own. `full_digest` adds what is only scored.
    """

    def __init__(
        self,
        trained: Sequence[Entry],
        scored: Sequence[Entry],
        tokenizer: PreTrainedTokenizerBase,
        rules: int = RULES,
        records: Sequence[Record] = (),
    ) -> None:
        self.entries, self.rules = [*trained, *scored], rules
        self.corpora = []
        for entry in trained:
            with _in_one_source("data", entry) if len(trained) > 1 else contextlib.nullcontext():
                self.corpora.append(_load(entry, tokenizer, rules, records))
        weights = [Fraction(str(e.weight or corpus.size)) for e, corpus in zip(trained, self.corpora, strict=True)]
        self.shares = [weight / sum(weights) for weight in weights]
        for entry in scored:
            with _in_one_source("eval_data", entry):
                self.corpora.append(_load(entry, tokenizer, RULES, records))
        self._check_apart()
        parts = [(corpus.digest, str(share)) for corpus, share in zip(self.corpora, self.shares, strict=False)]
        self.digest = self.corpora[0].digest if len(trained) == 1 else digest_of(parts)
        self.full_digest = digest_of([self.digest, *(corpus.digest for corpus in self.corpora)])

    def _check_apart(self) -> None:
        for (entry, corpus), (later, other) in itertools.combinations(zip(self.entries, self.corpora, strict=True), 2):
            both, trained = corpus.origins & other.origins, self.entries[: len(self.shares)]
            if entry in trained and (both or corpus.digest == other.digest):
                cause = f"{entry.name} in data " + (f"also reads {min(map(str, both))}" if both else "is the same text")
                if later not in trained:
                    raise ValueError(f"eval_data: {later.name} is not held out, since {cause}")
                logger.warning("the held-out loss of %s may be too low, since %s", later.name, cause)


def _load(entry: Entry, tokenizer: PreTrainedTokenizerBase, rules: int, records: Sequence[Record]) -> Corpus:
    """A hub dataset stays at the commit that the run recorded, unless the config now names another revision."""
    source = entry.source
    own = [record for record in records if record["commit"] and record["path"] == _path(entry)]
    own = [record for record in own if record["revision"] == source.revision] or ([] if source.revision else own)
    source = dataclasses.replace(source, revision=own[0]["commit"] if own else source.revision, rules=rules)
    return load_corpus(source, tokenizer, entry.max_tokens, records[0]["digest"] if records else None)


def _path(entry: Entry) -> str:
    return os.path.normpath(str(entry.source))


@contextlib.contextmanager
def _in_one_source(key: str, entry: Entry) -> Iterator[None]:
    """The readers advise flags, which hold for all of `data` and for nothing else."""
    try:
        yield
    except ValueError as error:
        option = next((name for name in ("column", "encoding") if f"--{name}" in str(error)), None)
        advice = f". For one source of {key}, that is written {{path: {entry.path}, {option}: ...}}" if option else ""
        raise ValueError(f"{key}: {error}{advice}") from error


class Mix:
    """The sequences of all sources under one numbering: with n sources, sequence k of source i is number k n + i."""

    def __init__(self, data: Data, length: int, eval_tokens: int) -> None:
        self.data, self.parts = data, []
        whole = math.lcm(*(share.denominator for share in data.shares))
        self._weights = [int(share * whole) for share in data.shares]
        for index, (entry, corpus) in enumerate(zip(data.entries, data.corpora, strict=True)):
            held = eval_tokens if index < len(data.shares) else None
            try:
                self.parts.append(Sequences(corpus, length, held, data.rules))
            except ValueError as error:
                raise ValueError(f"{entry.name}: {error}") from None

    def of_step(self, step: int, batch_size: int, seed: int) -> list[int]:
        """The sequences of a step, counted from 1, over all processes. Nothing depends on earlier calls."""
        turns = (whose_turn(turn, self._weights) for turn in range((step - 1) * batch_size, step * batch_size))
        return [self.parts[index].drawn(turn, seed) * len(self.parts) + index for index, turn in turns]

    def pack(self, numbers: Sequence[int]) -> Batch:
        places = (divmod(number, len(self.parts)) for number in numbers)
        return pack((self.parts[index], number) for number, index in places)

    def evaluate(self, mean_loss: Callable[[list[int], int], float]) -> dict[str, float]:
        """The held-out metrics. `mean_loss` is given a source's sequences and their number of tokens."""
        losses = [
            mean_loss([number * len(self.parts) + index for number in part.held_out], part.held_out_tokens)
            for index, part in enumerate(self.parts)
        ]
        metrics = {"eval_loss": sum(loss * float(share) for loss, share in zip(losses, self.data.shares, strict=False))}
        named = [(f"eval_loss/{entry.name}", loss) for entry, loss in zip(self.data.entries, losses, strict=True)]
        return metrics | dict(named[1:] if len(self.data.shares) == 1 else named)

    def records(self) -> list[dict[str, Any]]:
        """Plain data for a checkpoint, a source each. One that is only scored has no share."""
        return [
            {
                "name": entry.name,
                "path": _path(entry),
                "digest": part.corpus.digest,
                "share": share,
                "held_out_tokens": part.held_out_tokens,
                "revision": entry.source.revision,
                "commit": part.corpus.commit,
            }
            for entry, part, share in itertools.zip_longest(self.data.entries, self.parts, map(float, self.data.shares))
        ]

    def describe(self, sequences: int) -> str:
        """A line for each source, in a run of so many sequences."""
        lines, shares = [], self.data.shares
        for index, (entry, part) in enumerate(zip(self.data.entries, self.parts, strict=True)):
            line = f"{entry.name}, {len(part.corpus.starts):,} documents, {part.corpus.size:,} tokens"
            if index < len(shares):
                line += f", {part.held_out_tokens:,} of them held out; "
                line += f"{100 * float(shares[index]):.3g}% of the mix, " if len(shares) > 1 else ""
                line += f"{float(sequences * shares[index] / part.train_count):.2f} epochs"
            lines.append(f"{'data' if index < len(shares) else 'eval_data'}: {line}")
        return "\n".join(lines)


def seen_before(before: Sequence[Record], now: Sequence[Record], same_rules: bool) -> str | None:
    """Why a run with the records `before` may have trained on text that is now held out, if it may."""
    digests = [{record["digest"] for record in records} for records in (before, now)]
    for old, new in itertools.product(before, now):
        if old["digest"] != new["digest"]:
            if old["path"] == new["path"] and old["digest"] not in digests[1] and new["digest"] not in digests[0]:
                return f"{new['path']} or its max_tokens has changed since"
        elif not same_rules:
            return "version 0.7 held out other text"
        elif (count := old["held_out_tokens"]) < new["held_out_tokens"]:
            return f"it held out only {count} tokens of {new['path']}; lower eval_tokens to that"
    return None


def whose_turn(turn: int, weights: Sequence[int]) -> tuple[int, int]:
    """The source of the run's sequence number `turn`, and how many that source has given before.

    Of any first n turns, the first half of the sources has its share of n, rounded; each half divides its own turns
    likewise. So no count is off by more than half a turn for each halving. Resumed runs depend on this exact order.
    """
    if len(weights) == 1:
        return 0, turn
    half, total = len(weights) // 2, sum(weights)
    before, after = ((2 * count * sum(weights[:half]) + total) // (2 * total) for count in (turn, turn + 1))
    if after > before:
        return whose_turn(before, weights[:half])
    index, own = whose_turn(turn - before, weights[half:])
    return half + index, own
