"""Whole calls of `generate`, with a KDA model or with Qwen3.5, which is patched or on the stack."""

import itertools
from typing import Any

import torch
from torch import Tensor

from benchmarks import calls, finetuning, models
from benchmarks.calls import HEAD_SIZE, Call, Shape

KDA = {"hidden_size": 2048, "num_hidden_layers": 24, "intermediate_size": 5888}
WARM_UP, FEW_TOKENS, NEW_TOKENS, REPEATS = 4, 8, 128, 2
TOP_K, TOP_P = 20, 0.95


def kda(shape: Shape, layers: int | None) -> Any:
    from transformers import AutoModelForCausalLM

    from fla.models import KDAConfig

    settings: dict[str, Any] = KDA | ({"num_hidden_layers": layers} if layers else {})
    with torch.device(calls.DEVICE):
        config = KDAConfig(**settings, num_heads=shape.heads, vocab_size=models.VOCABULARY)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def token_bytes(shape: Shape, model: Any) -> int:
    """The average new token reads the weights, keys and values, and reads and writes the float32 states."""
    config, head = model.config, model.get_output_embeddings().weight
    table = model.get_input_embeddings().weight
    weights = sum(x.nbytes for x in model.parameters() if x is head or x is not table)
    attending = 0 if config.model_type == "kda" else config.layer_types.count("full_attention")
    states = 2 * 4 * (config.num_hidden_layers - attending) * shape.value_heads * HEAD_SIZE**2
    width = attending and attending * config.num_key_value_heads * config.head_dim
    return weights + shape.batch * (states + 2 * head.itemsize * width * (shape.tokens + NEW_TOKENS // 2))


def job(shape: Shape, qwen: str = "", sampled: bool = False, stack: bool = False, layers: int | None = None) -> Call:
    """`qwen` is that model's size. The call returns the sequences and the bytes that a new token has to move."""
    model = (finetuning.qwen(shape, qwen, stack, layers) if qwen else kda(shape, layers)).eval()
    options = {"pad_token_id": 0, "do_sample": sampled} | ({"top_k": TOP_K, "top_p": TOP_P} if sampled else {})
    # The lengths stay below the shape's, a multiple of 16, for which Triton would compile other kernels.
    lengths, traffic = itertools.count(shape.tokens - 2 * REPEATS - 1), token_bytes(shape, model)

    def generate(new: int = WARM_UP) -> tuple[Tensor, int]:
        ids = models.random_tokens(shape._replace(tokens=next(lengths)))
        mask = torch.ones_like(ids).triu()  # Each row has one more token of padding than the row before.
        return model.generate(ids, attention_mask=mask, min_new_tokens=new, max_new_tokens=new, **options), traffic

    return Call(generate, {})
