"""KDA's wide scans, which make Qg, Kg and Wd themselves. `--kernels wide` gives them all the other tests too."""

import pytest
import torch

from fla.ops.checks import Common
from fla.ops.dispatch import Chunks, check_chunk
from fla.ops.inputs import Tensors
from fla.ops.which import RULES
from fla.runtime import card
from tests.ops.cases import DEVICE, assert_matches, assert_same_bits, draw, floats, op, results
from tests.ops.conftest import checked, choose_kernels, spy_on_launches
from tests.ops.test_compile import assert_compiles
from tests.ops.test_plan import break_kernel
from tests.ranks import LENGTHY

plan = pytest.importorskip("fla.ops.kernels.plan")
WIDE_STEP = [("channel_prepare", 4), ("scan", 8), ("scan", 8), ("scan_back", 8), ("channel_grads", 4)]
ODD = {"T": 200, "H": 1, "K": 96, "V": 80, "offsets": [0, 0, 190, 195], "raw": True}


def test_matches(monkeypatch):
    choose_kernels("wide", monkeypatch)
    launched = spy_on_launches(monkeypatch)
    assert_matches(op("kda", impl="fused"), draw("kda", **ODD))
    assert launched() == WIDE_STEP


@pytest.mark.gpu
@pytest.mark.parametrize(
    "call",
    [
        ODD,
        {"B": 2, "T": 1000},
        {"B": 2, "T": 330, "HV": 4, "raw": True, "gates": "strong", "state": False},
        {"T": 330, "raw": True, "lower_bound": -5.0, "state_v_first": True},
        {"T": 330, "raw": True, "dtype": torch.float16},
        {"T": 330, "K": 80, "V": 112, "dtype": torch.float16},
    ],
)
def test_they_change_no_bit(call, monkeypatch):
    x, function = draw("kda", **{"K": 128, "V": 128} | call), op("kda", impl="fused")
    x["g"][:, 64:128] /= 100
    choose_kernels("gluon", monkeypatch)
    narrow = results(function, x)
    choose_kernels("wide", monkeypatch)
    launched = spy_on_launches(monkeypatch)
    assert_same_bits(assert_matches(function, x), narrow)
    assert launched() == WIDE_STEP


@pytest.mark.gpu
@pytest.mark.parametrize("raw", [False, True])
def test_a_full_card_chooses_them_and_repeats_its_bits(raw, monkeypatch):
    if card.card_of(DEVICE).capability != 90:
        pytest.skip("only Hopper has wide scans")
    choose_kernels("gluon", monkeypatch)
    x, function = draw("kda", B=8, T=1000, H=16, K=128, V=128, raw=raw), op("kda")
    launched = spy_on_launches(monkeypatch)
    first = results(function, x)
    assert launched() == WIDE_STEP
    for _ in range(10):
        assert_same_bits(results(function, x), first)
    one = results(function, x | {name: y[:1] for name, y in floats(x).items() if y.ndim > 2})
    assert torch.equal(one["o"], first["o"][:1])


@pytest.mark.parametrize(
    ("call", "wide"),
    [
        ({}, True),
        ({"B": 5}, True),
        ({"B": 16, "K": 96, "dtype": torch.float16}, True),
        ({"B": 4}, False),
        ({"B": 9}, False),  # The second wave would be almost empty.
        ({"B": 1, "offsets": list(range(9))}, False),
        ({"K": 64}, False),
        ({"V": 256}, False),
        ({"dtype": torch.float32}, False),
        ({"rule": "gdn"}, False),
        ({"rule": "gdn2"}, False),
        ({"capability": 100}, False),
    ],
)
def test_when_they_are_chosen(call, wide, monkeypatch):
    sizes = {"rule": "kda", "B": 8, "T": 8, "H": 16, "K": 128, "V": 128} | call
    chosen = card.Card(sizes.pop("capability", 90), 132, 227 * card.KIB)
    choose_kernels("gluon", monkeypatch)
    monkeypatch.setattr(card, "card_of", lambda device: chosen)
    assert plan.plan_call(*checked(sizes["rule"], draw(**sizes))).wide == wide


@pytest.mark.parametrize(
    "dtype", [torch.float64, *(pytest.param(x, marks=LENGTHY) for x in (torch.float32, torch.float16, torch.bfloat16))]
)
def test_gates_of_any_dtype(dtype, monkeypatch):
    choose_kernels("wide", monkeypatch)
    launched, x = spy_on_launches(monkeypatch), draw("kda", T=70, H=1, K=128, V=128)
    assert_matches(op("kda", impl="fused"), x | {"g": x["g"].to(dtype)})
    assert (launched() == WIDE_STEP) == (dtype != torch.float64)


@pytest.mark.parametrize(("traced", "run"), [("triton", "wide"), ("wide", "triton")])
def test_what_a_graph_saves_does_not_depend_on_where_it_runs(traced, run, monkeypatch):
    """torch.compile's disk cache hands a graph to processes with other settings, and to other cards."""
    choose_kernels(traced, monkeypatch)
    given = draw("kda", T=5, H=1, K=128, V=128)
    tensors = Tensors(**{name: y.requires_grad_() for name, y in given.items()})
    x, options = check_chunk(tensors, RULES["kda"], Common(impl="fused"), Chunks(disable_recompute=True))
    found = []
    for kernels in traced, run:
        choose_kernels(kernels, monkeypatch)
        found.append([y.shape for y in torch.ops.fla.chunk(*x, *RULES["kda"], *options)])
    assert found[0] == found[1] and options.saves_operands == (traced == "triton")
    assert not (options.saves_operands and plan.plan_call(x, RULES["kda"], options).wide)


@pytest.mark.parametrize("kernel", ["scan", pytest.param("scan_back", marks=LENGTHY)])
@pytest.mark.parametrize("disable_recompute", [pytest.param(False, marks=LENGTHY), True])
def test_the_plain_scans_take_over_if_one_fails(kernel, disable_recompute, monkeypatch):
    choose_kernels("wide", monkeypatch)
    break_kernel(kernel, "99.0.0", monkeypatch)
    with pytest.warns(UserWarning, match="plain Triton kernels for scans"):
        assert_matches(op("kda", impl="fused", disable_recompute=disable_recompute), draw("kda", T=70, H=1))


@pytest.mark.parametrize("disable_recompute", [pytest.param(value, marks=LENGTHY) for value in (False, True)])
def test_compiled(disable_recompute, monkeypatch):
    choose_kernels("wide", monkeypatch)
    x, function = draw("kda", H=1, K=128, V=128), op("kda", impl="fused", disable_recompute=disable_recompute)
    assert_same_bits(results(function, x), results(op("kda", impl="fused"), x))
    assert_compiles(function, [draw("kda", T=T, H=1, K=128, V=128) for T in (70, 130)], graphs=2)


@pytest.mark.parametrize(
    ("disable_recompute", "graphs"), [pytest.param(*case, marks=LENGTHY) for case in ((False, 1), (True, 2))]
)
def test_a_dynamic_batch_on_both_sides_of_the_choice(disable_recompute, graphs, monkeypatch):
    choose_kernels("gluon", monkeypatch)
    small = card.card_of(DEVICE)._replace(multiprocessors=6)
    if small.capability != 90:
        pytest.skip("only Hopper has wide scans")
    monkeypatch.setattr(card, "card_of", lambda device: small)
    torch.compiler.reset()
    function, traced = op("kda", impl="fused", disable_recompute=disable_recompute), []
    compiled = torch.compile(
        function, backend=lambda graph, _: traced.append(graph) or graph, dynamic=True, fullgraph=True
    )
    for B in 2, 3, 4:
        x, launched = draw("kda", B=B, T=7, H=1, K=128, V=128), spy_on_launches(monkeypatch)
        got = results(compiled, x)
        assert (("scan", 8) in launched()) == (B == 4)
        assert_same_bits(got, results(function, x))
    assert len(traced) == graphs
