"""The gate, beta's sigmoid and l2norm, as the kernels compute them in passing."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fla.ops import inputs
from fla.ops.kernels.tiles import Rows, Span, contiguous, inside, load_scalars, load_tile, ones_like
from fla.ops.rules import Rule

LOG2E, MIN_LOG2_DECAY = tl.constexpr(inputs.LOG2E), tl.constexpr(inputs.MIN_LOG2_DECAY)
MAX_A_LOG, NORM_EPS = tl.constexpr(inputs.MAX_A_LOG), tl.constexpr(inputs.NORM_EPS)


class Gate(NamedTuple):
    A_log: Any  # [HV] or None
    dt_bias: Any  # [HV,K], [HV] or None
    lower_bound: float


class Inputs(NamedTuple):
    q: Rows
    k: Rows
    v: Rows
    g: Any  # Rows, except that the chunked kernels take one decay a head as a contiguous [B,T,HV]
    beta: Any  # Likewise, or None
    gate: Gate
    scale: float
    w: Any = None  # Rows, for a step. The chunked kernels' v has been multiplied by it.
    last: None = None


def gate_of(x: inputs.Tensors | inputs.GateTensors, rule: Rule | inputs.GateOptions) -> Gate:
    return Gate(contiguous(x.A_log), contiguous(x.dt_bias), rule.lower_bound)


@triton.jit
def log1p(x: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """log(1 + x) on [0,1], to a small relative error even near 0."""
    if spec.softplus == "exact":  # 2 atanh(x / (2 + x)), as a series
        s = x / (2 + x)
        u = s * s
        return s * (2 + u * (2 / 3 + u * (2 / 5 + u * (2 / 7 + u * (2 / 9 + u * (2 / 11 + u * (2 / 13)))))))
    elif spec.softplus == "close":  # Minimax polynomials
        return x * (0.999943 + x * (-0.496978 + x * (0.306302 + x * (-0.157428 + x * 0.041348))))
    else:
        return x * (0.999607 + x * (-0.486416 + x * (0.254027 + x * -0.074344)))


@triton.jit
def sigmoid_and_slope(x: tl.tensor) -> tuple:
    small = tl.exp2(-LOG2E * tl.abs(x))
    root = tl.rsqrt(1 + small)  # Squared, it takes two instructions where a division takes five.
    large = root * root
    return tl.where(x > 0, large, small * large), small * large * large


@triton.jit
def load_parameters(gate: Gate, head: tl.tensor, channel: tl.tensor) -> Gate:
    """The gate with values in place of its pointers. One that is absent is zero."""
    A_log = 0.0 if gate.A_log is None else tl.load(gate.A_log + head)
    return Gate(A_log, 0.0 if gate.dt_bias is None else tl.load(gate.dt_bias + channel), gate.lower_bound)


@triton.jit
def activate_gate(raw: tl.tensor, gate: Gate, spec: tl.constexpr, SCALE: tl.constexpr = 1.0) -> tuple:
    """SCALE times the log decay, and that log's derivatives by `raw` and by A_log. `gate` is from `load_parameters`."""
    x = raw.to(tl.float32)
    if spec.gate != "none":
        x += tl.cast(gate.dt_bias, tl.float32)
        rate = tl.exp(tl.minimum(tl.cast(gate.A_log, tl.float32), MAX_A_LOG, tl.PropagateNan.ALL))
    if spec.gate == "softplus":
        softplus = tl.maximum(x, 0.0) + log1p(tl.exp2(-LOG2E * tl.abs(x)), spec)
        return -SCALE * rate * softplus, -rate * sigmoid_and_slope(x)[0], -rate * softplus
    elif spec.gate == "bounded":
        sigmoid, slope = sigmoid_and_slope(rate * x)
        slope *= gate.lower_bound * rate
        return SCALE * gate.lower_bound * sigmoid, slope, slope * x
    else:
        return SCALE * x, 1.0, 0.0


@triton.jit
def bias_index(head: tl.tensor, d: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    if spec.K % d.numel != 0:
        d = tl.minimum(d, spec.K - 1)
    return head * spec.K + d


@triton.jit
def chunk_gate(x: Inputs, s: Span, t: tl.tensor, d: tl.tensor, spec: tl.constexpr) -> tuple:
    """A chunk's floored log2 decay, and the log decay's derivatives. All are zero outside the span.

    With one decay a head, d is None.
    """
    raw, gate, live = load_gate(x, s, t, d, spec)
    return floored_gate(raw, gate, live, spec)


@triton.jit
def load_gate(
    x: Inputs, s: Span, t: tl.tensor, d: tl.tensor, spec: tl.constexpr, PAST_L1: tl.constexpr = False
) -> tuple:
    """The first half of `chunk_gate`, for kernels that start all their loads before they wait for one."""
    if d is None:
        return load_scalars(x.g, s, t, spec, PAST_L1), load_parameters(x.gate, s.head, s.head), t < s.length
    else:
        gate = load_parameters(x.gate, s.head, bias_index(s.head, d, spec))
        return load_tile(x.g, s, t, d), gate, inside(t < s.length, d, spec.K)


@triton.jit
def floored_gate(raw: tl.tensor, gate: Gate, live: tl.tensor, spec: tl.constexpr) -> tuple:
    g, by_raw, by_A_log = activate_gate(raw, gate, spec, LOG2E)
    g = tl.maximum(g, MIN_LOG2_DECAY, tl.PropagateNan.ALL)
    varies = live & (g > MIN_LOG2_DECAY)
    return tl.where(live, g, 0.0), tl.where(varies, by_raw, 0.0), tl.where(varies, by_A_log, 0.0)


@triton.jit
def activate_beta(raw: tl.tensor, spec: tl.constexpr) -> tuple:
    """beta and its derivative."""
    if spec.beta_range:
        sigmoid, slope = sigmoid_and_slope(raw)
        return spec.beta_range * sigmoid, spec.beta_range * slope
    else:
        return raw, 1.0


@triton.jit
def chunk_beta(x: Inputs, s: Span, t: tl.tensor, spec: tl.constexpr) -> tuple:
    return activate_beta(load_beta(x, s, t, spec), spec)


@triton.jit
def load_beta(x: Inputs, s: Span, t: tl.tensor, spec: tl.constexpr, PAST_L1: tl.constexpr = False) -> tl.tensor:
    """What scales each token's write key, before its activation."""
    if spec.erase == "beta":
        return load_scalars(x.beta, s, t, spec, PAST_L1)
    else:
        return ones_like(t)


@triton.jit
def erase_keys(k: tl.tensor, x: Inputs, s: Span, t: tl.tensor, d: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The keys that find what to erase."""
    if spec.erase == "channel":
        return k.to(tl.float32) * load_tile(x.beta, s, t, d).to(tl.float32)
    else:
        return k


@triton.jit
def inverse_norm(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    return inverse_root(tl.sum(x * x, len(x.shape) - 1))


@triton.jit
def inverse_root(squares: tl.tensor) -> tl.tensor:
    return tl.rsqrt(squares + NORM_EPS)
