"""The stages of `fla.ops.kernels.stages`, in torch. Tensors are [chunks,HV,C,...], and states [...,HV,K,V]."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fla.ops.inputs import LEVEL_SPAN, Maps, Saved, Tensors
from fla.ops.reference.activations import Activated


class Prepared(NamedTuple):
    from_start: Tensor  # 2^G
    to_end: Tensor  # 2^(G_end - G)
    queries: Tensor  # Qg
    keys: Tensor  # Kg
    writes: Tensor  # Wd
    decay: Tensor  # 2^G_end, as a column
    scores: Tensor  # Aqw
    inverse: Tensor | None = None  # Y; GLA has none


def dot(a: Tensor, b: Tensor) -> Tensor:
    """A product that the kernels do on tensor cores."""
    return a @ b


def token_pairs(like: Tensor) -> tuple[Tensor, Tensor]:
    t = torch.arange(like.shape[-2], device=like.device)
    return t[:, None], t[None, :]


def masked_sum(weights: Tensor, x: Tensor) -> Tensor:
    """Sums over tokens. Unlike a difference of two cumsums, it adds only the terms that are asked for."""
    return weights.to(x.dtype) @ x


def levels(g: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield (rows, columns, pairs) with rows[i] * columns[j] = 2^(G[i] - G[j]) on the pairs, which tile j < i."""
    i, j = token_pairs(g)
    half, anchor, is_open = len(i), torch.zeros_like(i), torch.ones_like(g[..., :1], dtype=torch.bool)
    while is_open.any():
        gap = masked_sum((j <= i).int() - (j <= anchor).int(), g)
        served = is_open & (i >= anchor)
        closes = served & ~(gap.amin(-1, keepdim=True) < -LEVEL_SPAN)
        pairs = (anchor == anchor.T) & (j < torch.where(closes, i, anchor * served))
        rows = (gap + torch.where(served, LEVEL_SPAN / 2, -torch.inf).to(g.dtype)).exp2_()
        yield rows, (-LEVEL_SPAN / 2 - gap).clamp_(max=LEVEL_SPAN / 2).exp2_(), pairs
        half, is_open = half // 2, is_open & ~closes
        anchor = (i & -(2 * half)) + half


def pair_scores(a: Activated) -> list[Tensor]:
    """Aqw and, for the delta rules, Y = (I + Akw)^-1."""
    q = a.q * a.options.scale
    scores, key_scores = torch.diag_embed((q * a.w).sum(-1)), a.q.new_zeros(())
    for rows, columns, pairs in levels(a.g):
        writes = (a.w * columns).mT
        scores = torch.where(pairs, dot(q * rows, writes), scores)
        if a.rule.delta:
            key_scores = torch.where(pairs, dot(a.e * rows, writes), key_scores)
    if not a.rule.delta:
        return [scores]
    identity = torch.eye(scores.shape[-1], dtype=scores.dtype, device=scores.device)
    return [
        scores,
        torch.linalg.solve_triangular(key_scores.expand_as(scores), identity, upper=False, unitriangular=True),
    ]


def prepare(a: Activated, saved: Saved | None = None) -> Prepared:
    """All that a chunk can work out without the state."""
    i, j = token_pairs(a.g)
    from_start, to_end = masked_sum(j <= i, a.g).exp2_(), masked_sum(j > i, a.g).exp2_()
    scores, *inverse = pair_scores(a) if saved is None or saved.scores is None else (saved.scores, saved.inverse)
    queries, decay = a.q * from_start * a.options.scale, from_start[..., -1, :, None]
    return Prepared(from_start, to_end, queries, a.e * from_start, a.w * to_end, decay, scores, *inverse)


def scan(a: Activated, p: Prepared, v: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Carry the state through the chunks, in place. Returns the state entering each chunk, and E."""
    states = state.new_empty(len(v), *state.shape[1:])
    errors = v if p.inverse is None else torch.empty_like(v)
    for c, running in a.chunking.steps:
        S = states[c].copy_(state[:running])
        if p.inverse is not None:
            errors[c] = dot(p.inverse[c], v[c] - dot(p.keys[c], S))  # E = Y (V - Kg S)
        state[:running] = p.decay[c] * S + dot(p.writes[c].mT, errors[c])  # S = decay S + Wd^T E
    return states, errors


def scan_back(a: Activated, p: Prepared, do: Tensor, state_grad: Tensor) -> tuple[Tensor, Tensor]:
    """Carry the state's gradient back, in place. Returns the gradient of the state leaving each chunk, and dV."""
    state_grads = state_grad.new_empty(len(do), *state_grad.shape[1:])
    dv = dot(p.scores.mT, do)
    for c, running in reversed(a.chunking.steps):
        dS = state_grads[c].copy_(state_grad[:running])
        dv[c] += dot(p.writes[c], dS)
        dS = p.decay[c] * dS + dot(p.queries[c].mT, do[c])
        if p.inverse is not None:
            dv[c] = dot(p.inverse[c].mT, dv[c])  # dV = Y^T (Aqw^T dO + Wd dS)
            dS -= dot(p.keys[c].mT, dv[c])  # dS = decay dS + Qg^T dO - Kg^T dV
        state_grad[:running] = dS
    return state_grads, dv


def maps(a: Activated, p: Prepared, do: Tensor | None = None) -> Maps:
    """What each sequence does to the state that enters it or, given dO, to the gradient of the one that leaves it.

    N is what becomes of a zero state, and M of the identity on zero values. To split a sequence, pack its segments.
    """
    shifts, K = a.sort_state(None), a.k.shape[3]
    transitions = torch.eye(K, dtype=a.dtype, device=a.k.device).repeat(*shifts.shape[:2], 1, 1)
    scan(a, p, torch.zeros_like(a.k), transitions)
    if do is None:
        scan(a, p, a.v, shifts)
    else:
        scan_back(a, p, do, shifts)
    transitions = transitions[..., :1, :1] if a.rule.simple(K) else transitions
    return Maps(*(y.mT[a.chunking.order.argsort()] for y in (transitions, shifts)))


def chain(maps: Maps, state: Tensor, back: bool) -> tuple[Tensor, Tensor]:
    """Take one sequence's state [HV,V,K], or `back` its gradient, through its segments' maps.

    Returns what each segment's scan starts from, and what is left after the sequence.
    """
    starts, segments = torch.empty_like(maps.shifts), range(len(maps.shifts))
    for n in reversed(segments) if back else segments:
        starts[n], M = state, maps.transitions[n].mT if back else maps.transitions[n]
        state = (state * M if M.shape[-1] == 1 else state @ M) + maps.shifts[n]
    return starts, state


def score_grads(errors: Tensor, dq_reads: Tensor, dk_reads: Tensor) -> tuple[Tensor, Tensor]:
    """dAqw and dAkw, from the gradients of what q and k read from the state: scale dO and -dV."""
    return dot(dq_reads, errors.mT), dot(dk_reads, errors.mT)


def gradients(
    a: Activated, p: Prepared, states: Tensor, state_grads: Tensor, errors: Tensor, do: Tensor, dv: Tensor
) -> Tensors:
    """The gradients of the inputs. Chunks are independent."""
    i, j = token_pairs(a.g)
    dq_reads, dk_reads = do * a.options.scale, torch.zeros_like(dv) if p.inverse is None else -dv
    dq, dk = dot(dq_reads, states.mT) * p.from_start, dot(dk_reads, states.mT) * p.from_start
    dw = dot(errors, state_grads.mT) * p.to_end
    # g[t] scales whatever is written before t and read from t on. Each kind of term is summed so that none cancels.
    dG = a.q * dq + a.e * dk
    dg = masked_sum(j < i, a.w * dw) + p.decay.mT * (states * state_grads).sum(-1)[..., None, :]
    dAqw, dAkw = score_grads(errors, dq_reads, dk_reads)
    diagonal = dAqw.diagonal(dim1=-2, dim2=-1)[..., None]  # It has no decay, so it stays out of dG.
    dq, dw = dq.addcmul_(diagonal, a.w), dw.addcmul_(diagonal, a.q)
    for rows, columns, pairs in levels(a.g):
        Q, K, W = a.q * rows, a.e * rows, a.w * columns
        Pq, Pk = torch.where(pairs, dAqw, 0), torch.where(pairs, dAkw, 0)
        dQ, dK, dW = dot(Pq, W), dot(Pk, W), dot(Pq.mT, Q).add_(dot(Pk.mT, K))
        dq, dk, dw = dq.addcmul_(dQ, rows), dk.addcmul_(dK, rows), dw.addcmul_(dW, columns)
        dG.addcmul_(Q, dQ).addcmul_(K, dK).addcmul_(W, dW, value=-1)
    return a.input_grads(dq, dk, dw, dv, (dg + masked_sum(j >= i, dG)).sum_to_size(a.g.shape))
