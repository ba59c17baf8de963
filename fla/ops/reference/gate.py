"""The gate and its cumsum."""

import torch
from torch import Tensor

from fla.ops.inputs import MAX_A_LOG, GateOptions, GateTensors, Tensors, working_dtype
from fla.ops.reference.chunking import Chunking
from fla.ops.rules import Rule


def gate_terms(raw: Tensor, x: Tensors | GateTensors) -> tuple[Tensor, Tensor]:
    rate = raw.new_ones(()) if x.A_log is None else x.A_log.to(raw.dtype).clamp(max=MAX_A_LOG).exp()[:, None, None]
    return raw if x.dt_bias is None else raw + x.dt_bias.to(raw.dtype)[:, None], rate


def gate(raw: Tensor, x: Tensors | GateTensors, rule: Rule | GateOptions) -> Tensor:
    """The log decay of raw gate inputs [chunks,H,C,D]."""
    if rule.gate == "none":
        return raw
    biased, rate = gate_terms(raw, x)
    if rule.gate == "bounded":
        return rule.lower_bound * (rate * biased).sigmoid()
    return -rate * torch.nn.functional.softplus(biased)


def gate_grads(
    raw: Tensor, dg: Tensor, x: Tensors | GateTensors, rule: Rule | GateOptions
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of the raw gate inputs, A_log and dt_bias, from that of the log decay."""
    if rule.gate == "none":
        return dg, None, None
    biased, rate = gate_terms(raw, x)
    if rule.gate == "bounded":
        draw = dg * (rule.lower_bound * rate * (rate * biased).sigmoid() * (-rate * biased).sigmoid())
        dA_log = draw * biased
    else:
        draw, dA_log = -rate * dg * biased.sigmoid(), -rate * dg * torch.nn.functional.softplus(biased)
    return (
        draw,
        None if x.A_log is None else dA_log.sum((0, 2, 3)).to(x.A_log.dtype),
        None if x.dt_bias is None else draw.sum((0, 2)).to(x.dt_bias.dtype),
    )


def cumsum(x: Tensor, reverse: bool) -> Tensor:
    return x.flip(-2).cumsum(-2).flip(-2) if reverse else x.cumsum(-2)


def gate_forward(x: GateTensors, options: GateOptions) -> Tensor:
    chunking = Chunking(x.g, x.cu_seqlens, options.chunk_size or 1)
    g = chunking.clear_padding(gate(chunking.split(x.g, working_dtype(x.g)), x, options))
    return chunking.merge(cumsum(g, options.reverse) * options.scale, options.dtype)


def gate_backward(x: GateTensors, options: GateOptions, dy: Tensor) -> list[Tensor | None]:
    chunking, dtype = Chunking(x.g, x.cu_seqlens, options.chunk_size or 1), working_dtype(x.g)
    dg = chunking.clear_padding(cumsum(chunking.split(dy, dtype), not options.reverse)) * options.scale
    draw, dA_log, ddt_bias = gate_grads(chunking.split(x.g, dtype), dg, x, options)
    return [chunking.merge(draw, x.g.dtype), dA_log, ddt_bias]
