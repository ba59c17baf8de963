"""Calls on the only inputs that cuDNN's Hopper kernels take: unit queries and keys, and float32 gates of -5 or more."""

import importlib

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks import calls, ops
from benchmarks.calls import Call, Shape

PLANS = {"kda": "kda_hopper_cuda", "gdn": "gdn_hopper_cuda"}


def plain(shape: Shape, rule: str, theirs: bool = False) -> Call:
    from fla.ops import chunk_gated_delta_rule, chunk_kda

    x = (ops.channel_gla if rule == "kda" else ops.gdn)(shape).inputs
    x |= {name: F.normalize(x[name], dim=-1) for name in "qk"}
    x |= {"g": x["g"].clamp(min=-5), "beta": calls.normal(*x["v"].shape[:3]).sigmoid().float()}
    if not theirs:
        return Call(chunk_kda if rule == "kda" else chunk_gated_delta_rule, x)

    library = importlib.import_module("cudnn.linear_attention.ops")
    op = library.kimi_delta_attention if rule == "kda" else library.gated_delta_net
    offsets = torch.arange(shape.batch + 1, dtype=torch.int32, device=calls.DEVICE) * shape.tokens

    def packed(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor]:
        return (op(*(y.flatten(0, 1) for y in (q, k, v, g, beta)), offsets, plan_name=PLANS[rule])[0].view_as(v),)

    return Call(packed, x)
