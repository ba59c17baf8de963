"""Where origin.py finds the choice of a tokenizer."""

from fla.cli.tokenizers import choose_tokenizer

__all__ = ["choose_tokenizer"]
