"""Perplexity and bits a byte of a language model on text. Each file is one document, scored from a fresh state."""

import argparse
import json
import math
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from fla.models.decoder import CACHE_KEY
from fla.train.text import read_documents

__all__ = ["evaluate"]


def evaluate(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, documents: Iterable[str], piece_size: int = 2048
) -> dict[str, float]:
    """Score every token of every document, `piece_size` tokens a call. The result does not depend on that size."""
    if piece_size < 1:
        raise ValueError(f"the piece size must be at least 1, not {piece_size}")
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if start is None:
        raise ValueError("the tokenizer has no bos or eos token to put before a document's first token")
    count = size = tokens = 0
    nats = 0.0
    for text in documents:
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        nats += _total_loss(model, torch.tensor([[start, *ids]]), piece_size)
        count += 1
        size += len(text.encode())
        tokens += len(ids)
    if not tokens:
        raise ValueError("there is no text to score")
    if not math.isfinite(nats):
        raise ValueError(f"the model's loss is {nats}")
    return {
        "documents": count,
        "bytes": size,
        "tokens": tokens,
        "loss": nats / tokens,
        "perplexity": math.exp(nats / tokens),
        "bits_per_byte": nats / size / math.log(2),
    }


@torch.no_grad()
def _total_loss(model: PreTrainedModel, ids: torch.Tensor, piece_size: int) -> float:
    total, cache = 0.0, None
    for start in range(0, ids.shape[1] - 1, piece_size):
        piece = ids[:, start : start + piece_size + 1].to(model.device)
        result = model(input_ids=piece[:, :-1], past_key_values=cache, use_cache=True)
        cache = getattr(result, CACHE_KEY)
        total += F.cross_entropy(result.logits[0].float(), piece[0, 1:], reduction="sum").item()
    return total


def _load_model(name: str) -> Any:
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise FileNotFoundError(f"{name} has no config.json; a run keeps its model in the subfolder final")
    try:
        return AutoModelForCausalLM.from_pretrained(name)
    except OSError as error:
        if Path(name).is_dir():
            raise
        raise FileNotFoundError(f"{name} is not a folder, and did not load as a hub name: {error}") from error


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m fla.evals.perplexity", description=__doc__, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL", help="a model folder, such as runs/kda-1/final, or a hub name")
    parser.add_argument("--data", required=True, metavar="PATH", help="a text file, a folder, or a glob in quotes")
    parser.add_argument("--piece-size", type=int, default=2048, metavar="N", help="tokens a call (default: 2048)")
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the result here, as JSON")
    args = parser.parse_args(argv)

    logging.disable_progress_bar()
    try:
        # A first pass, so that a bad file shows before the scoring starts.
        count = sum(1 for _ in read_documents(args.data))
        if args.output:
            args.output.parent.mkdir(parents=True, exist_ok=True)
        model = _load_model(args.model).to("cuda" if torch.cuda.is_available() else "cpu")
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        documents = tqdm(read_documents(args.data), total=count, unit="file", disable=None)
        result = evaluate(model, tokenizer, documents, args.piece_size)
        for name, value in result.items():
            print(f"{name:<14}{value:>14,}" if isinstance(value, int) else f"{name:<14}{value:>14.4f}")
        if args.output:
            args.output.write_text(json.dumps({"model": args.model, "data": args.data} | result, indent=2) + "\n")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
