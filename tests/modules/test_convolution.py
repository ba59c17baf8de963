from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from fla.modules.convolution import ShortConvolution, causal_conv1d, causal_conv1d_update
from fla.modules.convolve import convolve
from fla.modules.inputs import Branch, ConvolveOptions
from tests.layers.common import assert_agree


def draw(device, *shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def by_conv1d(x, weight, bias, residual, state):
    line = torch.cat([state, x.mT], dim=2).double()
    y = F.conv1d(line, weight.double()[:, None], bias.double(), groups=len(weight))[..., 1:]
    return F.silu(y).mT + residual, line[..., -weight.shape[1] :]


def assert_same_with_gradients(actual, expected, inputs, tolerance):
    output_grads = [torch.randn_like(output) for output in actual]
    ours, exact = (torch.autograd.grad(outputs, inputs, output_grads) for outputs in (actual, expected))
    for result, wanted in zip((*actual, *ours), (*expected, *exact), strict=True):
        assert_agree(result, wanted, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize(("length", "width"), [(30, 4), (65, 4), (2, 4), (1, 3), (9, 1), (35, 7)])
def test_dense(device, impl, length, width, dtype, tolerance):
    inputs = draw(device, (2, length, 24), (24, width), (24,), (2, length, 24), (2, 24, width), dtype=dtype)
    actual = causal_conv1d(*inputs, output_final_state=True, activation="silu", impl=impl)
    assert actual[0].dtype == actual[1].dtype == dtype
    assert_same_with_gradients(actual, by_conv1d(*inputs), inputs, tolerance)


@pytest.mark.parametrize("offsets", [[0, 0, 1, 66, 66, 130], [0, 2, 40, 100], [0, 31, 64, 64, 97, 97]])
def test_packed(device, impl, offsets):
    inputs = x, weight, bias, residual, state = draw(
        device, (1, 130, 8), (8, 4), (8,), (1, 130, 8), (len(offsets) - 1, 8, 4)
    )
    with torch.no_grad():
        x[:, offsets[-1] :] = torch.nan
    cu_seqlens = torch.tensor(offsets, device=device, dtype=torch.int32)
    actual = causal_conv1d(*inputs, True, "swish", cu_seqlens=cu_seqlens, impl=impl)
    ys, states = zip(
        *(
            by_conv1d(x[:, a:b], weight, bias, residual[:, a:b], state[n, None])
            for n, (a, b) in enumerate(pairwise(offsets))
        ),
        strict=True,
    )
    expected = F.pad(torch.cat(ys, dim=1), (0, 0, 0, 130 - offsets[-1])), torch.cat(states)
    assert_same_with_gradients(actual, expected, inputs, 1e-5)


def test_thousands_of_sequences(device):
    x, weight = draw(device, (2050, 16, 32), (32, 4))
    y, state = causal_conv1d(x, weight, output_final_state=True)
    cu_seqlens = torch.arange(2051, device=device) * 16
    packed = causal_conv1d(x.view(1, -1, 32), weight, output_final_state=True, cu_seqlens=cu_seqlens)
    assert_agree(packed[0].view(y.shape), y, 1e-6)
    assert torch.equal(packed[1], state)
    before = x[:, 11:15].mT.detach().clone()
    assert_agree(causal_conv1d_update(x[:, 15], before, weight=weight)[0], y[:, 15], 1e-6)


@pytest.mark.parametrize("shape", [(3, 8), (3, 1, 8), (1, 3, 8)])
@torch.no_grad()
def test_update_shifts_the_cache_in_place(device, impl, shape):
    x, weight, bias, residual, cache = draw(device, (3, 1, 8), (8, 4), (8,), (3, 1, 8), (3, 8, 4))
    expected, expected_cache = by_conv1d(x, weight, bias, residual, cache)
    y, returned = causal_conv1d_update(x.view(shape), cache, residual.view(shape), weight, bias, "silu", impl=impl)
    assert_agree(y, expected.reshape(shape), 1e-5)
    assert returned is cache and torch.equal(cache.double(), expected_cache)


def test_module(device, impl):
    conv, (x,) = ShortConvolution(8, 4, bias=True, device=device, impl=impl), draw(device, (2, 10, 8))
    assert isinstance(conv, torch.nn.Conv1d) and conv.weight.shape == (8, 1, 4)
    mask = torch.arange(20, device=device).view(2, 10) % 3 > 0
    y, nothing = conv(x, mask=mask, use_precomputed=False)
    assert nothing is None
    assert_agree(y, by_conv1d(x * mask[..., None], conv.weight[:, 0], conv.bias, 0, x.new_zeros(2, 8, 4))[0], 1e-5)

    cache = conv(x[:, :9], output_final_state=True)[1].detach()
    before = cache.clone()
    step, new_cache = conv(x[:, 9:], cache=cache, output_final_state=True)
    assert torch.equal(cache, before)
    assert_agree(step, conv(x)[0][:, 9:], 1e-5)
    with torch.no_grad():
        assert conv(x[:, 9:], cache=cache)[1] is cache
    assert torch.equal(cache, new_cache)


@pytest.mark.parametrize("used", ["y", "state"])
def test_gradients_from_one_result(device, impl, used):
    inputs = x, weight, state = draw(device, (2, 3, 8), (8, 4), (2, 8, 4))
    actual = causal_conv1d(x, weight, None, None, state, True, "silu", impl=impl)
    expected, index = by_conv1d(x, weight, x.new_zeros(8), 0, state), ["y", "state"].index(used)
    assert_same_with_gradients([actual[index]], [expected[index]], inputs if used == "y" else [x, state], 1e-5)


def test_strided_tensors_and_no_tokens(device, impl):
    x, weight, cache = (y.mT for y in draw(device, (2, 8, 1), (4, 8), (2, 4, 8)))
    y, state = causal_conv1d(x[:, :0], weight, initial_state=cache, output_final_state=True, impl=impl)
    assert y.shape == (2, 0, 8) and torch.equal(state, cache)
    expected, expected_cache = by_conv1d(x, weight, x.new_zeros(8), 0, cache)
    with torch.no_grad():
        assert_agree(causal_conv1d_update(x, cache, weight=weight, activation="silu", impl=impl)[0], expected, 1e-5)
    assert torch.equal(cache.double(), expected_cache)


def test_an_update_can_be_differentiated(device, impl):
    x, weight, cache = draw(device, (2, 1, 8), (8, 4), (2, 8, 4))
    actual = causal_conv1d_update(x, cache.clone(), weight=weight, activation="silu", impl=impl)
    assert_same_with_gradients(actual, by_conv1d(x, weight, x.new_zeros(8), 0, cache), [x, weight, cache], 1e-5)


def check_branches(device, dtype, batch, length, widths, tolerance, run=convolve):
    branches = [Branch(*draw(device, (batch, length, D), (D, 4), (D,), (batch, D, 4), dtype=dtype)) for D in widths]
    ys, states = run(branches, ConvolveOptions(silu=True, output_final_state=True), "fused")
    expected = zip(*(by_conv1d(x, weight, bias, 0, state) for x, weight, bias, state in branches), strict=True)
    inputs = [y for branch in branches for y in branch]
    assert_same_with_gradients([*ys, *states], [y for part in expected for y in part], inputs, tolerance)


def test_several_in_one_launch(device):
    check_branches(device, torch.float32, 2, 33, (1030, 16, 600), 1e-5)


def test_several_under_compile(device):
    torch.compiler.reset()
    run = torch.compile(convolve, fullgraph=True, backend="aot_eager")
    for length in (5, 9):
        check_branches(device, torch.float32, 2, length, (16, 24), 1e-5, run)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 4e-3), (torch.float16, 5e-4)])
def test_real_sizes(device, dtype, tolerance):
    check_branches(device, dtype, 3, 4001, (1024, 1024, 2048), tolerance)


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements(device):
    x, weight = torch.randn(9, 32768, 8192, device=device, dtype=torch.bfloat16), torch.randn(8192, 4, device=device)
    assert torch.equal(causal_conv1d(x, weight)[0][-1:], causal_conv1d(x[-1:], weight)[0])


def test_what_the_kernel_cannot_take_is_refused(device):
    x = torch.ones(1, 6, 8, device=device)
    for message, inputs in {"width up to 32": (x, x.new_ones(8, 33)), "float64": (x.double(), x[0].T)}.items():
        with pytest.raises(ValueError, match=message):
            causal_conv1d(*inputs, impl="fused")


@pytest.mark.parametrize("packed", [False, True])
def test_steps_match_a_whole_pass(device, impl, packed):
    module = ShortConvolution(8, 4, bias=True, impl=impl).to(device).requires_grad_(False)
    x, residual = (y.detach() for y in draw(device, (3, 6, 8), (3, 6, 8)))
    want, final = module(x, residual, output_final_state=True)
    shape, cu_seqlens, cache = (1, 3, 8) if packed else (3, 1, 8), torch.arange(4) if packed else None, None
    for t in range(6):
        y, cache = module.step(x[:, t].view(shape), residual[:, t].view(shape), cache, t == 0, cu_seqlens)
        assert_agree(y, want[:, t].view(shape))
    assert torch.equal(cache, final)


def test_bad_input_is_refused():
    x, weight, cu_seqlens = torch.ones(1, 6, 8), torch.ones(8, 4), torch.tensor([0, 6])
    for message, call in {
        "activation": lambda: ShortConvolution(8, 4, activation="relu"),
        "not both": lambda: ShortConvolution(8, 4)(x, mask=torch.ones(1, 6), cu_seqlens=cu_seqlens),
        "bias must be": lambda: causal_conv1d(x, weight, weight[0]),
        "impl": lambda: ShortConvolution(8, 4, impl="auto"),
        "weight": lambda: causal_conv1d(x, weight[:3]),
        "state must be": lambda: causal_conv1d(x, weight, initial_state=torch.ones(1, 8, 3)),
        "batch of 1": lambda: causal_conv1d(x.view(2, 3, 8), weight, cu_seqlens=cu_seqlens),
        "cu_seqlens": lambda: causal_conv1d(x, weight, cu_seqlens=cu_seqlens + 1),
        "cp_context": lambda: causal_conv1d(x, weight, cp_context=object()),
        "one token for each sequence": lambda: ShortConvolution(8, 4).step(x, None, None),
        "one token": lambda: causal_conv1d_update(x, torch.ones(1, 8, 4), weight=weight),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_forward_mode_is_refused(device, impl):
    x, tangent = (y.detach() for y in draw(device, (2, 9, 8), (2, 9, 8)))
    module = ShortConvolution(8, 4, activation=None, impl=impl).to(device)
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: module(x)[0], (x,), (tangent,))
