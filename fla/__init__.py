"""Kimi Delta Attention and Gated DeltaNet for PyTorch and Hugging Face."""

__version__ = "0.7.0"
