"""Each kernel of the chunked ops against its torch twin, in float32 so that a slip cannot hide in the rounding.

The Gluon kernels take only bfloat16.
"""

import functools
import types

import pytest
import torch

from fla.ops.checks import Activations, Common, check_inputs
from fla.ops.inputs import Impl, Tensors, new_state
from fla.ops.reference import chunk as twin
from fla.ops.reference.activations import Activated
from tests.ops.cases import RULES, draw, error, upstream
from tests.ops.conftest import choose_kernels

kernels = pytest.importorskip("fla.ops.kernels.chunk")
CASES = [(rule, layout) for rule in RULES for layout in ("dense", "split")]
GLUON = [(rule, "gluon") for rule in RULES]


@pytest.fixture(autouse=True)
def gluon_if_asked(request, monkeypatch):
    if request.node.callspec.params.get("layout") == "gluon":
        choose_kernels("gluon", monkeypatch)


@functools.cache
def run(rule, layout):
    """Both sides' stages on one input."""
    shape = {"B": 2, "T": 70} if layout == "dense" else {"T": 150, "offsets": [0, 140, 150]}
    heads = {"K": 128, "V": 64} if layout == "gluon" else {"K": 96, "V": 80, "dtype": torch.float32}
    given = draw(rule, raw=True, **heads, **shape)
    if rule == "kda":
        given["dt_bias"][:8] += 6  # Several levels in one block of channels
    tensors = Tensors(**{name: y for name, y in given.items() if torch.is_tensor(y)})
    activations = Activations(**{name: y for name, y in given.items() if not torch.is_tensor(y)})
    x, options = check_inputs(rule, tensors, activations, Common(), Impl.FUSED)
    options = options._replace(split_size=64 if layout == "split" else 0)
    do, final_grad = upstream(x.v, 0), upstream(x.initial_state, 1)

    want = types.SimpleNamespace(a=(a := Activated(x, options, 64)), p=twin.prepare(a), do=a.split(do))
    want.final_state, want.initial_grad = a.sort_state(x.initial_state), a.sort_state(final_grad)
    want.states, want.errors = twin.scan(a, want.p, want.final_state)
    want.state_grads, want.dv = twin.scan_back(a, want.p, want.do, want.initial_grad)

    call = kernels.Call(x, options, kernels.new_saved(x, options))
    got = types.SimpleNamespace(call=call, final_state=new_state(x, options), initial_grad=new_state(x, options))
    got.o, got.dv, do = torch.full_like(x.v, torch.nan), torch.full_like(x.v, torch.nan), kernels.rows(do)
    call.prepare(scores=True)
    got.p = call.prepared
    call.scan(got.final_state, got.o, None)
    states, errors = call.scan_again()
    state_grads = call.scan_back(do, final_grad, got.initial_grad, got.dv)
    got.y = kernels.Scanned(kernels.rows(got.o), do, kernels.rows(got.dv), errors, states, state_grads)
    return got, want, a, a.chunking.slots


def assert_twins(layout, **pairs):
    errors = {name: error(*pair) for name, pair in pairs.items()}
    assert all(e < (0.008 if layout == "gluon" else 2e-5) for e in errors.values()), errors


@pytest.mark.parametrize(("rule", "layout"), CASES[:4] + GLUON[:2])
def test_prepare(rule, layout):
    got, want, a, slots = run(rule, layout)
    queries, keys, writes = (a.split(rows.data) for rows in got.p[:3])
    if rule == "gdn":
        factors = got.p.factors[slots, ..., None].unbind(2)
        queries, keys, writes = queries * factors[0], keys * factors[1], writes * factors[2]
    assert_twins(
        layout,
        queries=(queries, want.p.queries),
        keys=(keys, want.p.keys),
        writes=(writes, want.p.writes),
        decay=(got.p.decay[slots, :, : a.k.shape[-1], None], want.p.decay),
        scores=(got.p.scores[slots], want.p.scores),
        inverse=(got.p.inverse[slots], want.p.inverse),
    )
    assert rule == "gdn" or got.p.closed_at.min() < 32


@pytest.mark.parametrize(("rule", "layout"), CASES + GLUON[:2])
def test_scan(rule, layout):
    got, want, a, slots = run(rule, layout)
    assert_twins(
        layout,
        o=(a.split(got.o), want.p.queries @ want.states + want.p.scores @ want.errors),
        final_state=(got.final_state, a.unsort_state(want.final_state)),
        states=(got.y.states[slots].mT, want.states),
        errors=(a.split(got.y.errors.data), want.errors),
    )


@pytest.mark.parametrize("rule", RULES)
def test_combine(rule):
    """A segment is a chunk here, so the segments start from the states of the twin's unsplit scan."""
    got, want, _, slots = run(rule, "split")
    assert_twins("split", starts=(got.call.saved.starts[slots].mT, want.states))


@pytest.mark.parametrize(("rule", "layout"), CASES + GLUON[:2])
def test_scan_back(rule, layout):
    got, want, a, slots = run(rule, layout)
    assert_twins(
        layout,
        dv=(a.split(got.dv), want.dv),
        initial_grad=(got.initial_grad, a.unsort_state(want.initial_grad)),
        state_grads=(got.y.state_grads[slots].mT, want.state_grads),
    )


@pytest.mark.parametrize(("rule", "layout"), CASES[:2])
def test_score_grads(rule, layout):
    got, want, a, slots = run(rule, layout)
    out, (dAqw, dAkw) = got.call.score_grads(got.y), twin.score_grads(want.errors, want.do * a.options.scale, -want.dv)
    assert_twins(
        layout,
        queries=(out.queries[slots], dAqw.tril(-1)),
        keys=(out.keys[slots], dAkw.tril(-1)),
        diagonal=(out.rows[slots, :, 0], dAqw.diagonal(dim1=-2, dim2=-1)),
    )


@pytest.mark.parametrize(("rule", "layout"), CASES + GLUON)
def test_grads(rule, layout):
    got, want, a, _ = run(rule, layout)
    grads = twin.grads(a, want.p, want.states, want.state_grads, want.errors, want.do, want.dv)
    pairs = zip(Tensors._fields, got.call.grads(got.y), grads, strict=False)
    assert_twins(layout, **{name: (ours, theirs) for name, ours, theirs in pairs if theirs is not None})
