"""The optimizers and their learning rate schedule."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fla.train.config import TrainConfig
from fla.train.matrices import ends_of
from fla.train.sharding import whole


class Optimizers:
    """AdamW and, if the config says so, Muon for the matrices between the embeddings and the head.

    Only matrices and filters decay. Some models give A_log or their biases further axes.
    """

    def __init__(self, model: Any, config: TrainConfig) -> None:
        self._names = {p: name for name, p in model.named_parameters() if p.requires_grad}
        decaying = {p for p, name in self._names.items() if p.ndim > 1 and not name.endswith(("A_log", "bias"))}
        hidden: list[Tensor] = []
        if config.optimizer == "muon":
            outer = ends_of(model)
            hidden = [p for p in self._names if p.ndim == 2 and p in decaying and p not in outer]
        self._hidden, self._max_norm, taken = hidden, config.max_grad_norm, set(hidden)
        rest, rate, decay = [p for p in self._names if p not in taken], config.learning_rate, config.weight_decay
        groups = [
            {"params": [p for p in rest if p in decaying], "weight_decay": decay},
            {"params": [p for p in rest if p not in decaying], "weight_decay": 0.0},
        ]
        self.adamw = torch.optim.AdamW(groups, lr=rate, betas=(config.adam_beta1, config.adam_beta2), fused=True)
        self._all: list[torch.optim.Optimizer] = [self.adamw]
        # The moments exist from the start, so that a checkpoint has those of a weight that no token has reached.
        for p in rest:
            count = torch.zeros((), dtype=torch.float32, device=p.device)
            self.adamw.state[p] = {"step": count, "exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
        if hidden:
            # Scaled to the size of AdamW's updates, so that one rate and one decay serve both.
            self._all.append(muon := torch.optim.Muon(hidden, rate, decay, adjust_lr_fn="match_rms_adamw"))
            muon.state.update({p: {"momentum_buffer": torch.zeros_like(p)} for p in hidden})

    def moments(self) -> dict[str, dict[str, Tensor]]:
        """By their kind, and then by their parameter's name."""
        found: dict[str, dict[str, Tensor]] = {}
        for optimizer in self._all:
            for parameter, state in optimizer.state.items():
                for kind in sorted(state.keys() - {"step"}):
                    found.setdefault(kind, {})[self._names[parameter]] = state[kind]
        return found

    def set_steps_done(self, count: int) -> None:
        for state in self.adamw.state.values():
            state["step"].fill_(count)

    def step(self, learning_rate: float) -> Tensor:
        """Returns the gradients' norm, before they are clipped."""
        norm = whole(nn.utils.get_total_norm([p.grad for p in self._names if p.grad is not None]))
        if self._max_norm is not None:
            # As for a GradScaler, the fused AdamW divides by this as it reads, which spares a pass over the gradients.
            self.adamw.grad_scale = scale = ((norm + 1e-6) / self._max_norm).clamp(min=1)  # type: ignore[attr-defined]
            for grad in (p.grad for p in self._hidden if p.grad is not None):
                grad /= scale
        for parameter, state in self.adamw.state.items():
            if parameter.grad is None:  # A checkpoint has one count for all.
                state["step"] += 1
        for optimizer in self._all:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
            optimizer.step()
            optimizer.zero_grad()
        return norm


def learning_rate_at(step: int, warmup: int, config: TrainConfig) -> float:
    """The rate of a step, counted from 1: a linear warm-up, then a cosine, or a plateau and a linear decay."""
    if step <= warmup:
        return config.learning_rate * step / warmup
    if config.schedule == "cosine":
        height = (1 + math.cos(math.pi * (step - warmup) / (config.steps - warmup))) / 2
    else:
        decay = min(config.wsd_decay_steps, config.steps - warmup)
        height = min(1, (config.steps - step) / decay) if decay else 1
    return config.learning_rate * (config.final_lr_fraction + (1 - config.final_lr_fraction) * height)
