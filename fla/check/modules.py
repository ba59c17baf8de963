"""The case for the kernels around the recurrence. It needs no model, so it runs beside an old transformers too."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fla.check.trial import NO_KERNELS, Results, Trial, differentiate
from fla.modules import FusedLinearCrossEntropyLoss
from fla.modules.backend import kernels
from fla.modules.convolution import causal_conv1d
from fla.modules.embedding import embed
from fla.modules.mlp import gate_and_project
from fla.modules.norms import rms_norm_gated
from fla.modules.rotary import rotary_tables, rotate
from fla.ops.kda.gate import fused_kda_gate

TOKENS, WIDTH, WORDS = 330, 512, 5003
TOP_K, TOP_P = 50, 0.9
BOUND = 0.01  # Each result has been rounded to bfloat16 once or twice, for an error of 0.002 each time.

Part = tuple[Callable, dict[str, Any], dict[str, Tensor]]  # A function, its arguments, and its results' gradients


class Modules:
    def __str__(self) -> str:
        return "Modules: convolution, norm, SwiGLU, rotary, KDA's gate, embedding, loss, top-k and top-p, bfloat16"

    def obstacle(self, device: torch.device, impl: str) -> str | None:
        return None if impl == "fused" else NO_KERNELS

    def trial(self, device: torch.device, impl: str) -> Trial:
        parts = draw(device)
        scores = 3 * torch.randn(4, WORDS, generator=torch.Generator().manual_seed(0)).to(device)

        def results(impl: str, widen: bool) -> Results:
            found: Results = {}
            for title, (function, x, upstream) in parts.items():
                ys = differentiate(partial(function, impl=impl), x, list(upstream), list(upstream.values()), widen)
                found |= {f"{title} {name}": y for name, y in ys.items()}
            kept = truncate(scores.double()) if widen else kernels().truncate(scores, TOP_K, TOP_P)
            return found | {"tokens kept": kept.nan_to_num(torch.nan, neginf=0)}

        return Trial(partial(results, impl, False), partial(results, "reference", True), lambda _: BOUND)


def truncate(scores: Tensor) -> Tensor:
    top, tokens = scores.topk(TOP_K)
    mass_before = top.softmax(1).cumsum(1) - top.softmax(1)
    return torch.full_like(scores, -torch.inf).scatter(1, tokens, top.where(mass_before < TOP_P, -torch.inf))


def draw(device: torch.device) -> dict[str, Part]:
    generator = torch.Generator().manual_seed(0)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(device, torch.bfloat16)

    x, gate, dy = (normal(1, TOKENS, WIDTH) for _ in range(3))
    q, k, dq, dk = (normal(1, TOKENS, 4, 128) for _ in range(4))
    words, ids = normal(WORDS, WIDTH) / WIDTH**0.5, torch.randint(WORDS, (1, TOKENS), generator=generator).to(device)
    ids[:, ::3] = 7  # The embedding's backward must sum over a repeated token.
    offsets = torch.tensor([0, 37, TOKENS], dtype=torch.int32, device=device)
    cos, sin = rotary_tables(torch.arange(TOKENS, device=device)[None], 64, 10000.0, q)

    def look_up(weight: torch.nn.Parameter, impl: str) -> Tensor:
        table = torch.nn.Embedding(WORDS, WIDTH, device="meta")
        table.weight = weight
        return embed(table, ids, impl)

    return {
        "convolution": (
            lambda **x: causal_conv1d(**x, activation="silu", cu_seqlens=offsets)[0],
            {"x": x, "weight": normal(WIDTH, 4) / 2},
            {"y": dy},
        ),
        "norm": (partial(rms_norm_gated, bias=None), {"x": q, "g": k, "weight": normal(128)}, {"y": dq}),
        "SwiGLU": (partial(gate_and_project, activation="silu", linear=lambda y: y), {"gate": gate, "x": x}, {"y": dy}),
        "rotary": (partial(rotate, cos=cos, sin=sin), {"q": q, "k": k}, {"q": dq, "k": dk}),
        "gate": (fused_kda_gate, {"g": q, "A_log": normal(4).float(), "dt_bias": normal(4 * 128).float()}, {"y": dq}),
        "embedding": (look_up, {"weight": words}, {"y": dy}),
        "loss": (
            lambda x, weight, impl: FusedLinearCrossEntropyLoss(impl=impl)(x, ids, weight),
            {"x": x, "weight": words},
            {"y": torch.tensor(0.25, device=device)},
        ),
    }
