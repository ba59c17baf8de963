"""The ops' cases: the shapes of released models, and as few others as reach every rule and kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fla import ops
from fla.check.trial import CALLS, NO_KERNELS, Results, Trial, differentiate
from fla.ops.backend import fused_at_once

CHUNKED: dict[str, Callable] = {
    "kda": ops.chunk_kda,
    "gdn": ops.chunk_gdn,
    "gla": ops.chunk_simple_gla,
    "channel_gla": ops.chunk_gla,
    "gdn2": ops.chunk_gdn2,
    "delta": ops.chunk_delta_rule,
    "product": ops.chunk_gated_delta_product,
}
RECURRENT: dict[str, Callable] = {
    "kda": ops.fused_recurrent_kda,
    "gdn": ops.fused_recurrent_gdn,
    "gla": ops.fused_recurrent_simple_gla,
    "channel_gla": lambda g, **x: ops.fused_recurrent_gla(gk=g, **x),
    "gdn2": ops.fused_recurrent_gdn2,
    "delta": ops.fused_recurrent_delta_rule,
    "product": ops.fused_recurrent_gated_delta_product,
}
NAMES = {"kda": "KDA", "gdn": "GDN", "gla": "simple GLA", "channel_gla": "GLA", "gdn2": "GDN-2"}
NAMES |= {"delta": "DeltaNet", "product": "DeltaProduct"}  # These two run as GDN does.
OFFSETS, SPLIT_SIZE = (0, 37, 330), 128  # Several chunks, and short ones
# With 32 heads, each of an H100's multiprocessors takes 25 chunks. The second document is longer than two such shares.
LONG_OFFSETS = (0, 37, 3700, 4700, 6400)
LONG_PARTS = 8  # The reference takes a long row's heads in so many parts, to save memory.
HEADS_AXES = {"initial_state": 1, "state": 1, "A_log": 0, "dt_bias": 0}  # In the other tensors it is 2.

# The relative L2 errors that docs/ops.md allows in bfloat16, and each dtype's share of them
BOUNDS = dict.fromkeys(("o", "state", "recurrent o", "recurrent state"), 0.005)
BOUNDS |= dict.fromkeys(("dq", "dk", "dv", "dinitial_state"), 0.008)
BOUNDS |= dict.fromkeys(("dg", "dbeta", "db", "dw", "dA_log", "ddt_bias"), 0.02)
SHARES = {torch.bfloat16: 1, torch.float16: 0.4}


class Shape(NamedTuple):
    title: str
    rule: str
    key_heads: int
    value_heads: int
    K: int
    V: int
    packed: bool = False  # Packed and split. That takes more kernels, so few shapes have it.
    long: bool = False  # One packed row that is long enough for the fused kernels
    lower_bound: float | None = None
    max_beta: int = 1
    as_layer: bool = False  # With the gate and beta's sigmoid in the kernels, as our layers call them
    batch: int = 1  # One shape has enough sequences to fill an H100, which then takes the wide scans.
    dtype: torch.dtype = torch.bfloat16
    chunk_size: int = 64  # Any other runs the plain Triton kernels.

    def __str__(self) -> str:
        heads = f"{self.key_heads} key and {self.value_heads} value heads of {self.K} and {self.V} channels"
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.title}: {NAMES[self.rule]}, {dtype}, {heads}{', packed and split' * self.packed}"

    def obstacle(self, device: torch.device, impl: str) -> str | None:
        if self.long and impl != "fused":
            return NO_KERNELS
        if self.long and not fused_at_once(device, self.dtype, self.chunk_size, self.K, self.V):
            return "the fused kernels run only in Gluon on sm_90"
        return None

    def trial(self, device: torch.device, impl: str) -> Trial:
        x, upstream = draw(self, device)
        options = {"chunk_size": self.chunk_size, "split_size": SPLIT_SIZE if self.packed else 0}
        chunked, recurrent = partial(CHUNKED[self.rule], **options), RECURRENT[self.rule]

        def run() -> Results:
            found = differentiate(partial(chunked, impl=impl), x, ("o", "state"), upstream)
            o, state = recurrent(**x, impl=impl)
            return found | {"recurrent o": o, "recurrent state": state}

        def expect() -> Results:
            op, parts = (chunked, LONG_PARTS) if self.long else (recurrent, 1)
            want = by_heads(partial(op, impl="reference"), x, upstream, parts)
            return want | {"recurrent o": want["o"], "recurrent state": want["state"]}

        rule = "gdn" if self.rule in ("delta", "product") else self.rule
        kernels = partial(
            ops.which_kernels, rule, self.K, self.V, dtype=self.dtype, device=device, chunk_size=self.chunk_size
        )
        calls = CALLS if impl == "fused" else 1
        return Trial(run, expect, lambda name: BOUNDS[name] * SHARES[self.dtype], calls, kernels)


SHAPES = [
    Shape("Qwen3.5 0.8B and 2B", "gdn", 16, 16, 128, 128),
    Shape("Qwen3-Next, larger Qwen3.5", "gdn", 16, 32, 128, 128, packed=True),
    Shape("OLMo-Hybrid", "gdn", 30, 30, 96, 192, max_beta=2),
    Shape("GatedDeltaNet's defaults", "gdn", 6, 6, 256, 512, as_layer=True),
    Shape("Kimi-Linear", "kda", 32, 32, 128, 128, packed=True),
    Shape("Kimi K3, GLM-5.3, Ling-3.0 (bounded gate)", "kda", 32, 32, 128, 128, lower_bound=-5.0, batch=3),
    Shape("Ai2's KDA", "kda", 16, 16, 128, 256),
    Shape("Fused kernels on a long packed row", "gdn", 16, 32, 128, 128, long=True, as_layer=True),
    Shape("Fused kernels on a long packed row", "kda", 32, 32, 128, 128, long=True, as_layer=True),
    Shape("Half precision", "gdn", 16, 16, 128, 128, as_layer=True, dtype=torch.float16),
    Shape("Half precision", "kda", 16, 16, 128, 128, as_layer=True, dtype=torch.float16),
    Shape("Plain Triton kernels", "kda", 16, 16, 64, 64, chunk_size=32),
    Shape("Plain Triton kernels", "delta", 8, 8, 64, 64, chunk_size=32),
    *(Shape("A further rule", rule, 8, 8, 64, 64) for rule in ("gla", "channel_gla", "gdn2", "product")),
]


def draw(shape: Shape, device: torch.device) -> tuple[dict[str, Any], list[Tensor]]:
    """An op's arguments and its results' gradients, the same on every machine. The gates start as in the layers."""
    generator = torch.Generator().manual_seed(0)
    normal, uniform = (partial(f, generator=generator) for f in (torch.randn, torch.rand))
    (_, rule, H, HV, K, V, *_), B, dtype = shape, shape.batch, shape.dtype
    offsets, is_packed = LONG_OFFSETS if shape.long else OFFSETS, shape.packed or shape.long
    T, rows = offsets[-1], offsets[-1] * (2 if rule == "product" else 1)
    channels = (HV, K) if rule in ("kda", "channel_gla", "gdn2") else (HV,)
    x: dict[str, Any] = {"q": normal(B, T, H, K).to(dtype), "k": normal(B, rows, H, K).to(dtype)}
    x["v"], beta = normal(B, rows, HV, V).to(dtype), normal(B, rows, HV)
    x["initial_state"] = normal(len(offsets) - 1 if is_packed else B, HV, K, V)
    raw, A_log = normal(B, T, *channels), (1 + 15 * uniform(HV)).log()
    dt_bias = (uniform(channels) * 4.6 - 6.9).exp().expm1().log()
    if rule == "kda" or shape.as_layer:
        if shape.lower_bound:  # The gates then span their whole range.
            A_log, dt_bias = 0 * A_log, 3 * normal(HV * K)
        x |= {"g": raw.to(dtype), "A_log": A_log, "dt_bias": dt_bias.flatten(), "use_gate_in_kernel": True}
        x |= {"lower_bound": shape.lower_bound} if rule == "kda" else {}
    elif rule != "delta":
        x["g"] = -(A_log[:, None] if len(channels) > 1 else A_log).exp() * F.softplus(raw + dt_bias)
    if rule in ("gla", "channel_gla"):
        x |= {name: F.normalize(x[name], dim=3) for name in "qk"}
    else:
        x["use_qk_l2norm_in_kernel"] = True
        if rule == "gdn2":
            x |= {"b": normal(B, T, HV, K).sigmoid().to(dtype), "w": normal(B, T, HV, V).sigmoid().to(dtype)}
        elif shape.as_layer:
            x |= {"beta": beta.to(dtype), "use_beta_sigmoid_in_kernel": True}
        else:
            x["beta"] = shape.max_beta * beta.sigmoid()
    if rule == "product":
        x["num_householder"] = rows // T
    if is_packed:
        x["cu_seqlens"] = torch.tensor(offsets, dtype=torch.int32)
    upstream = [normal(size).to(device, dtype) for size in ((B, T, HV, V), x["initial_state"].shape)]
    x = {name: y.to(device) if isinstance(y, Tensor) else y for name, y in x.items()}
    return x | {"output_final_state": True}, upstream


def by_heads(op: Callable, x: dict[str, Any], upstream: list[Tensor], parts: int) -> Results:
    """The results and gradients in float64. Heads are independent, so each part of them is a call of its own."""

    def part_of(name: str, y: Any, part: int) -> Any:
        has_heads = isinstance(y, Tensor) and y.is_floating_point()
        return y.chunk(parts, HEADS_AXES.get(name, 2))[part] if has_heads else y

    found, names = [], ("o", "state")
    for part in range(parts):
        some = {name: part_of(name, y, part) for name, y in x.items()}
        grads = [part_of(name, y, part) for name, y in zip(names, upstream, strict=True)]
        found.append(differentiate(op, some, names, grads, widen=True))
    return {name: torch.cat([y[name] for y in found], HEADS_AXES.get(name.removeprefix("d"), 2)) for name in found[0]}
