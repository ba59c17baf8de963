"""The saved models that an eval scores."""

import argparse
import contextlib
from collections.abc import Iterator

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from fla.cli.flags import Parser
from fla.cli.imports import IMPORTS_FLAG, import_all
from fla.cli.tokenizers import choose_tokenizer
from fla.data.tokenizer import vocabulary_size
from fla.models.contract.loading import load_model, saved_config, with_fused_mixers


def add_flags(parser: Parser, output: str) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a folder, such as runs/kda-1/final, or a hub name")
    parser.add_argument("--tokenizer", metavar="NAME", help="for a model that has none: a folder, a hub name or bytes")
    parser.add_argument("--imports", action="append", default=[], metavar=IMPORTS_FLAG[0], help=IMPORTS_FLAG[1])
    parser.add_argument("--dtype", choices=["auto", "bfloat16", "float32"], default="auto", help="(default: as saved)")
    parser.add_argument("--piece-size", type=int, default=2048, metavar="N", help="most tokens a call (default: 2048)")
    parser.add_output(output, "the result as JSON, with its plot beside it as .png")


def prepare(args: argparse.Namespace) -> dict[str, PreTrainedTokenizerBase]:
    """Check those flags before any model is scored. Returns each model's tokenizer."""
    logging.disable_progress_bar()
    if args.output.is_dir() or args.output.suffix == ".png":
        raise ValueError(f"--output names the JSON file, and {args.output} cannot be that")
    if twice := [name for index, name in enumerate(args.models) if name in args.models[:index]]:
        raise ValueError(f"the model {twice[0]} is given twice")
    import_all(args.imports)
    tokenizers = {name: _tokenizer_of(name, args.tokenizer) for name in args.models}
    args.output.parent.mkdir(parents=True, exist_ok=True)
    return tokenizers


def _tokenizer_of(name: str, given: str | None) -> PreTrainedTokenizerBase:
    size, tokenizer = saved_config(name).get_text_config(decoder=True).vocab_size, choose_tokenizer(given, name)
    if vocabulary_size(tokenizer) > size:
        raise ValueError(f"the tokenizer has {len(tokenizer)} tokens, and {name} only {size}")
    return tokenizer


def load(name: str, dtype: str) -> PreTrainedModel:
    return with_fused_mixers(load_model(name, dtype=dtype).to("cuda" if torch.cuda.is_available() else "cpu"))


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
