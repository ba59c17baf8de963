"""The case for the kernels that write FP8, and the scaled matmuls that read it."""

from functools import partial

import torch
from torch import Tensor, nn

from fla.check.trial import NO_KERNELS, Results, Trial, differentiate
from fla.modules.fp8 import Fp8, why_no_fp8
from fla.modules.mlp import run_mlp
from fla.modules.norms import Norm, normalize_and_project
from fla.modules.projection import snapshot_linear

TOKENS, HEADS, HEAD, INNER = 330, 4, 128, 720
BOUND = 0.15  # Rounding to e4m3 is off by 0.026 and to e5m2 by 0.053. A gradient here passes about ten roundings.
SHAPES = {"o_proj": (HEADS * HEAD,) * 2, "gate_proj": (INNER, HEADS * HEAD), "up_proj": (INNER, HEADS * HEAD)}
SHAPES["down_proj"] = HEADS * HEAD, INNER


class Block(nn.ModuleDict):
    def forward(self, x: Tensor, gate: Tensor, impl: str) -> Tensor:
        output, *mlp = self.values()
        y = normalize_and_project(Norm(None, None, HEAD, 1e-5, "sigmoid", impl), x, gate, snapshot_linear(output))
        return run_mlp(y, mlp, impl)


class Fp8Layers:
    def __str__(self) -> str:
        return "FP8: a gated norm, its output projection and an MLP"

    def obstacle(self, device: torch.device, impl: str) -> str | None:
        return why_no_fp8(device) if impl == "fused" else NO_KERNELS

    def trial(self, device: torch.device, impl: str) -> Trial:
        generator = torch.Generator().manual_seed(0)

        def normal(*size: int) -> Tensor:
            return torch.randn(size, generator=generator).to(device, torch.bfloat16)

        given = {name: normal(*shape) / shape[1] ** 0.5 for name, shape in SHAPES.items()}
        given |= {"x": normal(1, TOKENS, HEADS, HEAD), "gate": normal(1, TOKENS, HEADS, HEAD)}
        block = Block({name: nn.Linear(*shape[::-1], bias=False, device="meta") for name, shape in SHAPES.items()})
        fp8, dy = Fp8([block], device, weights_are_whole=False), normal(1, TOKENS, HEADS * HEAD)

        def call(impl: str, x: Tensor, gate: Tensor, **weights: Tensor) -> Tensor:
            return torch.func.functional_call(
                block, {f"{name}.weight": w for name, w in weights.items()}, (x, gate, impl)
            )

        def run() -> Results:
            with fp8.training_pass(weights_changed=False):
                return differentiate(partial(call, impl), given, ["y"], [dy])

        expect = partial(differentiate, partial(call, "reference"), given, ["y"], [dy], widen=True)
        return Trial(run, expect, lambda _: BOUND, calls=4)  # The first measures, so the fourth is replayed.
