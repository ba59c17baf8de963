"""The optimizer and its learning rate schedule."""

import math

import torch

from fla.train.config import TrainConfig


def build_optimizer(model: torch.nn.Module, config: TrainConfig) -> torch.optim.AdamW:
    """AdamW that decays weight matrices and filters only: A_log, dt_bias, norms and biases are all vectors."""
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=config.learning_rate, betas=(config.adam_beta1, config.adam_beta2), fused=True)


def learning_rate_at(step: int, warmup: int, config: TrainConfig) -> float:
    """The rate of a step, counted from 1: a linear warm-up, then a cosine, or a plateau and a linear decay."""
    if step <= warmup:
        return config.learning_rate * step / warmup
    if config.schedule == "cosine":
        height = (1 + math.cos(math.pi * (step - warmup) / (config.steps - warmup))) / 2
    else:
        decay = min(config.steps // 5 if config.decay_steps is None else config.decay_steps, config.steps - warmup)
        height = min(1, (config.steps - step) / decay) if decay else 1
    return config.learning_rate * (config.final_lr_fraction + (1 - config.final_lr_fraction) * height)
