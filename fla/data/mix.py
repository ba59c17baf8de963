"""A run's data: several corpora mixed by weight, and the text that is scored."""

import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from transformers import PreTrainedTokenizerBase

from fla.data.batches import Batch, Sequences, pack
from fla.data.entries import Entry
from fla.data.held_out import ByPosition, Division, Lineage, divide, untrained_part
from fla.data.order import Place
from fla.data.shards import Corpus, digest_of, load_corpus
from fla.data.sources import RULES

Record = Mapping[str, Any]  # What a checkpoint keeps of a source: see `Mix.records`.


class Data:
    """The tokens of `data` and then of `eval_data`. A run that resumes passes the rules and records that it stored.
    `lineage` is that of the model that the run began with.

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
        lineage: Lineage | None = None,
    ) -> None:
        self.entries, self.rules = [*trained, *scored], rules
        self.corpora, self.source_rules = [], [rules] * len(trained)
        for entry in trained:
            with _in_one_source("data", entry) if len(trained) > 1 else contextlib.nullcontext():
                self.corpora.append(_load(entry, tokenizer, rules, records, is_trained=True))
        weights = [Fraction(str(e.weight or corpus.size)) for e, corpus in zip(trained, self.corpora, strict=True)]
        self.shares = [weight / sum(weights) for weight in weights]
        kept = {record["path"]: record.get("rules", 2) for record in records if not record["share"]}
        for entry in scored:
            self.source_rules.append(kept.get(_path(entry), RULES))
            with _in_one_source("eval_data", entry):
                self.corpora.append(_load(entry, tokenizer, self.source_rules[-1], records, is_trained=False))
        self._check_apart()
        self.lineage = (lineage or Lineage()).settled(self.corpora)
        parts = [(corpus.digest, str(share)) for corpus, share in zip(self.corpora, self.shares, strict=False)]
        self.digest = self.corpora[0].digest if len(trained) == 1 else digest_of(parts)
        self.full_digest = digest_of([self.digest, *(corpus.digest for corpus in self.corpora)])

    def _check_apart(self) -> None:
        pairs, count = list(zip(self.entries, self.corpora, strict=True)), len(self.shares)
        for (entry, corpus), (scored, other) in itertools.product(pairs[:count], pairs[count:]):
            if (both := corpus.origins & other.origins) or corpus.digest == other.digest:
                cause = f"{entry.name} in data " + (f"also reads {min(map(str, both))}" if both else "is the same text")
                raise ValueError(f"eval_data: {scored.name} is not held out, since {cause}")


def _load(
    entry: Entry, tokenizer: PreTrainedTokenizerBase, rules: int, records: Sequence[Record], is_trained: bool
) -> Corpus:
    """A hub dataset stays at the commit that the run recorded, unless the config now names another revision."""
    source = entry.source
    own = [record for record in records if record["commit"] and record["path"] == _path(entry)]
    own = [record for record in own if record["revision"] == source.revision] or ([] if source.revision else own)
    revision = own[0]["commit"] if own else source.revision
    source = dataclasses.replace(source, revision=revision, rules=rules, is_trained=is_trained)
    return load_corpus(source, tokenizer, entry.max_tokens, records[0]["digest"] if records else None)


def _path(entry: Entry) -> str:
    return os.path.normpath(str(entry.source))


@contextlib.contextmanager
def _in_one_source(key: str, entry: Entry) -> Iterator[None]:
    """The readers advise flags, which hold for all of `data` and for nothing else."""
    try:
        yield
    except ValueError as error:
        option = next((name for name in ("column", "encoding", "split") if f"--{name}" in str(error)), None)
        advice = f". For one source of {key}, that is written {{path: {entry.path}, {option}: ...}}" if option else ""
        raise ValueError(f"{key}: {error}{advice}") from error


class Mix:
    """The sequences of all sources under one numbering: with n sources, sequence k of source i is number k n + i.

    `place` is where earlier runs have left the model's data.
    """

    def __init__(self, data: Data, length: int, eval_tokens: int, place: Place | None = None) -> None:
        self.data, self._place, count = data, place or Place(), len(data.shares)
        whole = math.lcm(*(share.denominator for share in data.shares))
        self._weights = [int(share * whole) for share in data.shares]
        self._before = taken_by(self._place.turn, self._weights)
        trained = data.corpora[:count]
        for entry, corpus in zip(data.entries, trained, strict=False):
            if corpus.size < 2 * length:
                raise ValueError(
                    f"{entry.name}: the data has {corpus.size} tokens, and one training and one held-out sequence need "
                    f"{2 * length}; give more text or a smaller seq_len"
                )
        if data.rules > 2:
            divisions, self.lineage = divide(trained, eval_tokens, data.lineage)
        else:
            spans = map(ByPosition(data.rules, eval_tokens, length).spans, trained)
            divisions = [Division(own, own) for own in spans]
        for corpus in data.corpora[count:]:
            everything = [(0, corpus.size)]
            scored = untrained_part(corpus, trained, data.lineage, self.lineage) if data.rules > 2 else everything
            divisions.append(Division(scored, everything))
        self.parts = [
            Sequences(corpus, length, own, self._place.phases.get(corpus.digest, ()))
            for corpus, own in zip(data.corpora, divisions, strict=True)
        ]
        for index, (entry, part) in enumerate(zip(data.entries, self.parts, strict=True)):
            if index < count and not part.train_count:
                raise ValueError(f"data: all of {entry.name} is text that another source or an earlier phase holds out")
            if index >= count and not part.held_out:
                raise ValueError(f"eval_data: {entry.name} is not held out: this run or an earlier phase trains on it")

    def of_step(self, step: int, batch_size: int, seed: int) -> list[int]:
        """The sequences of a step, counted from 1, over all processes. Nothing depends on earlier calls."""
        first, parts = self._place.turn + (step - 1) * batch_size, self.parts
        turns = (whose_turn(turn, self._weights) for turn in range(first, first + batch_size))
        return [parts[index].drawn(turn - self._before[index], seed) * len(parts) + index for index, turn in turns]

    def place_after(self, sequences: int, seed: int) -> Place:
        counts = zip(self.parts, taken_by(self._place.turn + sequences, self._weights), self._before, strict=False)
        taken = {part.corpus.digest: count - before for part, count, before in counts}
        return self._place.after(taken, self.parts[0].length, seed)

    def pack(self, numbers: Sequence[int]) -> Batch:
        places = (divmod(number, len(self.parts)) for number in numbers)
        return pack((self.parts[index], number) for number, index in places)

    def evaluate(self, mean_loss: Callable[[list[int], int], float]) -> dict[str, float]:
        """The held-out metrics. `mean_loss` is given a source's sequences and their number of tokens.

        A source that holds out nothing has no loss, and then the mix has no `eval_loss`.
        """
        losses = {
            index: mean_loss([number * len(self.parts) + index for number in part.held_out], part.held_out_tokens)
            for index, part in enumerate(self.parts)
            if part.held_out
        }
        shares, metrics = self.data.shares, {}
        if all(index in losses for index in range(len(shares))):
            metrics["eval_loss"] = sum(losses[index] * float(share) for index, share in enumerate(shares))
        named = [index for index in losses if index or len(shares) > 1]
        return metrics | {f"eval_loss/{self.data.entries[index].name}": losses[index] for index in named}

    def records(self) -> list[dict[str, Any]]:
        """Plain data for a checkpoint, a source each. One that is only scored has no share.

        The first also has the lineage of the model that the run began with, and that of its own.
        """
        data = self.data
        records = [
            {
                "name": entry.name,
                "path": _path(entry),
                "digest": part.corpus.digest,
                "share": share,
                "held_out_tokens": part.held_out_tokens,
                "held_out_digest": digest_of(part.division),
                "revision": entry.source.revision,
                "commit": part.corpus.commit,
                "rules": rules,
            }
            for entry, part, rules, share in itertools.zip_longest(
                data.entries, self.parts, data.source_rules, map(float, data.shares)
            )
        ]
        if data.rules > 2:
            records[0] |= {"lineage_before": data.lineage.record(), "lineage": self.lineage.record()}
        return records

    def describe(self, sequences: int) -> str:
        """A line for each source, in a run of so many sequences."""
        lines, shares = [], self.data.shares
        for index, (entry, part) in enumerate(zip(self.data.entries, self.parts, strict=True)):
            line = f"{entry.name}, {len(part.corpus.starts):,} documents, {part.corpus.size:,} tokens"
            if index < len(shares):
                line += f", {part.held_out_tokens:,} of them held out; "
                line += f"{100 * float(shares[index]):.3g}% of the mix, " if len(shares) > 1 else ""
                line += f"{float(sequences * shares[index] / part.train_count):.2f} epochs"
                line += "" if part.held_out else f"; no held-out loss, since {self._why_unscored(part.corpus)}"
            elif left_out := part.corpus.size - part.held_out_tokens:
                line += f", of which {left_out:,} are not scored, since the model is trained on the same text"
            lines.append(f"{'data' if index < len(shares) else 'eval_data'}: {line}")
        return "\n".join(lines)

    def _why_unscored(self, corpus: Corpus) -> str:
        before = self.data.lineage
        if corpus.digest in before.positions:
            cause = "the first phase trained on a copy of all that it held out"
        elif not before.has_keys:
            cause = "an earlier phase may have trained on any of it, and its record (from before 0.9) cannot tell"
        elif not before.is_unseen(corpus.passages[0]).all():
            cause = "an earlier phase may have trained on any of it"
        else:
            cause = "it has too little different text"
        return f"{cause} (eval_data can name text to score)"


def whose_turn(turn: int, weights: Sequence[int]) -> tuple[int, int]:
    """The source of the run's sequence number `turn`, and how many that source has given before.

    Of any first n turns, the first half of the sources has its share of n, rounded; each half divides its own turns
    likewise. So no count is off by more than half a turn for each halving. Resumed runs depend on this exact order.
    """
    if len(weights) == 1:
        return 0, turn
    half, before, after = len(weights) // 2, _to_first_half(turn, weights), _to_first_half(turn + 1, weights)
    if after > before:
        return whose_turn(before, weights[:half])
    index, own = whose_turn(turn - before, weights[half:])
    return half + index, own


def taken_by(turns: int, weights: Sequence[int | Fraction]) -> list[int]:
    """How many of the first turns each source has had."""
    if len(weights) == 1:
        return [turns]
    half, first = len(weights) // 2, _to_first_half(turns, weights)
    return taken_by(first, weights[:half]) + taken_by(turns - first, weights[half:])


def _to_first_half(turns: int, weights: Sequence[int | Fraction]) -> int:
    return (2 * turns * sum(weights[: len(weights) // 2]) + sum(weights)) // (2 * sum(weights))
