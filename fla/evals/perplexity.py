"""Perplexity, bits a byte and loss by position of causal language models. Each document starts from a fresh state."""

import argparse
import gc
import itertools
import json
import logging
import math
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tqdm import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fla.cli.atomic import writing
from fla.cli.flags import Parser, exit_on_error
from fla.data.encoding import encode
from fla.data.sources import FLAGS, Document, Source, TokenIds
from fla.data.tokenizer import document_marks
from fla.evals import models
from fla.models.contract import Driver, drive
from fla.reporting.plot import save_plot
from fla.reporting.table import format_table
from fla.utils import check_sizes

__all__ = ["evaluate"]


logger = logging.getLogger(__name__)

_TOTALS = {"documents": ",", "bytes": ",", "tokens": ",", "loss": ".4f", "perplexity": ".4f", "bits_per_byte": ".4f"}
_SIZES = ("piece_size", "context", "max_documents")
_SPAN = "{first:,} to {last:,}"


Parts = Iterable[tuple[bool, np.ndarray]]  # Whether each starts a document, and its ids


def _calls(parts: Parts, start_id: int, most: int, context: int) -> Iterator[tuple[list[int], int]]:
    """At most `most` tokens to score, after the one before them, and how many the state has seen since it was fresh."""
    row, seen = [start_id], 0
    for starts, ids in itertools.chain(parts, [(True, np.empty(0))]):
        if starts:
            if len(row) > 1:
                yield row, seen
            row, seen = [start_id], 0
        row += ids.tolist()
        while len(row) > (size := min(most, context - seen)):
            yield row[: size + 1], seen
            row, seen = row[size:], (seen + size) % context


def _losses(
    driver: Driver, parts: Parts, start_id: int, piece_size: int, context: int | None
) -> Iterator[tuple[int, np.ndarray]]:
    """The tokens' losses, a call at a time, each with the number of tokens that the state had seen."""
    driver.check_causal()
    in_pieces, limit, cache = driver.takes_pieces(), driver.limits.context, None
    if not in_pieces and (context is None or context > piece_size):
        logger.warning("%s cannot go on from a cache in pieces: only --context bounds its calls", driver.name)
    for ids, seen in _calls(parts, start_id, piece_size if in_pieces else sys.maxsize, context or sys.maxsize):
        if limit is not None and seen + len(ids) - 1 > limit:
            cause = (
                f"a document is longer than the {limit:,} positions of {driver.name}; --context {limit} keeps to them"
            )
            if driver.limits.has_table:  # On a GPU, reading past it would end the process.
                raise ValueError(cause)
            logger.warning(cause)
            limit = None
        row = torch.tensor(ids, device=driver.model.device)
        logits, cache = driver.score(row[None, :-1], cache if seen else None, in_pieces)
        pairs = zip(logits[0].split(piece_size), row[1:].split(piece_size), strict=True)
        losses = [F.cross_entropy(part.float(), targets, reduction="none") for part, targets in pairs]
        yield seen, torch.cat(losses).cpu().numpy()


@torch.no_grad()
def evaluate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    documents: Iterable[str | Document],
    piece_size: int = 2048,
    context: int | None = None,
) -> dict[str, Any]:
    """Score every token of every document. `piece_size` bounds the memory, and does not change the result.

    The state and the positions start afresh after each `context` tokens of a document. By default that is the length
    that the model's softmax layers were trained for, if it has any.
    """
    check_sizes(piece_size=piece_size, context=1 if context is None else context)
    driver, count, size = drive(model), 0, 0
    context = context or driver.limits.context
    nats, tokens = np.zeros(64), np.zeros(64, np.int64)  # Entry n is for positions from 2^n to 2^(n+1) - 1.

    def parts() -> Parts:
        nonlocal count, size
        for piece, ids in encode(tokenizer, ([text] if isinstance(text, str) else text for text in documents)):
            count, size = count + (not piece.before), size + len(piece.text.encode())
            yield not piece.before, ids

    with models.evaluating(model):
        for seen, losses in _losses(driver, parts(), document_marks(tokenizer)[0], piece_size, context):
            octaves = np.frexp(seen + 1 + np.arange(len(losses)))[1] - 1
            nats += np.bincount(octaves, losses, len(nats))
            tokens += np.bincount(octaves, minlength=len(tokens))
    if not tokens.any():
        raise ValueError("there is no text to score")
    loss = float(nats.sum() / tokens.sum())
    if not math.isfinite(loss):
        raise ValueError(f"the model's loss is {loss}")
    return ({"context": context} if context else {}) | {
        "documents": count,
        "bytes": size,
        "tokens": int(tokens.sum()),
        "loss": loss,
        "perplexity": math.exp(loss),
        "bits_per_byte": float(nats.sum()) / size / math.log(2),
        "by_position": [
            {"first": 2**n, "last": 2 ** (n + 1) - 1, "tokens": int(tokens[n]), "loss": float(nats[n] / tokens[n])}
            for n in np.flatnonzero(tokens).tolist()
        ],
    }


def _vocabularies_differ(tokenizers: dict[str, PreTrainedTokenizerBase]) -> bool:
    first, *others = (tokenizer.get_vocab() for tokenizer in tokenizers.values())
    return any(vocabulary != first for vocabulary in others)


def _only_text(document: Document) -> Document:
    for block in document:
        if isinstance(block, TokenIds):
            raise ValueError(f"{block.where}: token ids belong to one tokenizer, and the models' differ; give text")
        yield block


def _score(args: argparse.Namespace, tokenizers: dict[str, PreTrainedTokenizerBase]) -> Iterator[dict[str, Any]]:
    """Each model's result. Only one model is in memory at a time."""
    source, count = Source(**{key: getattr(args, key) for key in FLAGS}), args.max_documents
    needs_text = _vocabularies_differ(tokenizers)

    def read() -> Iterator[Document]:
        documents = itertools.islice(source.documents(), args.max_documents)
        return map(_only_text, documents) if needs_text else documents

    if not source.on_hub:  # A first pass, so that a bad file shows before the scoring starts.
        count = sum(sum(map(len, blocks)) > 0 for blocks in read())
    for name, tokenizer in tokenizers.items():
        documents = tqdm(read(), name, count, unit=" documents", disable=None)
        try:
            result = evaluate(models.load(name, args.dtype), tokenizer, documents, args.piece_size, args.context)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
        gc.collect()
        yield {"model": name, "data": args.data} | ({"split": split} if (split := source.chosen_split) else {}) | result


def _print_one(result: dict[str, Any]) -> None:
    for name, spec in _TOTALS.items():
        print(f"{name:<24}{result[name]:>14{spec}}")
    print(f"\n{'positions':<24}{'tokens':>14}{'loss':>10}")
    for row in result["by_position"]:
        print(f"{_SPAN.format(**row):<24}{row['tokens']:>14,}{row['loss']:>10.4f}")


def _print_several(results: list[dict[str, Any]]) -> None:
    totals = []
    by_position: dict[int, dict[str, str]] = {}
    for result in results:
        totals.append({"model": result["model"]} | {key: format(result[key], spec) for key, spec in _TOTALS.items()})
        for row in result["by_position"]:
            cells = by_position.setdefault(row["first"], {"positions": _SPAN.format(**row)})
            cells[result["model"]] = f"{row['loss']:.4f}"
    print(format_table(totals), format_table(list(by_position.values())), sep="\n\n")


def _report(results: list[dict[str, Any]], tokenizers: dict[str, PreTrainedTokenizerBase], output: Path) -> None:
    if is_several := len(tokenizers) > 1:
        _print_several(results)
    else:
        _print_one(results[0])
    if _vocabularies_differ(tokenizers):
        print("\nnote: the tokenizers differ, so only bits_per_byte compares these models")
    contexts = {result["model"]: result["context"] for result in results if "context" in result}
    for name, context in contexts.items():
        print(f"\ncontext: {name} starts afresh after each {context:,} tokens of a document")
    with writing(output):
        output.write_text(json.dumps(results if is_several else results[0], indent=2) + "\n")
    curves = {result["model"]: {row["first"]: row["loss"] for row in result["by_position"]} for result in results}
    x = "position in the " + ("context" if contexts else "document")
    save_plot(output.with_suffix(".png"), curves, x, "loss (nats a token)", log_x=True)
    print(f"\nsaved: {output}, {output.with_suffix('.png')}")


@exit_on_error()
def main(argv: list[str] | None = None) -> None:
    parser = Parser("python -m fla.evals.perplexity", __doc__)
    models.add_flags(parser, "perplexity.json")
    for key, (metavar, meaning) in FLAGS.items():
        parser.add_argument(f"--{key}", required=key == "data", metavar=metavar, help=meaning)
    parser.add_argument("--max-documents", type=int, metavar="N", help="score only the first N")
    meaning = (
        "start afresh after each N tokens of a document (default: the length that softmax layers were trained for)"
    )
    parser.add_argument("--context", type=int, metavar="N", help=meaning)
    args = parser.parse_intermixed_args(argv)

    check_sizes(**{key: size for key in _SIZES if (size := getattr(args, key)) is not None})
    tokenizers = models.prepare(args)
    results: list[dict[str, Any]] = []
    try:
        for result in _score(args, tokenizers):
            results.append(result)
    finally:  # One model's failure does not cost the results of those before it.
        if results:
            _report(results, tokenizers, args.output)


if __name__ == "__main__":
    main()
