"""Each stage of the chunked ops against its reference, in float32 so that a slip cannot hide in the rounding.

The Gluon kernels take only bfloat16.
"""

import functools
import types

import pytest
import torch

from fla.ops.inputs import Maps, Tensors, new_state
from fla.ops.reference import stages as reference
from fla.ops.reference.activations import Activated
from tests.ops.cases import RULES, TOKENS, draw, error, expected, upstream
from tests.ops.conftest import checked, choose_kernels

kernels = pytest.importorskip("fla.ops.kernels.chunk")
from fla.ops.kernels.grads import Scanned  # noqa: E402
from fla.ops.kernels.scan import ScanResults  # noqa: E402
from fla.ops.kernels.stages import Segments  # noqa: E402
from fla.ops.kernels.tiles import rows, states  # noqa: E402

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
    if rule in ("kda", "gdn2"):
        given["dt_bias"][:8] += 6  # Several levels in one block of channels
    x, rule, options = checked(rule, given)
    options = options._replace(split_size=64 if layout == "split" else 0)
    do, final_grad = upstream(x.v, 0), upstream(x.initial_state, 1)

    want = types.SimpleNamespace(a=(a := Activated(x, rule, options, 64)), p=reference.prepare(a), do=a.split(do))
    want.final_state, want.initial_grad = a.sort_state(x.initial_state), a.sort_state(final_grad)
    want.states, want.errors = reference.scan(a, want.p, a.v, want.final_state)
    want.state_grads, want.dv = reference.scan_back(a, want.p, want.do, want.initial_grad)

    call = kernels.Stages(x, rule, options, kernels.new_saved(x, rule, options))
    got = types.SimpleNamespace(call=call, final_state=new_state(x, options), initial_grad=new_state(x, options))
    got.o, got.dv, errors = (torch.full_like(x.v, torch.nan) for _ in range(3))
    start, end = states(x.initial_state, v_first=False), states(got.final_state, v_first=False)
    call.prepare(scores=True)
    if options.split_size:
        call.chain(call.maps(call.saved.transitions), call.segments, start, call.saved.starts, end, back=False)
        start, end = states(call.saved.starts), None
    got.p, chunk_states = call.prepared(), call.new_chunk_states()
    call.scan(start, ScanResults(end, rows(got.o)))
    call.scan(start, ScanResults(states=chunk_states, errors=rows(errors)))
    start, end = states(final_grad, v_first=False), states(got.initial_grad, v_first=False)
    if options.split_size:
        starts = call.new_segment_states()
        call.chain(call.maps(call.saved.transitions, rows(do)), call.segments, start, starts, end, back=True)
        start, end = states(starts), None
    call.scan(start, ScanResults(end, rows(got.dv), state_grads := call.new_chunk_states()), rows(do))
    got.y = Scanned(rows(got.o), rows(do), rows(got.dv), rows(errors), chunk_states, state_grads)
    return got, want, a, a.chunking.slots


def assert_alike(layout, **pairs):
    errors = {name: error(*pair) for name, pair in pairs.items()}
    assert all(e < (0.008 if layout == "gluon" else 2e-5) for e in errors.values()), errors


@pytest.mark.parametrize(("rule", "layout"), CASES[:4] + GLUON[:2])
def test_prepare(rule, layout):
    got, want, a, slots = run(rule, layout)
    queries, keys, writes = (a.split(rows.data) for rows in got.p[:3])
    if rule == "gdn":
        factors = got.p.factors[slots, ..., None].unbind(2)
        queries, keys, writes = queries * factors[0], keys * factors[1], writes * factors[2]
    assert_alike(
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
    assert_alike(
        layout,
        o=(a.split(got.o), want.p.queries @ want.states + want.p.scores @ want.errors),
        final_state=(got.final_state, a.unsort_state(want.final_state)),
        states=(got.y.states[slots].mT, want.states),
        errors=(a.split(got.y.errors.data), want.errors),
    )


@pytest.mark.parametrize("rule", RULES)
def test_chain(rule):
    """A segment is a chunk here, so the segments start from the states of the reference's unsplit scan."""
    got, want, _, slots = run(rule, "split")
    assert_alike("split", starts=(got.call.saved.starts[slots].mT, want.states))


@pytest.mark.parametrize(("rule", "layout"), CASES + GLUON[:2])
def test_scan_back(rule, layout):
    got, want, a, slots = run(rule, layout)
    assert_alike(
        layout,
        dv=(a.split(got.dv), want.dv),
        initial_grad=(got.initial_grad, a.unsort_state(want.initial_grad)),
        state_grads=(got.y.state_grads[slots].mT, want.state_grads),
    )


@pytest.mark.parametrize(("rule", "layout"), CASES[:2])
def test_score_grads(rule, layout):
    got, want, a, slots = run(rule, layout)
    out, (dAqw, dAkw) = (
        got.call.score_grads(got.y),
        reference.score_grads(want.errors, want.do * a.options.scale, -want.dv),
    )
    assert_alike(
        layout,
        queries=(out.queries[slots], dAqw.tril(-1)),
        keys=(out.keys[slots], dAkw.tril(-1)),
        diagonal=(out.rows[slots, :, 0], dAqw.diagonal(dim1=-2, dim2=-1)),
    )


@pytest.mark.parametrize(("rule", "layout"), CASES + GLUON)
def test_grads(rule, layout):
    got, want, a, _ = run(rule, layout)
    grads = reference.gradients(a, want.p, want.states, want.state_grads, want.errors, want.do, want.dv)
    pairs = zip(Tensors._fields, got.call.totals(got.call.chunk_grads(got.y), rows(got.dv.clone())), grads, strict=True)
    assert_alike(layout, **{name: (ours, theirs) for name, ours, theirs in pairs if theirs is not None})


@pytest.mark.parametrize("rule", RULES)
def test_maps_chain_and_scan_run_apart(rule):
    """Two calls each hold a part of one sequence, as two ranks would, and only their maps pass between them."""
    given, cuts = draw(rule, T=90, H=1, K=48, V=16, dtype=torch.float32), (slice(0, 70), slice(70, 90))
    want, start = expected(given), given.pop("initial_state")
    do, final_grad = upstream(given["v"], 0), upstream(start, 1)
    calls, references = [], []
    for cut in cuts:
        x, value, options = checked(rule, {name: y[:, cut] for name, y in given.items() if name in TOKENS})
        calls.append(call := kernels.Stages(x, value, options, kernels.new_saved(x, value, options)))
        call.prepare(scores=True)
        references.append((a := Activated(x, value, options, 64), reference.prepare(a)))
    transitions = start.new_empty(2, 1, 1, *(1, 1) if rule == "gla" else (48, 48))

    for back, first, last, tokens in (False, start, "state", "o"), (True, final_grad, "dinitial_state", "dv"):
        grads = [do[:, cut] if back else None for cut in cuts]
        ours = [
            call.maps(M, dy if dy is None else rows(dy)) for call, M, dy in zip(calls, transitions, grads, strict=True)
        ]
        theirs = [
            reference.maps(a, p, dy if dy is None else a.split(dy))
            for (a, p), dy in zip(references, grads, strict=True)
        ]
        ours, theirs = (Maps(*map(torch.cat, zip(*maps, strict=True))) for maps in (ours, theirs))
        assert_alike("dense", transitions=(ours.transitions, theirs.transitions), shifts=(ours.shifts, theirs.shifts))

        starts, end, out = torch.empty_like(ours.shifts), torch.empty_like(first), torch.full_like(do, torch.nan)
        calls[0].chain(ours, Segments(None, 1, 2, 1), states(first, False), starts, states(end, False), back)
        their_starts, their_end = reference.chain(theirs, first[0].mT, back)
        assert_alike(
            "dense", starts=(starts, their_starts), end=(end, want[last]), theirs=(their_end.mT, want[last][0])
        )

        for call, state, cut, dy in zip(calls, starts.split(1), cuts, grads, strict=True):
            call.scan(states(state), ScanResults(tokens=rows(out[:, cut])), dy if dy is None else rows(dy))
        assert_alike("dense", tokens=(out * given.get("w", 1) if back else out, want[tokens]))
