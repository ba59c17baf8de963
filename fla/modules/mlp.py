"""The SwiGLU feed-forward layer."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.modules.backend import IMPLS, fused, fused_last, kernels, runs_kernels
from fla.modules.projection import are_bare, project, snapshot_linear
from fla.modules.scaled import Scaled, are_bare_scaled, scaled_mlp
from fla.ops.inputs import Impl
from fla.runtime.modules import are_snapshots, members
from fla.runtime.replay import replayed
from fla.utils import MARKS, autocast_once, check_choice, check_flags, check_keywords, check_positive, check_sizes


def mlp_width(hidden_size: int, hidden_ratio: float | None, intermediate_size: int | None, hidden_act: str) -> int:
    """Check the MLP's options and return its inner width."""
    check_choice("hidden_act", hidden_act, ["swish"])
    if intermediate_size is None:
        ratio = 4 if hidden_ratio is None else hidden_ratio
        check_positive(hidden_ratio=ratio)
        # Two thirds, so that three matrices hold as many weights as a plain MLP's two.
        intermediate_size = 256 * math.ceil(int(hidden_size * ratio * 2 / 3) / 256)
    check_sizes(intermediate_size=intermediate_size)
    return intermediate_size


def gate_and_project(
    gate: Tensor, activation: str, x: Tensor, linear: Any, impl: Impl | str | None, owns: bool = False
) -> Tensor:
    """`linear(act(gate) * x)`, with "silu" or "sigmoid". Before a snapshot, the product is not kept.

    The backward pass may overwrite a gate and an x that the caller `owns`: no hook or other node has seen them.
    """
    if not runs_kernels(impl, gate):
        return linear((F.silu if activation == "silu" else torch.sigmoid)(gate) * x)
    if gate.shape != x.shape:
        raise ValueError(f"gate_proj and up_proj must give one shape, got {gate.shape} and {x.shape}")
    k = kernels()
    if are_bare(x, linear):
        options, shape = (activation, linear.form(), owns), (*x.shape[:-1], len(linear.weight))
        return fused_last(k.swiglu_linear_forward, k.swiglu_linear_backward, options, shape, gate, x, linear.matrices())
    return linear(fused(k.swiglu_forward, k.swiglu_backward, activation, gate, x)[0])


def gated_mlp(x: Tensor, gate_proj: Any, up_proj: Any, down_proj: Any, impl: Impl | str | None) -> Tensor:
    if type(down_proj) is Scaled and are_bare_scaled(gate_proj, up_proj, down_proj):
        return scaled_mlp(x, gate_proj, up_proj, down_proj)
    gate, up = project(x, [gate_proj, up_proj])
    return gate_and_project(gate, "silu", up, down_proj, impl, are_snapshots(gate_proj, up_proj))


replayed_gated_mlp = replayed(gated_mlp, autocast=True)


def run_mlp(x: Tensor, layers: list[Any], impl: Impl | str | None) -> Tensor:
    """`layers` are the modules gate_proj, up_proj and down_proj."""
    x = autocast_once(x)
    fusing = runs_kernels(impl, x)
    gate, up, down = map(snapshot_linear, layers) if fusing else layers
    replays = fusing and not torch.is_grad_enabled() and are_snapshots(gate, up, down)
    return (replayed_gated_mlp if replays else gated_mlp)(x, gate, up, down, impl)


class GatedMLP(nn.Module):
    """`down_proj(silu(gate_proj(x)) * up_proj(x))`. `fuse_swiglu=False` means `impl="reference"`.

    `powglu_power` has no effect.
    """

    def __init__(
        self,
        hidden_size: int,
        hidden_ratio: float | None = None,
        intermediate_size: int | None = None,
        hidden_act: str = "swish",
        fuse_swiglu: bool = True,
        powglu_power: float = 3.0,
        *,
        impl: Impl | str | None = None,
    ) -> None:
        super().__init__()
        check_choice("impl", impl, IMPLS)
        check_flags(fuse_swiglu=fuse_swiglu)
        self.hidden_size, self.impl = hidden_size, impl if fuse_swiglu else Impl.REFERENCE
        self.intermediate_size = mlp_width(hidden_size, hidden_ratio, intermediate_size, hidden_act)
        self.gate_proj = nn.Linear(hidden_size, self.intermediate_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, self.intermediate_size, bias=False)
        self.down_proj = nn.Linear(self.intermediate_size, hidden_size, bias=False)

    def forward(self, x: Tensor, **kwargs: Any) -> Tensor:
        check_keywords(kwargs, (*MARKS, "attention_mask"))  # Each token is treated alone.
        return run_mlp(x, members(self, "gate_proj", "up_proj", "down_proj"), self.impl)
