"""The gated delta rule for one head of one sequence: the recurrence, and then the chunked form that the kernels run.

q, k are [T,K], v is [T,V], beta is [T,1], and the state S is [K,V]. g is the log of the papers' decay alpha: [T,K] in
Kimi Delta Attention, and [T,1] in Gated DeltaNet, whose paper writes S transposed. q already has its scale.
"""

import torch
from torch import Tensor


def recurrent(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, S: Tensor) -> tuple[Tensor, Tensor]:
    """S_t = (I - beta_t k_t k_t^T) Diag(alpha_t) S_(t-1) + beta_t k_t v_t^T,  o_t = S_t^T q_t"""
    outputs = []
    for t in range(len(q)):
        S = g[t].exp()[:, None] * S  # Decay.
        error = v[t] - k[t] @ S  # The value, less what the state recalls for its key
        S = S + torch.outer(beta[t] * k[t], error)  # Erase and write at once.
        outputs.append(q[t] @ S)
    return torch.stack(outputs), S


def one_chunk(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, S: Tensor) -> tuple[Tensor, Tensor]:
    """The same for C tokens at once, in matrix products.

    Unrolled, a token's error is its value less what its key recalls from S and from the earlier tokens' writes:
    E = V - Kg S - Akw E. That triangular system is the UT transform, and its solution the WY representation.
    """
    w = beta * k  # The key that a token writes with
    G = g.cumsum(0)  # The log of the papers' cumulative decay gamma
    Qg, Kg = q * G.exp(), k * G.exp()  # Decayed from the chunk's start, to read S
    Wd = w * (G[-1] - G).exp()  # Decayed to the chunk's end, to write the next S

    # Token i reads token j's write, decayed from j to i. The kernels find this without the [C,C,K] tensor.
    causal = torch.ones(len(q), len(q), dtype=torch.bool, device=q.device).tril()[..., None]
    between = (G[:, None] - G[None, :]).masked_fill(~causal, -torch.inf).exp()
    Aqw = (q[:, None] * between * w[None, :]).sum(-1)
    Akw = (k[:, None] * between * w[None, :]).sum(-1).tril(-1)

    # The UT transform. With beta on the rows, the papers' matrix is T = Diag(beta) Y.
    identity = torch.eye(len(q), dtype=q.dtype, device=q.device)
    Y = torch.linalg.solve_triangular(identity + Akw, identity, upper=False)

    # The WY representation has W = T Kg and U = T V, so the papers' pseudo-values U - W S are Diag(beta) E.
    E = Y @ (v - Kg @ S)
    return Qg @ S + Aqw @ E, G[-1].exp()[:, None] * S + Wd.T @ E


def chunked(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, S: Tensor, C: int = 64) -> tuple[Tensor, Tensor]:
    """Only the last two lines of `one_chunk` need S. The kernels do the rest for all chunks at once, and then scan."""
    outputs = []
    for chunk in zip(*(x.split(C) for x in (q, k, v, g, beta)), strict=True):
        o, S = one_chunk(*chunk, S)  # type: ignore[call-arg]
        outputs.append(o)
    return torch.cat(outputs), S
