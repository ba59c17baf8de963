"""The reference's opening page against the float64 recurrence, and against the papers' own form."""

import functools

import pytest
import torch

from fla.ops.reference import equations
from tests.ops import oracle
from tests.ops.cases import draw, error


def one_head(x):
    q, k, v, g, beta = (x[name][0, :, 0].view(x["q"].shape[1], -1) for name in ("q", "k", "v", "g", "beta"))
    return q, k, v, g, beta, x["initial_state"][0, 0]


@pytest.mark.parametrize("rule", ["kda", "gdn"])
@pytest.mark.parametrize("gates", ["mild", "strong"])
@pytest.mark.parametrize("form", [equations.recurrent, functools.partial(equations.chunked, C=16)])
def test_both_forms_are_the_recurrence(rule, gates, form):
    x = draw(rule, T=40, H=1, K=8, V=6, dtype=torch.float64, gates=gates)
    (o, state), (want_o, want_state) = form(*one_head(x)), oracle.recurrence(**x, scale=1)
    assert error(o, want_o[0, :, 0]) < 1e-12 and error(state, want_state[0, 0]) < 1e-12


def test_a_chunk_is_the_wy_form():
    """As docs/algorithm.md relates the two."""
    q, k, v, g, beta, S = one_head(draw("kda", T=16, H=1, K=8, V=6, dtype=torch.float64))
    gamma, identity = g.cumsum(0).exp(), torch.eye(16).to(q)
    T = torch.linalg.inv(identity + (beta * (gamma * k) @ (k / gamma).T).tril(-1)) * beta.T
    pseudo_values = T @ v - T @ (gamma * k) @ S
    o = (gamma * q) @ S + ((gamma * q) @ (k / gamma).T).tril() @ pseudo_values
    state = gamma[-1, :, None] * S + (gamma[-1] / gamma * k).T @ pseudo_values
    assert max(map(error, equations.one_chunk(q, k, v, g, beta, S), (o, state))) < 1e-10
