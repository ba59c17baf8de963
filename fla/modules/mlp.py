"""The SwiGLU feed-forward layer."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fla.modules.backend import IMPLS, fused, runs_kernels
from fla.modules.plain import plain, replayed
from fla.modules.projection import is_bare_linear, project
from fla.ops.inputs import Impl
from fla.utils import autocast_once, check_choice, check_flags, check_positive, check_sizes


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


@plain("impl")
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
        x = autocast_once(x)
        return replayed(self, lambda: [self._mix(x)], None, x)[0]

    def _mix(self, x: Tensor) -> Tensor:
        gate, up = project(x, [self.gate_proj, self.up_proj], self.impl)
        if not runs_kernels(self.impl, gate):
            return self.down_proj(F.silu(gate) * up)
        if gate.shape != up.shape:
            raise ValueError(f"gate_proj and up_proj must give one shape, got {gate.shape} and {up.shape}")
        if is_bare_linear(self.down_proj, up):
            return fused("then_linear", ("swiglu", None, -1), gate, up, self.down_proj.weight)[0]
        return self.down_proj(fused("swiglu", None, gate, up)[0])
