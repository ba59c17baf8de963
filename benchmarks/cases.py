"""What is timed. A new case is a line in CASES, and a function that draws its inputs if none here does."""

import random
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

DEVICE = "cuda"
HEAD_SIZE = 128


class Shape(NamedTuple):
    batch: int
    tokens: int
    heads: int
    value_heads: int
    packed: bool = False


class Call(NamedTuple):
    function: Callable[..., Any]  # Returns a tuple. The gradient flows into its first tensor.
    inputs: dict[str, Tensor]  # Passed by keyword. All but the integer ones take gradients.


class Case(NamedTuple):
    label: str
    draw: Callable[..., Call]  # Takes the shape, and the options of a side
    shape: Shape
    backward: bool = True
    host_bound: bool = False  # Judged by wall time, not by the kernels' time
    tuned_on: str = ""  # Another case, whose autotuning the peer reuses here


def normal(*size: int) -> Tensor:
    return torch.randn(size, dtype=torch.bfloat16, device=DEVICE)


def uniform(size: int, low: float, high: float) -> Tensor:
    return torch.empty(size, device=DEVICE).uniform_(low, high)


def initial_dt_bias(size: int) -> Tensor:
    """As in the layers: the inverse softplus of steps that are log-uniform from 0.001 to 0.1."""
    return uniform(size, -6.9, -2.3).exp().expm1().log()


def packed_offsets(tokens: int) -> list[int]:
    """Log-normal lengths, with a median of 665."""
    lengths, offsets, end = random.Random(0), [], 0
    while end < tokens:
        offsets.append(end)
        end += int(lengths.lognormvariate(6.5, 1.1)) or 1
    return [*offsets, tokens]


def common_inputs(shape: Shape) -> dict[str, Tensor]:
    B, T, H, HV, packed = shape
    x = {name: normal(B, T, heads, HEAD_SIZE) for name, heads in (("q", H), ("k", H), ("v", HV))}
    x |= {"beta": normal(B, T, HV).sigmoid(), "A_log": uniform(HV, 1, 16).log()}
    if packed:
        x["cu_seqlens"] = torch.tensor(packed_offsets(T), dtype=torch.int32, device=DEVICE)
    return x


def kda(shape: Shape, gates: str = "initial", **options: Any) -> Call:
    from fla.ops.kda import chunk_kda

    x = common_inputs(shape)
    x |= {"g": normal(*x["v"].shape), "dt_bias": initial_dt_bias(shape.value_heads * HEAD_SIZE)}
    if gates == "strong":  # Decays of 2 to 40 nats a token
        x["dt_bias"] += 5
    elif gates == "bounded":  # Decays from one end of the bound's range to the other
        x["A_log"].zero_()
        x["dt_bias"].normal_(std=3)
        options |= {"lower_bound": -5.0, "safe_gate": True}
    return Call(partial(chunk_kda, use_qk_l2norm_in_kernel=True, use_gate_in_kernel=True, **options), x)


def decode(shape: Shape) -> Call:
    from fla.ops.kda import fused_recurrent_kda

    x = kda(shape).inputs
    x["initial_state"] = torch.randn(shape.batch, shape.value_heads, HEAD_SIZE, HEAD_SIZE, device=DEVICE)
    return Call(
        partial(fused_recurrent_kda, use_qk_l2norm_in_kernel=True, use_gate_in_kernel=True, output_final_state=True), x
    )


def gdn(shape: Shape) -> Call:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    x = common_inputs(shape)
    raw = normal(*x["beta"].shape).float() + initial_dt_bias(shape.value_heads)
    x["g"] = -x.pop("A_log").exp() * F.softplus(raw)
    return Call(partial(chunk_gated_delta_rule, use_qk_l2norm_in_kernel=True), x)


def gla(shape: Shape) -> Call:
    from fla.ops.simple_gla import chunk_simple_gla

    return Call(chunk_simple_gla, {name: x for name, x in gdn(shape).inputs.items() if name != "beta"})


def sdpa(shape: Shape) -> Call:
    x = {name: normal(shape.batch, shape.heads, shape.tokens, HEAD_SIZE) for name in "qkv"}
    return Call(lambda q, k, v: (F.scaled_dot_product_attention(q, k, v, is_causal=True),), x)


TRAIN, PACKED = Shape(8, 4096, 16, 16), Shape(1, 32768, 16, 16, packed=True)
LONG, SHORT = Shape(1, 65536, 4, 4), Shape(1, 512, 16, 16)
SWEPT = {"kda": ("KDA", kda), "gdn": ("Gated DeltaNet", gdn), "sdpa": ("Causal SDPA", sdpa)}

CASES = {
    "kda:train": Case("KDA", kda, TRAIN),
    "kdastrong:train": Case("KDA, strong gates", partial(kda, gates="strong"), TRAIN, tuned_on="kda:train"),
    "kdabound:train": Case("KDA, bounded gate", partial(kda, gates="bounded"), TRAIN),
    "kda:packed": Case("KDA, packed", kda, PACKED),
    "kda:prefill": Case("KDA", kda, Shape(1, 8192, 32, 32)),
    "kda:long": Case("KDA", kda, LONG),
    "kda:short": Case("KDA", kda, SHORT, host_bound=True),
    "gdn:train": Case("Gated DeltaNet", gdn, TRAIN),
    "gdn:packed": Case("Gated DeltaNet, packed", gdn, PACKED),
    "gdn:grouped": Case("Gated DeltaNet, 16 key heads", gdn, Shape(1, 8192, 16, 32)),
    "gdn:long": Case("Gated DeltaNet", gdn, LONG),
    "gdn:short": Case("Gated DeltaNet", gdn, SHORT, host_bound=True),
    "gla:train": Case("Simple GLA", gla, TRAIN),
    "gla:long": Case("Simple GLA", gla, LONG),
    "decode:b1": Case("KDA, decoding", decode, Shape(1, 1, 32, 32), backward=False),
    "decode:b128": Case("KDA, decoding", decode, Shape(128, 1, 32, 32), backward=False),
} | {
    f"sweep:{rule}:{2**power}": Case(label, draw, Shape(1, 2**power, 16, 16), tuned_on=f"sweep:{rule}:8192")
    for rule, (label, draw) in SWEPT.items()
    for power in range(9, 18)
}


def select(patterns: Sequence[str]) -> list[str]:
    """A pattern is a case's name, its leading parts (`kda`, `sweep:gdn`) or a wildcard (`*:train`)."""
    chosen: set[str] = set()
    for pattern in patterns:
        found = [name for name in CASES if fnmatchcase(name, pattern) or name.startswith(f"{pattern}:")]
        if not found:
            raise ValueError(f"no case matches {pattern!r}; the cases are {', '.join(CASES)}")
        chosen.update(found)
    return [name for name in CASES if name in chosen]
