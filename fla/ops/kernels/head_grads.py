"""The gradients of q, k, g and beta for one decay a head, through the norms and the gate."""

import triton
import triton.language as tl

from fla.ops.kernels.activations import Inputs, chunk_beta, chunk_gate
from fla.ops.kernels.decays import head_decays
from fla.ops.kernels.grads import InputGrads, Scanned, chunk_score_grads, diagonal_of, row_products, times_state
from fla.ops.kernels.prepare import Prepared, load_norms
from fla.ops.kernels.tiles import (
    Span,
    dot,
    known_full,
    load_matrix,
    load_tile,
    locate_chunk,
    store_scalars,
    store_tile,
    token_indices,
)
from fla.runtime.compiler import kernel


@triton.jit
def carried(y: Scanned, s: Span, d: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The gradient of the chunk's decay in the key channels d: S.dS."""
    total = tl.full([d.numel], 0.0, tl.float32)
    for start in tl.range(0, spec.V, spec.value_tile, num_stages=1):
        e = start + tl.arange(0, spec.value_tile)[:, None]
        state = load_matrix(y.states, s.chunk, e, d, spec.V, spec.K)
        state_grad = load_matrix(y.state_grads, s.chunk, e, d, spec.V, spec.K)
        total += row_products(tl.trans(state), tl.trans(state_grad), spec)
    return total


@kernel("T")
def head_grads(
    x: Inputs, p: Prepared, y: Scanned, out: InputGrads, table: tl.tensor, T: int, spec: tl.constexpr, BK: tl.constexpr
) -> None:
    """One program takes a chunk, BK key channels at a time."""
    s = locate_chunk(table, tl.program_id(0), T, spec)
    if not spec.exact and s.length == spec.C:  # Masks would cost a fifth of the time.
        chunk_grads(x, p, y, out, known_full(s, spec), spec, BK)
    elif s.length > 0:
        chunk_grads(x, p, y, out, s, spec, BK)


@triton.jit
def chunk_grads(
    x: Inputs, p: Prepared, y: Scanned, out: InputGrads, s: Span, spec: tl.constexpr, BK: tl.constexpr
) -> None:
    """q and k stay as they were given, and their norms go into the factors."""
    t, i, j = token_indices(spec)
    q_pairs, k_pairs, along_q, along_k = chunk_score_grads(x, y, s, spec)
    q_norm, k_norm = load_norms(p, s, t, spec)
    from_start, to_end, decay, between = head_decays(x, s, spec)
    diagonal = diagonal_of(q_pairs) * q_norm  # It has no decay, so it stays out of dG.
    q_pairs = tl.where(j < i, q_pairs * between * q_norm[:, None], 0.0).to(spec.operand)
    k_pairs = tl.where(j < i, k_pairs * between * k_norm[:, None], 0.0).to(spec.operand)
    w_norm = k_norm * chunk_beta(x, s, t, spec)[0]
    along_q, along_k = along_q * q_norm * q_norm, along_k * k_norm * k_norm

    dG, written, dbeta = tl.zeros_like(to_end), tl.zeros_like(to_end), tl.zeros_like(to_end)
    across = tl.full([BK], 0.0, tl.float32)
    # Without disable_licm the tiles of values would stay in shared memory, and fewer programs would fit.
    for start in tl.range(0, spec.K, BK, num_stages=1, disable_licm=True):
        d = start + tl.arange(0, BK)[None, :]
        q, k = load_tile(x.q, s, i, d), load_tile(x.k, s, i, d)
        w = (k * w_norm[:, None]).to(spec.operand) if spec.delta else k
        across += carried(y, s, d, spec)

        # What q reads: dq = 2^G scale dO S^T + dAqw w
        dq = dot(q_pairs, w, spec, times_state(y.do, y.states, s, d, spec) * (q_norm * x.scale * from_start)[:, None])
        dG += tl.sum(dq * q, 1)
        dq += w * diagonal[:, None]
        dq = (dq - q * along_q[:, None] if spec.l2norm else dq).to(spec.operand)

        # What w writes: dw = dAqw^T q + dAkw^T k + 2^(G_end - G) E dS^T
        dw = dot(tl.trans(q_pairs), q, spec)
        if spec.delta:
            dw = dot(tl.trans(k_pairs), k, spec, dw)
        dG -= tl.sum(dw * w, 1)
        piece = times_state(y.errors, y.state_grads, s, d, spec) * to_end[:, None]
        written += tl.sum(piece * w, 1)
        dk = dw + piece + q * diagonal[:, None]
        if spec.delta:  # What k reads: dk = -2^G dV S^T + dAkw w
            dbeta += tl.sum(dk * k, 1)
            piece = dot(k_pairs, w, spec, times_state(y.dv, y.states, s, d, spec) * (-k_norm * from_start)[:, None])
            dG, dk = dG + tl.sum(piece * k, 1), dk * w_norm[:, None] + piece
        store_tile(out.q, s, i, d, dq)  # Any earlier, it would make the compiler load the states again.
        store_tile(out.k, s, i, d, dk - k * along_k[:, None] if spec.l2norm else dk)

    if spec.delta:
        store_scalars(out.beta, s, t, dbeta * k_norm * chunk_beta(x, s, t, spec)[1], spec)
    dg = tl.sum(tl.where(i >= j, dG[:, None], written[:, None]), 0) + decay * tl.sum(across)
    _, by_raw, by_A_log = chunk_gate(x, s, t, None, spec)
    store_scalars(out.g, s, t, dg * by_raw, spec)
    if out.gate is not None:
        tl.store(out.gate + 2 * s.chunk, tl.sum(dg * by_A_log))
        tl.store(out.gate + 2 * s.chunk + 1, tl.sum(dg * by_raw))
