"""From the ops' inputs to the q, k, g and beta of the recurrence, and the gradients back."""

from typing import Any

import torch
from torch import Tensor

from fla.ops.inputs import LOG2E, MIN_LOG2_DECAY, NORM_EPS, Options, Tensors, new_state, values_first, working_dtype
from fla.ops.reference.chunking import Chunking
from fla.ops.reference.gate import gate, gate_grads
from fla.ops.rules import Rule


def inverse_norm(x: Tensor) -> Tensor:
    return (x.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt()


class Activated:
    """The inputs as [chunks,HV,C,...] in the working dtype. q lacks the scale; g is the floored log2 of the decay."""

    def __init__(self, x: Tensors, rule: Rule, options: Options, size: int) -> None:
        self.given, self.rule, self.options, self.dtype = x, rule, options, working_dtype(x.q)
        self.x = x = x.with_channels()
        self.chunking = Chunking(x.q, x.cu_seqlens, size)
        self.q, self.k, self.v, self.raw_gate = map(self.split, (x.q, x.k, x.v, x.g))
        self.v = self.v if x.w is None else self.v * self.split(x.w)
        if rule.l2norm:
            self.q_norm, self.k_norm = inverse_norm(self.q), inverse_norm(self.k)
            self.q, self.k = self.q * self.q_norm, self.k * self.k_norm
        self.g = self.chunking.clear_padding((gate(self.raw_gate, x, rule) * LOG2E).clamp(min=MIN_LOG2_DECAY))
        self.beta: Any = None if x.beta is None else self.split(x.beta)
        if self.beta is not None and rule.beta_range:
            self.beta = rule.beta_range * self.beta.sigmoid()
        self.w = self.beta * self.k if rule.write == "beta" else self.k
        self.e = self.beta * self.k if rule.erase == "channel" else self.k  # The key that finds what to erase

    def split(self, y: Tensor) -> Tensor:
        return self.chunking.split(y, self.dtype, heads=self.x.v.shape[2])

    def sort_state(self, state: Tensor | None) -> Tensor:
        """A copy of a state in the caller's layout, as [N,HV,K,V] in the order of the scan. None is zero."""
        if state is None:
            return self.v.new_zeros(self.x.sequences, self.v.shape[1], self.k.shape[3], self.v.shape[3])
        return values_first(state, self.options).mT[self.chunking.order].to(self.dtype).contiguous()

    def unsort_state(self, state: Tensor) -> Tensor:
        result = new_state(self.x, self.options)
        values_first(result, self.options).mT[self.chunking.order] = state
        return result

    def input_grads(self, dq: Tensor, dk: Tensor, dw: Tensor, dv: Tensor, dg: Tensor) -> Tensors:
        """The gradients of all inputs but the initial state, as the caller gave them. dk is that of e."""
        x, rule, merge = self.x, self.rule, self.chunking.merge
        dbeta = dgate = None
        if x.w is not None:
            dgate, dv = merge(dv * self.split(x.v), x.w.dtype), dv * self.split(x.w)
        if self.beta is not None and x.beta is not None:
            if rule.erase == "channel":
                dbeta, dk = self.k * dk, self.beta * dk
            else:
                dbeta, dw = (self.k * dw).sum(-1, keepdim=True), self.beta * dw
            if rule.beta_range:
                dbeta = dbeta * self.beta * (-self.split(x.beta)).sigmoid()
            dbeta = merge(dbeta, x.beta.dtype)
        dk = dk + dw
        if rule.l2norm:
            dq = self.q_norm * (dq - self.q * (self.q * dq).sum(-1, keepdim=True))
            dk = self.k_norm * (dk - self.k * (self.k * dk).sum(-1, keepdim=True))
        if x.q.shape[2] != x.v.shape[2]:
            dq, dk = (y.unflatten(1, (x.q.shape[2], -1)).sum(2) for y in (dq, dk))
        dg = self.chunking.clear_padding(torch.where(self.g <= MIN_LOG2_DECAY, 0, dg))
        dg, dA_log, ddt_bias = gate_grads(self.raw_gate, dg, x, rule)
        dq, dk, dv, dg = (merge(grad, y.dtype) for grad, y in ((dq, x.q), (dk, x.k), (dv, x.v), (dg, x.g)))
        return Tensors(dq, dk, dv, dg, dbeta, dA_log, ddt_bias, w=dgate).shaped_like(self.given)
