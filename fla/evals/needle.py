"""Whether causal language models find a pass key in a long text, by the text's length and the key's depth in it."""

import argparse
import gc
import itertools
import json
import logging
import math
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from tqdm import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fla.cli.atomic import writing
from fla.cli.flags import Parser, exit_on_error
from fla.data.sources import FLAGS, Source, TokenIds
from fla.data.tokenizer import document_marks
from fla.evals import models
from fla.models.contract import Driver, drive
from fla.reporting.plot import save_heatmaps
from fla.reporting.table import format_table
from fla.utils import check_sizes

__all__ = ["evaluate"]

logger = logging.getLogger(__name__)

FILLER = " The river runs to the sea. The wind moves the trees. A bird sings. The road is long. Night follows day."
NEEDLE = " The pass key is {key}. Note that the pass key is {key}."
QUESTION = " Now give the pass key. The pass key is"
LENGTHS, DEPTHS, SAMPLES = (512, 1024, 2048, 4096, 8192), (0.0, 0.25, 0.5, 0.75, 1.0), 10

_SENTENCE = re.compile(r".{1,200}?(?:[.!?](?=\s)|\n)|.{1,200}(?=\s|$)|.{1,200}", re.DOTALL)


class _Prompts:
    """Each is one document: the start token, sentences with the needle among them, the question and the key."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, texts: Iterable[str], enough: int) -> None:
        self._tokenizer, self._sentences, size = tokenizer, [], 0
        for match in itertools.chain.from_iterable(map(_SENTENCE.finditer, texts)):
            self._sentences.append(ids := self._encode(match[0]))
            if (size := size + len(ids)) >= enough:
                break
        if not size:
            raise ValueError("there is no text to hide the key in")

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    def build(self, length: int, depth: float, seed: str) -> tuple[list[int], int]:
        """The ids, and how many of the last ones are the answer. A seed has the same key and text in every cell."""
        draw = random.Random(seed)
        key, index = draw.randrange(10_000, 100_000), draw.randrange(len(self._sentences))
        needle, question, ending = map(self._encode, (NEEDLE.format(key=key), QUESTION, f"{QUESTION} {key}"))
        if (room := length - 1 - len(needle) - len(ending)) < 0:
            raise ValueError(f"a length of {length} is too short: the needle and the question take {length - room}")
        chosen: list[list[int]] = []
        distances = [0]  # From the question backwards, so that only the first sentence is cut.
        while distances[-1] < room:
            chosen.append(self._sentences[(index - len(chosen)) % len(self._sentences)][distances[-1] - room :])
            distances.append(distances[-1] + len(chosen[-1]))
        chosen.insert(min(range(len(distances)), key=lambda n: abs(distances[n] - (1 - depth) * room)), needle)
        ids = [document_marks(self._tokenizer)[0], *itertools.chain.from_iterable(reversed(chosen)), *ending]
        return ids, len(ending) - len(question)


def _answer(driver: Driver, ids: list[int], size: int, piece_size: int | None) -> tuple[bool, float]:
    """Whether greedy decoding gives the last `size` tokens, and their loss together."""
    row, cache = torch.tensor([ids], device=driver.model.device), None
    last: list[torch.Tensor] = []
    for piece in row[:, :-1].split(piece_size or len(ids), dim=1):
        logits, cache = driver.score(piece, cache, piece_size is not None)
        last = [*last[-size:], logits[0, -size:].to(torch.float32, copy=True)]
    logits, key = torch.cat(last)[-size:], row[0, -size:]
    if not math.isfinite(loss := F.cross_entropy(logits, key, reduction="sum").item()):
        raise ValueError(f"the model's loss is {loss} at a length of {len(ids):,}")
    return torch.equal(logits.argmax(-1), key), loss


def _check(lengths: Sequence[int], depths: Sequence[float], samples: int, piece_size: int) -> None:
    check_sizes(length=min(lengths, default=0), samples=samples, piece_size=piece_size)
    if not depths or not all(0 <= depth <= 1 for depth in depths):
        raise ValueError(f"depths must be from 0 (the start) to 1 (just before the question), not {list(depths)}")


@torch.no_grad()
def evaluate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    lengths: Sequence[int] = LENGTHS,
    depths: Sequence[float] = DEPTHS,
    samples: int = SAMPLES,
    haystack: str | Iterable[str] = FILLER,
    seed: int = 0,
    piece_size: int = 2048,
) -> list[dict[str, Any]]:
    """For each length and depth: the share of keys that the model finds, and its mean loss on a whole key.

    Lengths past the end of a table of positions are left out. `piece_size` bounds the memory, and changes no result.
    """
    _check(lengths, depths, samples, piece_size)
    driver, lengths = drive(model), sorted(set(lengths))
    if (limit := driver.limits.context) and lengths[-1] > limit:
        if driver.limits.has_table and not (lengths := [length for length in lengths if length <= limit]):
            raise ValueError(f"every length is past the model's {limit:,} positions")
        outcome = "are left out" if driver.limits.has_table else "test how far it extrapolates"
        logger.warning("%s has %d positions, so greater lengths %s", driver.name, limit, outcome)
    prompts, cells = (
        _Prompts(tokenizer, [haystack] if isinstance(haystack, str) else haystack, samples * lengths[-1]),
        [],
    )
    with models.evaluating(model):
        driver.check_causal()
        most = piece_size if driver.takes_pieces() else None
        for length, depth in tqdm(list(itertools.product(lengths, sorted(set(depths)))), driver.name, disable=None):
            answers = (_answer(driver, *prompts.build(length, depth, f"{seed} {n}"), most) for n in range(samples))
            accuracy, loss = map(fmean, zip(*answers, strict=True))
            cells.append({"length": length, "depth": depth, "accuracy": accuracy, "loss": loss})
    return cells


def _read(args: argparse.Namespace) -> Iterator[str]:
    for document in Source(**{key: getattr(args, key) for key in FLAGS}).documents():
        for block in document:
            if isinstance(block, TokenIds):
                raise ValueError(f"{block.where}: the key is hidden between sentences, so give text, not token ids")
            yield block
        yield "\n"


def _report(results: list[dict[str, Any]], output: Path) -> None:
    maps = {}
    for result in results:
        rows: dict[str, dict[str, Any]] = {}
        for cell in result["cells"]:
            rows.setdefault(f"{100 * cell['depth']:g}%", {})[f"{cell['length']:,}"] = cell
        text = "{accuracy:.0%} ({loss:.1f})"
        table = [{"depth": y} | {x: text.format(**cell) for x, cell in row.items()} for y, row in rows.items()]
        print(f"{result['model']}: keys found (nats a key), by length\n\n{format_table(table)}\n")
        maps[result["model"]] = {y: {x: cell["accuracy"] for x, cell in row.items()} for y, row in rows.items()}
    with writing(output):
        output.write_text(json.dumps(results, indent=2) + "\n")
    save_heatmaps(output.with_suffix(".png"), maps, "length (tokens)", "depth of the key", "keys found")
    print(f"saved: {output}, {output.with_suffix('.png')}")


@exit_on_error((ValueError, OSError, torch.OutOfMemoryError))
def main(argv: list[str] | None = None) -> None:
    parser = Parser("python -m fla.evals.needle", __doc__)
    models.add_flags(parser, "needle.json")
    default = " (default: %(default)s)"
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS, metavar="N", help="in tokens" + default)
    parser.add_argument("--depths", type=float, nargs="+", default=DEPTHS, metavar="X", help="0 is the start" + default)
    parser.add_argument("--samples", type=int, default=SAMPLES, metavar="N", help="keys for each cell" + default)
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="draws the keys and their texts" + default)
    group = parser.add_argument_group("the text to hide the key in (default: five sentences, repeated)")
    for key, (metavar, meaning) in FLAGS.items():
        group.add_argument(f"--{key}", metavar=metavar, help=meaning)
    args = parser.parse_intermixed_args(argv)

    _check(args.lengths, args.depths, args.samples, args.piece_size)
    if args.data is None and (given := [key for key in FLAGS if getattr(args, key) is not None]):
        raise ValueError(f"--{given[0]} belongs to --data, which is not given")
    settings = {key: getattr(args, key) for key in ("lengths", "depths", "samples", "seed", "piece_size")}
    results: list[dict[str, Any]] = []
    try:
        for name, tokenizer in models.prepare(args).items():
            haystack = FILLER if args.data is None else _read(args)
            cells = evaluate(models.load(name, args.dtype), tokenizer, haystack=haystack, **settings)
            results.append(
                {"model": name, "data": args.data, "samples": args.samples, "seed": args.seed, "cells": cells}
            )
            gc.collect()
    finally:  # One model's failure does not cost the results of those before it.
        if results:
            _report(results, args.output)


if __name__ == "__main__":
    main()
