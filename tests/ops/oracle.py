"""The rules token by token in float64, written from their definition. It imports nothing from fla."""

import itertools

import torch


def gate(g, A_log=None, dt_bias=None, lower_bound=None):
    """g is [...,H,D]."""
    rate = 1 if A_log is None else A_log.exp()[:, None]
    g = g if dt_bias is None else g + dt_bias.view(g.shape[-2:])
    if lower_bound is None:
        return -rate * torch.logaddexp(g, torch.zeros_like(g))
    return lower_bound * torch.sigmoid(rate * g)


def tokens(q, g, k, v, erase, write, state):
    """Sequences of one length, and a state [B,HV,K,V]. q and g are [B,T,HV,...], and the others [B,T,n,HV,...]."""
    outputs = [v[:, :0, 0]]
    for q_t, g_t, *rows in zip(*(x.unbind(1) for x in (q, g, k, v, erase, write)), strict=True):
        state = state * g_t.exp()[..., None]
        for k_t, v_t, erase_t, write_t in zip(*(x.unbind(1) for x in rows), strict=True):
            change = write_t * v_t - ((erase_t * k_t)[..., None] * state).sum(-2)
            state = state + k_t[..., None] * change[..., None, :]
        outputs.append((q_t[..., None] * state).sum(-2)[:, None])
    return torch.cat(outputs, 1), state


def recurrence(
    q,
    k,
    v,
    g=None,
    beta=None,
    b=None,
    w=None,
    num_householder=1,
    A_log=None,
    dt_bias=None,
    initial_state=None,
    scale=None,
    use_qk_l2norm_in_kernel=False,
    use_gate_in_kernel=False,
    use_beta_sigmoid_in_kernel=False,
    allow_neg_eigval=False,
    lower_bound=None,
    state_v_first=False,
    cu_seqlens=None,
):
    (B, T, H, K), (HV, V) = q.shape, v.shape[2:]
    if use_qk_l2norm_in_kernel:
        q, k = (x / torch.sqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    q = q * (K**-0.5 if scale is None else scale)
    q, k = q.repeat_interleave(HV // H, 2), k.repeat_interleave(HV // H, 2)
    g = v.new_zeros(B, T, HV, 1) if g is None else g if g.ndim == 4 else g[..., None]
    if use_gate_in_kernel:
        g = gate(g, A_log, dt_bias, lower_bound)
    if use_beta_sigmoid_in_kernel:
        beta = torch.sigmoid(beta) * (2 if allow_neg_eigval else 1)
    if b is None:
        one = torch.ones_like(v[..., :1])
        b, w = (0 * one, one) if beta is None else (beta[..., None],) * 2
    given = [q, g, *(x.unflatten(1, (T, num_householder)) for x in (k, v, b, w))]
    if initial_state is None:
        state = v.new_zeros(B if cu_seqlens is None else len(cu_seqlens) - 1, HV, K, V)
    else:
        state = initial_state.mT if state_v_first else initial_state

    if cu_seqlens is None:
        o, state = tokens(*given, state)
    else:
        offsets = cu_seqlens.tolist()
        pieces = [
            tokens(*(x[:, start:end] for x in given), state[n : n + 1])
            for n, (start, end) in enumerate(itertools.pairwise(offsets))
        ]
        o = torch.cat([*(o for o, _ in pieces), v.new_zeros(1, T - offsets[-1], HV, V)], 1)
        state = torch.cat([state[:0], *(state for _, state in pieces)])
    return o, state.mT if state_v_first else state
