"""Calls of the ops. `fla` is imported late, once the worker has chosen whose it is."""

import math
import random
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks import calls
from benchmarks.calls import Call, Shape, initial_dt_bias, normal, uniform


def packed_offsets(tokens: int, median: float) -> list[int]:
    """Log-normal lengths."""
    lengths, offsets, end = random.Random(0), [], 0
    while end < tokens:
        offsets.append(end)
        end += int(lengths.lognormvariate(math.log(median), 1.1)) or 1
    return [*offsets, tokens]


def common_inputs(shape: Shape) -> dict[str, Tensor]:
    B, T, H, HV, K, V, dtype, median = shape
    x = {name: normal(B, T, *heads, dtype=dtype) for name, heads in (("q", (H, K)), ("k", (H, K)), ("v", (HV, V)))}
    x |= {"beta": normal(B, T, HV, dtype=dtype).sigmoid(), "A_log": uniform(HV, 1, 16).log()}
    if median:
        x["cu_seqlens"] = torch.tensor(packed_offsets(T, median), dtype=torch.int32, device=calls.DEVICE)
    return x


def kda(shape: Shape, gates: str = "initial", **options: Any) -> Call:
    from fla.ops.kda import chunk_kda

    x = common_inputs(shape)
    x["g"] = normal(*x["beta"].shape, shape.K, dtype=shape.dtype)
    x["dt_bias"] = initial_dt_bias(shape.value_heads * shape.K)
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
    x["initial_state"] = torch.randn(shape.batch, shape.value_heads, shape.K, shape.V, device=calls.DEVICE)
    return Call(
        partial(fused_recurrent_kda, use_qk_l2norm_in_kernel=True, use_gate_in_kernel=True, output_final_state=True), x
    )


def gdn(shape: Shape, **options: Any) -> Call:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    x = common_inputs(shape)
    raw = normal(*x["beta"].shape).float() + initial_dt_bias(shape.value_heads)
    x["g"] = -x.pop("A_log").exp() * F.softplus(raw)
    return Call(partial(chunk_gated_delta_rule, use_qk_l2norm_in_kernel=True, **options), x)


def gla(shape: Shape) -> Call:
    from fla.ops.simple_gla import chunk_simple_gla

    return Call(chunk_simple_gla, {name: x for name, x in gdn(shape).inputs.items() if name != "beta"})


def delta(shape: Shape) -> Call:
    from fla.ops.delta_rule import chunk_delta_rule

    x = {name: y for name, y in common_inputs(shape).items() if name != "A_log"}
    return Call(partial(chunk_delta_rule, use_qk_l2norm_in_kernel=True), x)


def channel_gla(shape: Shape) -> Call:
    from fla.ops.gla import chunk_gla

    x = kda(shape).inputs
    x["g"] = -x.pop("A_log").exp()[:, None] * F.softplus(x["g"].float() + x.pop("dt_bias").view(-1, shape.K))
    return Call(chunk_gla, {name: y for name, y in x.items() if name != "beta"})


def gdn2(shape: Shape) -> Call:
    from fla.ops.gdn2 import chunk_gdn2

    x = channel_gla(shape).inputs
    x |= {gate: normal(*x[like].shape, dtype=shape.dtype).sigmoid() for gate, like in (("b", "g"), ("w", "v"))}
    return Call(partial(chunk_gdn2, use_qk_l2norm_in_kernel=True), x)


def sdpa(shape: Shape) -> Call:
    x = {name: normal(shape.batch, shape.heads, shape.tokens, shape.K, dtype=shape.dtype) for name in "qkv"}
    return Call(lambda q, k, v: (F.scaled_dot_product_attention(q, k, v, is_causal=True),), x)
