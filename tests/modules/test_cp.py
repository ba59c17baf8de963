"""The convolution on real ranks, against one process."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fla.modules.convolution import ShortConvolution, causal_conv1d
from fla.ops.cp import build_cp_context
from tests.layers.common import assert_agree
from tests.ops.cases import DEVICE, upstream
from tests.ranks import BACKEND, DOCUMENTS, LENGTHY, collectives, context_of, joined, on_ranks, share, with_ranks

both_impls = pytest.mark.parametrize("impl", [pytest.param("fused", marks=LENGTHY), "reference"])


def draw(T, width, dtype=torch.float32):
    torch.manual_seed(T)
    shapes = {"x": (1, T, 6), "residual": (1, T, 6), "weight": (6, width), "bias": (6,)}
    return {name: torch.randn(shape).to(DEVICE, dtype) for name, shape in shapes.items()}


def results(function, x, dy):
    leaves = {name: y.detach().requires_grad_() for name, y in x.items()}
    y, state = function(**leaves, activation="silu")
    assert state is None
    return {"y": y} | dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True))


def assert_ranks_match(function, x, context, offsets, tolerance=1e-5):
    group, dy, by_token = context.group, upstream(x["x"], 0), ("y", "x", "residual")
    own = {name: share(y, group) if name in by_token else y for name, y in x.items()}
    got = joined(group, results(functools.partial(function, cp_context=context), own, share(dy, group)), by_token)
    whole = functools.partial(causal_conv1d, cu_seqlens=offsets, impl="reference")
    for name, want in results(whole, {name: y.double() for name, y in x.items()}, dy.double()).items():
        assert_agree(got[name], want, tolerance, name)


@both_impls
@on_ranks
def test_matches(group, impl):
    for documents in DOCUMENTS:
        context, offsets = context_of(group, documents, 11, conv_size=4)
        function = functools.partial(causal_conv1d, cu_seqlens=offsets, cu_seqlens_cpu=offsets.cpu(), impl=impl)
        with collectives() as sent:
            assert_ranks_match(function, draw(11 * group.size(), 4), context, offsets)
        assert sent == [3 * 6 * 4] * 2


@both_impls
@with_ranks(4)
@on_ranks
def test_the_shortest_shares_and_other_widths(group, impl):
    for length, width, conv_size in (3, 4, 4), (1, 2, 2), (2, 1, 1), (5, 2, 5), (40, 7, 7):
        for documents in "one across all ranks", "starting one token before a seam":
            context, offsets = context_of(group, documents, length, conv_size)
            assert_ranks_match(functools.partial(causal_conv1d, impl=impl), draw(4 * length, width), context, offsets)


@both_impls
@with_ranks(2)
@on_ranks
def test_bfloat16_under_checkpointing(group, impl):
    context, offsets = context_of(group, "ending one token after a seam", 11, conv_size=4)
    function = functools.partial(checkpoint, causal_conv1d, use_reentrant=False, impl=impl)
    assert_ranks_match(function, draw(22, 4, torch.bfloat16), context, offsets, tolerance=1e-2)


@pytest.mark.slow
@on_ranks
def test_a_compiled_graph_serves_other_offsets(group, impl):
    torch.compiler.reset()
    function = torch.compile(functools.partial(causal_conv1d, impl=impl), fullgraph=True, backend=BACKEND)
    for documents, stance in ("one across all ranks", "default"), ("ending on a seam", "fail_on_recompile"):
        context, offsets = context_of(group, documents, 11, conv_size=4)
        with torch.compiler.set_stance(stance):
            assert_ranks_match(function, draw(11 * group.size(), 4), context, offsets)


@with_ranks(1, 2)
@on_ranks
def test_the_module_and_its_refusals(group):
    context, offsets = context_of(group, "one across all ranks", 5, conv_size=4)
    whole, state = draw(5 * group.size(), 4)["x"], torch.zeros(1, 6, 4, device=DEVICE)
    module, x = ShortConvolution(6, 4, bias=True).to(DEVICE), share(whole, group)
    with torch.no_grad():
        assert_agree(module(x, cp_context=context)[0], share(module(whole)[0], group))
    conv = functools.partial(causal_conv1d, weight=module.weight, cp_context=context)
    refused = {
        "built with conv1d_kernel_size": lambda: module(x, cp_context=build_cp_context(offsets, group)),
        "conv1d_kernel_size of 4 or more, got 3": lambda: module(x, cp_context=build_cp_context(offsets, group, 3)),
        "cache cannot be used": lambda: module(x, cache=state, cp_context=context),
        "mask cannot be used": lambda: module(x, mask=x[..., 0], cp_context=context),
        "output_final_state cannot be used": lambda: module(x, output_final_state=True, cp_context=context),
        "initial_state cannot be used": lambda: conv(x, initial_state=state),
        "output_final_state cannot": lambda: conv(x, output_final_state=True),
        "batch of 1 with 5 tokens": lambda: conv(x[:, 1:]),
        r"weight \[D, W\]": lambda: conv(x[..., 1:]),
    }
    with collectives() as sent:
        for message, call in refused.items():
            with pytest.raises(ValueError, match=message):
                call()
    assert sent == []
