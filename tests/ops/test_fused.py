"""The fused kernels. `--kernels fused` gives them all the other tests too."""

import itertools
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch

from fla.runtime import card
from tests.ops.cases import DEVICE, LAYOUTS, TOKENS, assert_matches, assert_same_bits, draw, floats, op, results
from tests.ops.conftest import checked, choose_kernels, spy_on_launches
from tests.ops.test_compile import assert_compiles
from tests.ops.test_plan import Broken, break_kernel
from tests.ranks import LENGTHY

plan = pytest.importorskip("fla.ops.kernels.plan")
FUSED = {"gdn": ["head_forward", "head_backward"], "kda": ["channel_forward", "channel_backward"]}
LONG_AND_SHORT = [0, 0, 1, 65, 9000, 9064, 9300, 9300, 9950, 13000, 13333, 14000]  # The row goes on past the last.
both_rules = pytest.mark.parametrize("rule", FUSED)


def fuse(monkeypatch, multiprocessors=None, kernels="fused"):
    """Returns a function that lists the kernels launched since."""
    choose_kernels(kernels, monkeypatch)
    if card.card_of(DEVICE).capability != 90:
        pytest.skip("only Hopper has fused kernels")
    if multiprocessors:
        small = card.card_of(DEVICE)._replace(multiprocessors=multiprocessors)
        monkeypatch.setattr(card, "card_of", lambda device: small)
    launched = spy_on_launches(monkeypatch)
    return lambda: [name for name, _ in launched()]


def lasting(rule, **sizes):
    """Inputs that decay so slowly that a state handed on wrongly shows."""
    x = draw(rule, **{"H": 1, "K": 128, "V": 128} | sizes)
    return x | ({"dt_bias": x["dt_bias"] - 2} if "dt_bias" in x else {"g": x["g"] / 20})


@both_rules
def test_whole_sequences(rule, monkeypatch):
    launched = fuse(monkeypatch, multiprocessors=2)
    assert_matches(op(rule, impl="fused"), lasting(rule, T=300, HV=2, raw=True))
    kda = ["channel_prepare", "channel_forward", "divide", "channel_backward"]
    assert launched() == (kda if rule == "kda" else FUSED[rule])


@both_rules
def test_a_packed_row_with_run_ups_and_states_handed_over(rule, monkeypatch):
    launched = fuse(monkeypatch, multiprocessors=10)
    assert_matches(op(rule, impl="fused"), lasting(rule, T=650, HV=2, K=96, V=80, offsets=[0, 0, 100, 530, 640]))
    assert {"divide", "prepare_run_ups", "run_up", *FUSED[rule]} <= set(launched())


@pytest.mark.parametrize(
    ("rule", "raw"),
    [("gdn", True), *(pytest.param(*case, marks=LENGTHY) for case in (("gdn", False), ("kda", True), ("kda", False)))],
)
def test_run_ups_change_no_bit(rule, raw, monkeypatch):
    """It takes many chunks for the last bit of a factor to tip a rounding."""
    x = lasting(rule, T=1536, H=2, raw=raw)
    x |= {"dt_bias": x["dt_bias"] - 2} if raw else {}
    fuse(monkeypatch, multiprocessors=2)
    whole = results(op(rule, impl="fused"), x)
    launched = fuse(monkeypatch, multiprocessors=24)
    assert_same_bits(results(op(rule, impl="fused"), x), whole)
    assert launched().count("run_up") == 2


@pytest.mark.parametrize(
    ("rule", "forward"),
    [
        ("gdn", "fused"),
        ("gdn", "gluon"),
        *(pytest.param(*case, marks=LENGTHY) for case in (("gdn", "triton"), ("kda", "fused"))),
    ],
)
def test_documents_that_start_from_zero_keep_no_first_state(rule, forward, monkeypatch):
    """So the empty documents that pad a CUDA graph's offsets cost no states."""
    launched, sizes = fuse(monkeypatch, multiprocessors=3), []
    x, function = lasting(rule, T=330, offsets=[0, 0, 5, 70, 134, 330, 330, 330], state=False), op(rule, impl="fused")

    def differentiate_with_other_kernels(**x):
        with (
            monkeypatch.context() as patch,
            torch.autograd.graph.saved_tensors_hooks(lambda y: sizes.append(y.shape) or y, lambda y: y),
        ):
            if forward != "fused":
                patch.setattr(plan, "failures", {"fused" if forward == "gluon" else "scans": "a test chose others"})
            return function(**x)

    assert_matches(differentiate_with_other_kernels, x)
    assert (6, 1, 128, 128) in sizes and launched()[-1] == FUSED[rule][1]
    assert (FUSED[rule][0] in launched()) == (forward == "fused")


def test_strong_gates_whose_two_blocks_of_channels_close_at_different_levels(monkeypatch):
    fuse(monkeypatch, multiprocessors=1)
    x = draw("kda", T=70, H=1, K=128, V=128, gates="strong")
    x["g"][:, :40, :, :64] /= 100
    x["g"][:, 40:, :, 64:] /= 100
    assert_matches(op("kda", impl="fused"), x)


@pytest.mark.parametrize("rule", ["gdn", pytest.param("kda", marks=LENGTHY)])
def test_the_backward_takes_a_split_sequences_segments(rule, monkeypatch):
    launched = fuse(monkeypatch, multiprocessors=4)
    assert_matches(op(rule, impl="fused", split_size=128), lasting(rule, T=300))
    assert "chain" in launched() and launched()[-1] == FUSED[rule][1]


@pytest.mark.parametrize(
    ("rule", "kernel"),
    [pytest.param(rule, name, marks=[] if rule == "gdn" else LENGTHY) for rule in FUSED for name in FUSED[rule]],
)
def test_the_stages_take_over_if_one_fails(rule, kernel, monkeypatch):
    fuse(monkeypatch, multiprocessors=1)
    fast = plan.load_gluon()
    fused = types.SimpleNamespace(**vars(fast.fused) | {kernel: Broken()})
    monkeypatch.setattr(plan, "load_gluon", lambda: types.SimpleNamespace(**vars(fast) | {"fused": fused}))
    monkeypatch.setattr(plan.compiler, "RELEASE", "99.0.0")
    with pytest.warns(UserWarning, match="no fused kernels"):
        assert_matches(op(rule, impl="fused"), lasting(rule, T=70, raw=True))
    assert plan.failures.keys() == {"fused"}


def test_a_prepare_that_fails_takes_kdas_fused_kernels_with_it(monkeypatch):
    fuse(monkeypatch, multiprocessors=1)
    break_kernel("channel_prepare", "99.0.0", monkeypatch)
    with pytest.warns(UserWarning, match="plain Triton kernels for prepare"):
        assert_matches(op("kda", impl="fused"), lasting("kda", T=70))


def test_running_out_of_memory_is_no_failure_to_compile(monkeypatch):
    fuse(monkeypatch, multiprocessors=3)
    monkeypatch.setattr(plan.compiler, "RELEASE", "99.0.0")
    monkeypatch.setattr("fla.ops.kernels.fused.like", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        op("gdn", impl="fused")(**lasting("gdn", T=70))
    assert not plan.failures


def test_a_graph_that_was_exported_without_gradients_gives_them(monkeypatch):
    fuse(monkeypatch, multiprocessors=1)

    class Call(torch.nn.Module):
        def forward(self, x):
            return op("gdn", impl="fused")(**x)

    x = lasting("gdn", T=70)
    exported = torch.export.export(Call(), (x,)).module()
    assert_matches(lambda **given: exported(given), x)


def test_offsets_of_no_document(monkeypatch):
    fuse(monkeypatch, multiprocessors=2)
    found = results(op("gdn", impl="fused"), lasting("gdn", T=130, offsets=[0]))
    assert not any(y.any() for y in found.values()) and found["dq"].shape[1] == 130


@pytest.mark.parametrize(
    ("call", "forward", "backward"),
    [
        ({}, True, True),
        ({"B": 1, "T": 32768, "offsets": range(0, 32769, 1024)}, True, True),
        ({"B": 1, "T": 32768, "offsets": [0, 100, 32768]}, False, True),  # Its run-ups would be long.
        ({"B": 1, "T": 8192, "offsets": range(0, 8193, 512)}, False, True),
        ({"B": 1, "T": 512}, False, False),
        ({"K": 64}, False, False),
        ({"V": 256}, False, False),
        ({"dtype": torch.float16}, False, False),
        ({"capability": 100}, False, False),
    ],
)
@pytest.mark.parametrize("rule", [*FUSED, "gdn2"])
def test_when_they_are_chosen(rule, call, forward, backward, monkeypatch):
    sizes = {"B": 8, "T": 4096, "H": 16, "K": 128, "V": 128} | call
    chosen, B, T = card.Card(sizes.pop("capability", 90), 132, 227 * card.KIB), sizes.pop("B"), sizes.pop("T")
    choose_kernels("gluon", monkeypatch)
    monkeypatch.setattr(card, "card_of", lambda device: chosen)
    offsets = sizes.pop("offsets", None)
    x = {name: y.expand(B, T, *y.shape[2:]) for name, y in draw(rule, T=1, state=False, **sizes).items()}
    found = plan.plan_call(
        *checked(rule, x | ({"cu_seqlens": torch.tensor(offsets, device=DEVICE)} if offsets else {}))
    )
    wanted = {"gdn": (forward, backward), "kda": (forward, forward), "gdn2": (False, False)}[rule]
    assert (found.fused_forward is not None, found.fused_backward is not None) == wanted


@pytest.mark.parametrize("rule", [pytest.param(rule, marks=LENGTHY) for rule in FUSED])
def test_compiled_and_replayed_on_other_tensors(rule, replays, monkeypatch):
    fuse(monkeypatch, multiprocessors=3)
    inputs = [lasting(rule, T=T, offsets=[0, 37, T]) for T in (140, 200, 270)]
    assert_compiles(function := op(rule, impl="fused"), inputs, graphs=2)
    for seed in range(4):
        assert_matches(function, lasting(rule, T=140, offsets=[0, 30 * seed, 140], seed=seed))
    assert replays


@pytest.mark.gpu
@both_rules
@pytest.mark.parametrize("gates", ["mild", "strong"])
def test_a_documents_bits_depend_on_nothing_else(rule, gates, monkeypatch):
    """Not on NaN in its neighbours, nor on where the shares cut it. Its outputs are those of the stages."""
    launched = fuse(monkeypatch, kernels="gluon")
    x = lasting(rule, T=14100, H=8, HV=16, raw=True, gates=gates, offsets=LONG_AND_SHORT)
    first = results(function := op(rule), x)
    assert set(FUSED[rule]) <= set(launched())
    for _ in range(10):
        assert_same_bits(results(function, x), first)
    for parity in 0, 1:
        spoiled, documents = {name: x[name].clone() for name in TOKENS if name in x}, []
        for n, (start, end) in enumerate(itertools.pairwise([*LONG_AND_SHORT, 14100])):
            if n % 2 == parity and end <= LONG_AND_SHORT[-1]:
                documents.append(slice(start, end))
            else:
                for y in spoiled.values():
                    y[:, start:end] = torch.nan
        got = results(function, x | spoiled)
        for name, tokens in itertools.product(("o", "dq", "dk", "dv", "dg", "dbeta"), documents):
            assert torch.equal(got[name][:, tokens], first[name][:, tokens]), (name, tokens)

    fuse(monkeypatch, multiprocessors=28)  # Other cuts
    assert_same_bits(results(function, x), first)
    monkeypatch.setattr(plan, "failures", {"fused": "a test chose the stages"})
    stages = op(rule, split_size=0)(**x)
    assert torch.equal(stages[0], first["o"]) and torch.equal(stages[1], first["state"])


@pytest.mark.skipif(DEVICE.type == "cuda", reason="it watches the interpreter")
@pytest.mark.parametrize("training", [False, True])
def test_every_signal_is_awaited(training, monkeypatch):
    from tests.ops.gluon_stand_in import Signal

    fuse(monkeypatch, multiprocessors=1)
    for name in "init", "wait":
        monkeypatch.setattr(Signal, name, mock.create_autospec(method := getattr(Signal, name), side_effect=method))
    x, function = lasting("gdn", T=256), op("gdn", impl="fused")
    results(function, x) if training else function(**x)
    made, awaited = (
        {call.args[0].numbers.ctypes.data for call in spy.mock_calls} for spy in (Signal.init, Signal.wait)
    )
    assert made and made == awaited


@pytest.mark.gpu
@both_rules
@pytest.mark.parametrize("training", [False, True])
def test_another_process_on_the_gpu_changes_no_bit(rule, training, monkeypatch):
    """The two take turns of a few milliseconds. With a long queue, a turn ends in the middle of a kernel."""
    launched, function = fuse(monkeypatch, kernels="gluon"), op(rule)
    x = draw(rule, T=512, H=16, K=128, V=128, state=False)
    x = {name: y.repeat(9, 8, *[1] * (y.ndim - 2)).requires_grad_(training) for name, y in x.items()}

    def call():
        o = function(**x)[0]
        return o, *(torch.autograd.grad(o, list(x.values()), x["v"]) if training else ())

    first = call()
    assert set(FUSED[rule][: 1 + training]) <= set(launched())
    monkeypatch.undo()  # The spy would keep every call's tensors.
    choose_kernels("gluon", monkeypatch)
    spin = "import torch\nwhile True: torch.cuda._sleep(10**7); torch.cuda.synchronize(); print(flush=True)"
    with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            differing = sum((got != want).sum() for _ in range(200) for got, want in zip(call(), first, strict=True))
            assert differing == 0
        finally:
            other.kill()


@pytest.mark.gpu
@both_rules
@pytest.mark.parametrize("offsets", [None, [0, 0, 1, 65, 700, 764, 764, 1000]], ids=["dense", "packed"])
def test_a_full_card_matches(rule, offsets, monkeypatch):
    launched = fuse(monkeypatch)
    B, T = (1, 1010) if offsets else (8, 200)
    assert_matches(op(rule), lasting(rule, B=B, T=T, H=8, HV=16, raw=True, offsets=offsets))
    assert set(FUSED[rule]) <= set(launched())


@pytest.mark.gpu
@both_rules
def test_a_cuda_graph_follows_new_offsets(rule, monkeypatch):
    fuse(monkeypatch, kernels="gluon")
    x, function = lasting(rule, T=14100, H=8, HV=16, raw=True, offsets=LONG_AND_SHORT), op(rule)
    leaves, do = [y.requires_grad_() for y in floats(x).values()], torch.randn_like(x["v"])

    def step():
        o, state = function(**x)
        return o.detach(), state.detach(), *torch.autograd.grad((o, state), leaves, (do, state.detach()))

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            captured = step()
        for offsets in range(0, 14100, 1281), [0] * 11 + [14100]:
            x["cu_seqlens"].copy_(torch.tensor(offsets))
            graph.replay()
            assert all(map(torch.equal, captured, step()))


@pytest.mark.parametrize("layout", [pytest.param(name, marks=LENGTHY) for name in (*LAYOUTS, "one token repeated")])
def test_strides_change_no_bit(layout, monkeypatch):
    fuse(monkeypatch, multiprocessors=4)
    x, function = lasting("gdn", B=2, T=70, H=2), op("gdn", impl="fused")
    arrange = LAYOUTS.get(layout, lambda y: y[:, :1].expand_as(y))
    x |= {name: arrange(x[name]) for name in "qkv"}
    assert_same_bits(results(function, x), results(function, x | {name: x[name].contiguous() for name in "qkv"}))


def test_a_view_past_the_copy_engines_reach_is_copied():
    from fla.ops.kernels.stages import within_reach

    for batch, copied in (2**33 - 2**20, False), (2**33, True):
        x = torch.empty_strided((2, 64, 1, 128), (batch, 128, 128, 1), device="meta")
        assert within_reach(x).is_contiguous() == copied


@pytest.mark.gpu
@both_rules
def test_short_chunks_at_the_edges_of_mapped_memory(rule, monkeypatch):
    """Freeing a tensor's neighbours unmaps them. The engine must touch nothing there, even for what sticks out."""
    fuse(monkeypatch)
    x, function = lasting(rule, T=70, offsets=[0, 5, 70]), op(rule)
    want = results(function, x)
    buffer = [x["q"].new_empty(2**24) for _ in range(3)][1]
    torch.cuda.empty_cache()
    size = x["q"].numel()
    x["q"], x["k"] = (
        place.view_as(x[name]).copy_(x[name]) for name, place in (("q", buffer[:size]), ("k", buffer[-size:]))
    )
    assert_same_bits(results(function, x), want)
