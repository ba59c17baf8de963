"""What channel_grads.py and head_grads.py share. They find the gradients of q, k, g and beta, chunk by chunk.

g[t] scales whatever is written before t and read from t on: the pairs within the chunk, the incoming state's reads, the
writes to the outgoing state, and the state carried across. dG collects the first two at their ends, and is summed
backwards; the writes are summed forwards, so that nothing large has to cancel.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fla.ops.kernels.activations import Inputs
from fla.ops.kernels.tiles import Rows, Span, dot, load_matrix, load_tile


class Scanned(NamedTuple):
    """What the two scans leave for those kernels."""

    o: Any  # Rows; None without l2norm
    do: Rows
    dv: Rows
    errors: Rows
    states: Any
    state_grads: Any
    last: None = None


class InputGrads(NamedTuple):
    q: Rows  # For each value head
    k: Rows
    g: Any  # As in Inputs
    beta: Any  # Partial sums [B,T,HV,parts], or Rows if it is for each channel
    gate: Any  # Partial sums for A_log and dt_bias, [slots,HV,2,channels]
    last: None = None


@triton.jit
def diagonal_of(x: tl.tensor) -> tl.tensor:
    t = tl.arange(0, x.shape[0])
    return tl.sum(tl.where(t[:, None] == t[None, :], x, 0.0), 1)


@triton.jit
def row_products(a: tl.tensor, b: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """sum(a * b, 1). In 16 bits, tensor cores give all of a b^T faster than the other cores give its diagonal."""
    if spec.exact:
        return tl.sum(a * b, 1)
    else:
        return diagonal_of(dot(a, tl.trans(b), spec))


@triton.jit
def chunk_score_grads(x: Inputs, y: Scanned, s: Span, spec: tl.constexpr) -> tuple:
    """dAqw = scale dO E^T and dAkw = -dV E^T, unmasked.

    Also all that l2norm's backward needs of other channels: q.dq = dO.O and k.dk = dV.(2E - V).
    """
    i = tl.arange(0, spec.C)[:, None]
    dAqw, dAkw = tl.full([spec.C, spec.C], 0.0, tl.float32), tl.full([spec.C, spec.C], 0.0, tl.float32)
    along_q, along_k = tl.full([spec.C], 0.0, tl.float32), tl.full([spec.C], 0.0, tl.float32)
    for start in tl.range(0, spec.V, spec.value_tile, num_stages=1):
        e = start + tl.arange(0, spec.value_tile)[None, :]
        errors, do, dv = load_tile(y.errors, s, i, e), load_tile(y.do, s, i, e), load_tile(y.dv, s, i, e)
        dAqw = dot(do, tl.trans(errors), spec, dAqw)
        if spec.delta:
            dAkw = dot(dv, tl.trans(errors), spec, dAkw)
        if spec.l2norm:
            along_q += row_products(do, load_tile(y.o, s, i, e), spec)
            along_k -= row_products(dv, load_tile(x.v, s, i, e), spec)
    return dAqw * x.scale, -dAkw, along_q, along_k + 2 * diagonal_of(dAkw)


@triton.jit
def times_state(x: Rows, states: tl.tensor, s: Span, d: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """A chunk of values times the key channels d of its [V,K] state."""
    i, total = tl.arange(0, spec.C)[:, None], tl.full([spec.C, d.numel], 0.0, tl.float32)
    for start in tl.range(0, spec.V, spec.value_tile, num_stages=1):
        e = start + tl.arange(0, spec.value_tile)
        state = load_matrix(states, s.chunk, e[:, None], d, spec.V, spec.K)
        total = dot(load_tile(x, s, i, e[None, :]), state, spec, total)
    return total
