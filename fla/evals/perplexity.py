"""Perplexity, bits a byte and loss by position of a language model. Each document is scored from a fresh state."""

import argparse
import itertools
import json
import math
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tqdm import tqdm
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from fla.models.decoder import CACHE_KEY
from fla.train.atomic import writing
from fla.train.data.encoding import encode
from fla.train.data.sources import FLAGS, Document, Source
from fla.train.flags import Parser
from fla.train.model import choose_tokenizer, saved_config
from fla.train.plot import save_plot
from fla.train.tokenizer import document_marks
from fla.utils import check_sizes

__all__ = ["evaluate"]


@torch.no_grad()
def evaluate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    documents: Iterable[str | Document],
    piece_size: int = 2048,
) -> dict[str, Any]:
    """Score every token of every document, at most `piece_size` a call. The result does not depend on that size."""
    check_sizes(piece_size=piece_size)
    start_id, count, size = document_marks(tokenizer)[0], 0, 0
    nats, tokens = np.zeros(64), np.zeros(64, np.int64)  # Entry n is for positions from 2^n to 2^(n+1) - 1.
    for piece, ids in encode(tokenizer, ([text] if isinstance(text, str) else text for text in documents)):
        if not piece.before:
            count, cache, previous, seen = count + 1, None, start_id, 0
        size += len(piece.text.encode())
        for start in range(0, len(ids), piece_size):
            row = torch.tensor([previous, *ids[start : start + piece_size].tolist()], device=model.device)
            result = model(input_ids=row[None, :-1], past_key_values=cache, use_cache=True)
            losses = F.cross_entropy(result.logits[0].float(), row[1:], reduction="none").cpu().numpy()
            octaves = np.frexp(seen + 1 + np.arange(len(losses)))[1] - 1
            nats += np.bincount(octaves, losses, len(nats))
            tokens += np.bincount(octaves, minlength=len(tokens))
            cache, previous, seen = getattr(result, CACHE_KEY), int(row[-1]), seen + len(losses)
    if not tokens.any():
        raise ValueError("there is no text to score")
    loss = float(nats.sum() / tokens.sum())
    if not math.isfinite(loss):
        raise ValueError(f"the model's loss is {loss}")
    return {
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


def _score(args: argparse.Namespace) -> dict[str, Any]:
    source = Source(**{key: getattr(args, key) for key in FLAGS})
    check_sizes(piece_size=args.piece_size, max_documents=1 if args.max_documents is None else args.max_documents)
    config, tokenizer = saved_config(args.model), choose_tokenizer(args.tokenizer, args.model)
    if max(tokenizer.get_vocab().values()) >= config.vocab_size:
        raise ValueError(f"the tokenizer has {len(tokenizer)} tokens, and the model only {config.vocab_size}")
    count = args.max_documents
    if not source.on_hub:  # A first pass, so that a bad file shows before the scoring starts.
        count = sum(sum(map(len, blocks)) > 0 for blocks in itertools.islice(source.documents(), count))
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, config=config, dtype=args.dtype)
    documents = tqdm(itertools.islice(source.documents(), count), total=count, unit=" documents", disable=None)
    return evaluate(model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer, documents, args.piece_size)


def main(argv: list[str] | None = None) -> None:
    parser = Parser("python -m fla.evals.perplexity", __doc__)
    parser.add_argument("model", metavar="MODEL", help="a model folder, such as runs/kda-1/final, or a hub name")
    for key, (metavar, meaning) in FLAGS.items():
        parser.add_argument(f"--{key}", required=key == "data", metavar=metavar, help=meaning)
    parser.add_argument("--max-documents", type=int, metavar="N", help="score only the first N")
    parser.add_argument("--tokenizer", metavar="NAME", help="for a model that has none: a folder, a hub name or bytes")
    parser.add_argument("--dtype", choices=["auto", "bfloat16", "float32"], default="auto", help="(default: as saved)")
    parser.add_argument("--piece-size", type=int, default=2048, metavar="N", help="most tokens a call (default: 2048)")
    parser.add_argument(
        "--output",
        type=Path,
        default="perplexity.json",
        metavar="FILE",
        help="the result as JSON, with its plot beside it as .png (default: perplexity.json)",
    )
    args = parser.parse_args(argv)

    logging.disable_progress_bar()
    try:
        if args.output.is_dir() or args.output.suffix == ".png":
            raise ValueError(f"--output names the JSON file, and {args.output} cannot be that")
        args.output.parent.mkdir(parents=True, exist_ok=True)
        result = _score(args)
        *totals, (_, rows) = result.items()
        for name, value in totals:
            print(f"{name:<24}{value:>14,}" if isinstance(value, int) else f"{name:<24}{value:>14.4f}")
        print(f"\n{'positions':<24}{'tokens':>14}{'loss':>10}")
        for row in rows:
            print(f"{'{first:,} to {last:,}'.format(**row):<24}{row['tokens']:>14,}{row['loss']:>10.4f}")
        with writing(args.output):
            args.output.write_text(json.dumps({"model": args.model, "data": args.data} | result, indent=2) + "\n")
        curve, plot = {row["first"]: row["loss"] for row in rows}, args.output.with_suffix(".png")
        save_plot(plot, {"loss": curve}, "position in the document", "loss (nats a token)", log_x=True)
        print(f"\nsaved: {args.output}, {plot}")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
