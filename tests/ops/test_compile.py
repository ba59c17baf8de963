"""torch.library, torch.compile and CUDA graphs."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fla.ops import library
from fla.ops.inputs import GateOptions, GateTensors
from fla.ops.kda import fused_kda_gate, kda_gate_chunk_cumsum
from tests.ops.cases import DEVICE, IMPLS, RULES, assert_close, assert_same_bits, draw, floats, op, results, upstream
from tests.ops.conftest import checked

every_rule, every_impl = pytest.mark.parametrize("rule", RULES), pytest.mark.parametrize("impl", IMPLS)
dense_and_packed = pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
BACKEND = "inductor" if torch.cuda.is_available() else "aot_eager"


@pytest.fixture(autouse=True)
def cold_start():
    torch.compiler.reset()


def validated(rule, impl, grad=True, **shape):
    given = draw(rule, H=1, raw=True, **shape)
    return checked(rule, given | {name: y.requires_grad_(grad) for name, y in floats(given).items()}, impl)


def opcheck(function, *args):
    args = tuple(y.detach().requires_grad_(y.requires_grad) if torch.is_tensor(y) else y for y in args)
    assert set(torch.library.opcheck(function, args).values()) == {"SUCCESS"}


@every_rule
@every_impl
@dense_and_packed
def test_opcheck_chunk(rule, impl, packed):
    x, rule, options = validated(rule, impl, T=20, offsets=[0, 17, 19] if packed else None)
    opcheck(library.chunk, *x, *rule, *(options._replace(chunk_size=16, split_size=16) if packed else options))


@every_impl
def test_opcheck_the_other_ops(impl):
    x, rule, options = validated("kda", impl, T=4, offsets=[0, 3, 4])
    opcheck(library.step, *x, *rule, *options)
    gate, gate_options = (
        GateTensors(x.g, x.A_log, x.dt_bias.view(1, -1), x.cu_seqlens),
        GateOptions(impl, torch.float32, "softplus", 0.0, 16),
    )
    opcheck(library.gate, *gate, *gate_options)

    x, rule, options = validated("kda", impl, grad=False, T=4, offsets=[0, 3, 4])
    o, state, *saved = library.chunk(*x, *rule, *options)
    slots = torch.tensor([1, -1], device=DEVICE)
    opcheck(library.chunk, *x, *rule, *options._replace(output_states=True))
    opcheck(library.chunk_backward, *x, *rule, *options, o, saved, upstream(o, 0), upstream(state, 1))
    opcheck(library.gate_backward, x.g, x.A_log, x.dt_bias.view(1, -1), x.cu_seqlens, *gate_options, upstream(x.g, 0))
    opcheck(library.step_pooled, *x, *rule, *options, slots)
    opcheck(library.step_inplace, *x._replace(initial_state=None), *rule, *options, slots, x.initial_state)


def assert_compiles(function, inputs, graphs, **options):
    """Only the first inputs may compile a graph."""
    compiled = torch.compile(lambda **x: function(**x), fullgraph=True, backend=BACKEND, **options)
    for index, x in enumerate(inputs):
        with torch.compiler.set_stance("default" if index < graphs else "fail_on_recompile"):
            assert_close(results(compiled, x), results(function, x), share=0.01)


@every_rule
@every_impl
@dense_and_packed
def test_compile_with_a_dynamic_length(rule, impl, packed):
    inputs = [draw(rule, T=T, H=1, raw=True, offsets=[0, 37, T] if packed else None) for T in (130, 200, 70)]
    assert_compiles(op(rule, impl=impl), inputs, graphs=2)


@every_impl
@pytest.mark.parametrize(
    ("rule", "form", "options"),
    [
        ("kda", "fused_chunk", {"split_size": 16, "chunk_size": 16, "lower_bound": -5.0, "scale": 0.5}),
        ("gdn", "fused_chunk", {"cu_seqlens_cpu": torch.tensor([0, 7, 20])}),
        ("gla", "fused_chunk", {}),
        ("kda", "fused_recurrent", {}),
        ("gdn", "fused_recurrent", {"state_indices": torch.tensor([1, -1], device=DEVICE)}),
        ("gla", "fused_recurrent", {"reverse": True}),
    ],
)
def test_compile_the_other_forms_fully_dynamic(impl, rule, form, options):
    inputs = [draw(rule, T=T, H=1, raw=True, offsets=[0, 7, 20]) | options for T in (21, 23)]
    assert_compiles(op(rule, form, impl=impl), inputs, graphs=1, dynamic=True)


@every_impl
def test_compile_the_gates(impl):
    def gates(g, A_log, dt_bias, cu_seqlens):
        summed = kda_gate_chunk_cumsum(g, A_log, 16, dt_bias=dt_bias, cu_seqlens=cu_seqlens, impl=impl)
        return fused_kda_gate(g.flatten(2), A_log, 64, dt_bias, impl=impl), summed

    inputs = [draw("kda", T=T, dtype=torch.float32, raw=True, offsets=[0, 7, T]) for T in (20, 40, 50)]
    assert_compiles(gates, [{n: x[n] for n in ("g", "A_log", "dt_bias", "cu_seqlens")} for x in inputs], graphs=2)


@every_impl
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("fused_recurrent", {"inplace_final_state": True, "state_indices": torch.tensor([1, 0], device=DEVICE)}),
        ("fused_recurrent", {"state_indices": torch.tensor([-1, 0], device=DEVICE)}),
        ("chunk", {"return_intermediate_states": True}),
    ],
)
def test_compile_inference(impl, form, options):
    function, eager, traced = (
        op("gdn", form, impl=impl, **options),
        *(draw("gdn", T=9, offsets=[0, 4, 9]) for _ in "ab"),
    )
    got = torch.compile(lambda **x: function(**x), fullgraph=True, backend=BACKEND)(**traced)
    assert all(map(torch.equal, got, function(**eager)))
    assert_same_bits(traced, eager)


@pytest.mark.gpu
@every_rule
def test_compile_a_sequence_that_splits_by_itself(rule):
    assert_compiles(op(rule), [draw(rule, T=T) for T in (2100, 4100, 9000)], graphs=2)


@every_impl
@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
def test_a_tracer_records_the_op(impl, form):
    function, x, other = op("gdn", form, impl=impl), draw("gdn", T=9), draw("gdn", T=9, seed=1)
    assert all(map(torch.equal, make_fx(lambda x: function(**x))(x)(other), function(**other)))


def test_meta_tensors():
    o, state = op("kda")(**{name: y.to("meta") for name, y in draw("kda", V=32).items()})
    assert (o.shape, state.shape, o.is_meta) == ((1, 130, 2, 32), (1, 2, 64, 32), True)


@pytest.mark.gpu
@every_rule
@pytest.mark.parametrize(("form", "options"), [("chunk", {}), ("chunk", {"split_size": 64}), ("fused_recurrent", {})])
@dense_and_packed
def test_cuda_graphs(rule, form, options, packed):
    """Capture fails on any wait for the device."""
    function = op(rule, form, **options)
    x, other = (draw(rule, offsets=cuts if packed else None, seed=cuts[1]) for cuts in ([0, 37, 130], [0, 100, 120]))
    leaves = {name: y.requires_grad_() for name, y in floats(x).items()}
    grads = [upstream(x["v"], 0), upstream(x["initial_state"], 1)]

    def run():
        o, state = function(**x)
        found = torch.autograd.grad([o, state], list(leaves.values()), grads)
        return {"o": o, "state": state} | {f"d{name}": y for name, y in zip(leaves, found, strict=True)}

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        got = run()
    for name, y in x.items():
        y.detach().copy_(other[name])
    graph.replay()
    assert_same_bits(got, results(function, other))
