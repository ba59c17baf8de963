"""Calls of the layers and models. `fla` is imported late, once the worker has chosen whose it is."""

import importlib
from typing import Any

import torch
import yaml
from torch import Tensor, nn

from benchmarks import calls
from benchmarks.calls import HEAD_SIZE, Call, Shape, initial_dt_bias, normal, uniform
from benchmarks.sides import ROOT

VOCABULARY = 32000
LLAMA_MLP_WIDTH = 3200  # Makes up for the weights of the recurrent layers' gates


@torch.no_grad()
def with_common_weights(module: nn.Module) -> Any:
    """In bf16. The sides initialise in different orders, so the weights are drawn again, in the order of the names."""
    torch.manual_seed(0)
    for name, weight in sorted(module.named_parameters()):
        if name.endswith("A_log"):
            weight.copy_(uniform(len(weight), 1, 16).log())
        elif name.endswith("dt_bias"):
            weight.copy_(initial_dt_bias(len(weight)))
        elif weight.ndim > 1:  # As `nn.Linear` does. Wider weights would make the gates stronger.
            bound = weight[0].numel() ** -0.5
            weight.uniform_(-bound, bound)
        else:
            weight.fill_(0 if name.endswith("bias") else 1)
    return module.bfloat16()


def random_tokens(shape: Shape) -> Tensor:
    return torch.randint(3, VOCABULARY, (shape.batch, shape.tokens), device=calls.DEVICE)  # None of them is special.


def layer(shape: Shape, name: str, expand_k: float | None = None) -> Call:
    """`expand_k` is for the layers that have no `head_dim`."""
    keys = {"head_dim": HEAD_SIZE} if expand_k is None else {"expand_k": expand_k}
    make, width = getattr(importlib.import_module("fla.layers"), name), shape.heads * HEAD_SIZE
    with torch.device(calls.DEVICE):
        module = make(hidden_size=width, num_heads=shape.heads, expand_v=1, **keys)
    module = with_common_weights(module)
    return Call(
        lambda x: module(x)[:1], {"x": normal(shape.batch, shape.tokens, width)}, dict(module.named_parameters())
    )


def loss(shape: Shape) -> Call:
    from fla.models import KDAConfig, KDAForCausalLM

    sizes: dict[str, Any] = {"hidden_size": shape.heads * HEAD_SIZE, "num_heads": shape.heads, "vocab_size": VOCABULARY}
    with torch.device(calls.DEVICE):
        model = KDAForCausalLM(KDAConfig(**sizes, num_hidden_layers=2, fuse_linear_cross_entropy=True))
    model = with_common_weights(model).train()
    inputs = {"ids": random_tokens(shape)}
    return Call(lambda ids: (model(ids, labels=ids).loss,), inputs, dict(model.named_parameters()))


def model_settings(config: str) -> dict[str, Any]:
    return yaml.safe_load((ROOT / "configs" / f"{config}.yaml").read_text())["model"] | {"vocab_size": VOCABULARY}


def training_step(shape: Shape, make: Any, settings: dict[str, Any]) -> Call:
    """The call is the whole step, with the backward and the update."""
    with torch.device(calls.DEVICE):
        model = make(make.config_class(**settings, use_cache=False)).train()
    parameters = dict(model.named_parameters())
    optimizer = torch.optim.AdamW(parameters.values(), lr=1e-4, fused=True)

    def step(ids: Tensor) -> tuple[Tensor]:
        with torch.autocast(calls.DEVICE, torch.bfloat16):
            loss = model(ids, labels=ids).loss
        loss.backward()
        nn.utils.clip_grad_norm_(parameters.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return (loss.detach(),)

    return Call(step, {"ids": random_tokens(shape)}, parameters)


def pretrain(shape: Shape, config: str, layers: int | None = None) -> Call:
    """`layers` keeps only so many of the first layers."""
    from fla.models import GatedDeltaNetForCausalLM, KDAForCausalLM

    settings = model_settings(config)
    settings["fuse_linear_cross_entropy"] = True
    make = {"kda": KDAForCausalLM, "gated_deltanet": GatedDeltaNetForCausalLM}[settings.pop("model_type")]
    if layers:
        settings["num_hidden_layers"] = layers
        if attn := settings.get("attn"):
            attn["layers"] = [index for index in attn["layers"] if index < layers]
    return training_step(shape, make, settings)


def pretrain_llama(shape: Shape) -> Call:
    from transformers import LlamaForCausalLM

    ours = model_settings("kda-340m")
    settings = {key: ours[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers")}
    settings |= {"num_attention_heads": ours["num_heads"], "intermediate_size": LLAMA_MLP_WIDTH}
    settings |= {"max_position_embeddings": shape.tokens, "attn_implementation": "sdpa"}
    return training_step(shape, LlamaForCausalLM, settings)
