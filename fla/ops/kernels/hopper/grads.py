"""What channel_grads.py and head_grads.py start with: every product that sums over the values.

In both, one warpgroup takes a block of a chunk's key channels. q and k stay as they were given, and their norms go
into the factors. ../grads.py explains the gate's gradient.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.ops.kernels.activations import Inputs
from fla.ops.kernels.grads import Scanned
from fla.ops.kernels.hopper.tiles import (
    LINES,
    SIDE,
    Shared,
    await_fetches,
    by_row,
    column_index,
    column_sums,
    fetch,
    fetch_state,
    finish,
    pin_loads,
    row_index,
    start_product,
    token_indices,
    transposed,
    widen,
)
from fla.ops.kernels.tiles import Span, load_tile


class Fetched(NamedTuple):
    """In shared memory, but for o and v."""

    q: Any
    k: Any
    do: Any
    dv: Any
    errors: Any
    state: Any
    state_grad: Any
    o: Any
    v: Any


class Products(NamedTuple):
    q_pairs: Any  # dO E^T
    k_pairs: Any  # dV E^T
    q_reads: Any  # dO S^T
    k_reads: Any  # dV S^T
    writes: Any  # E dS^T
    carried: Any  # S.dS for each channel
    diagonal: Any  # Of q_pairs
    along_q: Any  # q.dq = dO.O
    along_k: Any  # k.dk = dV.(2E - V)


@gluon.jit
def fetch_all(x: Inputs, y: Scanned, s: Span, first: gl.tensor, spec: gl.constexpr) -> Fetched:
    """Starts the caller's earlier loads too. A tuple cannot hold None here, so what a rule lacks gets a dummy."""
    do, errors = fetch(y.do, s, 0, spec.V), fetch(y.errors, s, 0, spec.V)
    dv = fetch(y.dv, s, 0, spec.V) if spec.delta else do
    state, state_grad = fetch_state(y.states, s, first, spec), fetch_state(y.state_grads, s, first, spec)
    q, k = fetch(x.q, s, first, SIDE), fetch(x.k, s, first, SIDE)
    t, e = row_index(LINES)[:, None], column_index(LINES, spec.V)[None, :]
    o, v = (load_tile(y.o, s, t, e), load_tile(x.v, s, t, e)) if spec.l2norm else (t, t)
    pin_loads()
    return Fetched(q, k, do, dv, errors, state, state_grad, o, v)


@gluon.jit
def row_products(a: Shared, b: gl.tensor) -> gl.tensor:
    return by_row(gl.sum(widen(a.load(LINES)) * widen(b), 1))


@gluon.jit
def value_products(f: Fetched, spec: gl.constexpr) -> Products:
    t, i, j = token_indices()
    await_fetches()
    along_q, along_k = (row_products(f.do, f.o), row_products(f.dv, f.v)) if spec.l2norm else (t * 0.0, t * 0.0)
    carried = column_sums(widen(f.state.load(LINES)) * widen(f.state_grad.load(LINES)))
    q_pairs, q_reads = start_product(f.do, transposed(f.errors)), start_product(f.do, f.state)
    writes = start_product(f.errors, f.state_grad)
    if spec.delta:
        k_pairs, k_reads = start_product(f.dv, transposed(f.errors)), start_product(f.dv, f.state)
        q_pairs, q_reads, writes, k_pairs, k_reads = finish((q_pairs, q_reads, writes, k_pairs, k_reads))
    else:
        q_pairs, q_reads, writes = finish((q_pairs, q_reads, writes))
        k_pairs, k_reads = q_pairs, q_reads
    along_k = 2 * gl.sum(gl.where(i == j, k_pairs, 0.0), 1) - along_k
    diagonal = gl.sum(gl.where(i == j, q_pairs, 0.0), 1)
    return Products(q_pairs, k_pairs, q_reads, k_reads, writes, carried, diagonal, along_q, along_k)
