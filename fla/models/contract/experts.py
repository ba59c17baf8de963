"""Finds a model's layers of routed experts."""

from typing import Any, NamedTuple

from torch import Tensor, nn

_BIASES = ("e_score_correction_bias", "expert_bias")


class Routed(NamedTuple):
    experts: nn.Module  # Its second argument holds the experts that each token chose.
    size: int
    bias: Tensor | None  # What the router adds to its scores to choose, in families that are balanced that way


def routed_layers(model: Any) -> list[Routed]:
    layers = []
    for module in model.modules():
        experts = getattr(module, "experts", None)
        if isinstance(experts, nn.Module) and (stacked := [p for p in experts.parameters(False) if p.ndim == 3]):
            tensors = (*module.named_buffers(), *module.named_parameters())
            bias = next((x for name, x in tensors if name.endswith(_BIASES) and not x.requires_grad), None)
            layers.append(Routed(experts, len(stacked[0]) if bias is None else bias.numel(), bias))
    return layers


def needs_aux_loss(model: Any) -> bool:
    """Whether it has experts, and no bias to balance them with. A config may make every layer dense."""
    has_experts = any(name.endswith(("experts", "router")) for name, _ in model.named_modules())
    return has_experts and all(layer.bias is None for layer in routed_layers(model))
