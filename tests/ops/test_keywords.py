"""A keyword is honoured or refused, unless it cannot change a result."""

import itertools

import pytest
import torch

from fla.modules.convolution import ShortConvolution, causal_conv1d
from fla.ops.inputs import MAX_A_LOG, MIN_LOWER_BOUND
from fla.ops.kda import fused_kda_gate
from fla.ops.utils import chunk_local_cumsum
from tests.ops.cases import BOUNDS, DEVICE, IMPLS, assert_close, assert_same_bits, draw, expected, op, results
from tests.ops.test_arguments import POSITIONS

OFFSETS = [0, 3, 4, 12]
CU_SEQLENS = torch.tensor(OFFSETS, dtype=torch.int32, device=DEVICE)
SEQ_IDX = torch.tensor([[0] * 3 + [1] + [2] * 8], dtype=torch.int32, device=DEVICE)
FLASH = {"cu_seq_lens_q": CU_SEQLENS, "cu_seq_lens_k": CU_SEQLENS, "max_length_q": 8, "max_length_k": 8}
every_marking = pytest.mark.parametrize("marks", [FLASH, {"seq_idx": SEQ_IDX}, FLASH | {"seq_idx": SEQ_IDX}])
both_forms = pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])


@every_marking
@both_forms
@pytest.mark.parametrize("rule", ["kda", "gdn"])
def test_transformers_ways_to_mark_documents(rule, form, marks):
    x = draw(rule, T=12, offsets=OFFSETS)
    want = expected(x)
    del x["cu_seqlens"]
    assert_close(results(op(rule, form, **marks), x), want)


@every_marking
def test_the_convolution_takes_them_too(marks, impl):
    module, x = ShortConvolution(8, 4, impl=impl, device=DEVICE), torch.randn(1, 12, 8, device=DEVICE)
    want = torch.cat([module(x[:, start:end])[0] for start, end in itertools.pairwise(OFFSETS)], 1)
    torch.testing.assert_close(module(x, **marks)[0], want)
    torch.testing.assert_close(causal_conv1d(x, module.weight, activation="silu", impl=impl, **marks)[0], want)


def test_seq_idx_in_a_batch():
    x = draw("gdn", B=2, T=12)
    assert_same_bits(results(op("gdn", seq_idx=0 * SEQ_IDX.expand(2, -1)), x), results(op("gdn"), x))
    with pytest.raises(ValueError, match="seq_idx needs the sequences packed into batch size 1"):
        op("gdn")(**x, seq_idx=SEQ_IDX.expand(2, -1))


@pytest.mark.parametrize("marks", [{"cu_seq_lens_q": torch.tensor([0, 5, 12])}, {"seq_idx": SEQ_IDX.cpu().flip(1)}])
def test_markings_that_disagree_on_the_host(marks):
    with pytest.raises(ValueError, match="differ"):
        causal_conv1d(torch.ones(1, 12, 8), torch.ones(8, 4), cu_seqlens=CU_SEQLENS.cpu(), **marks)


@pytest.mark.parametrize("raw", [False, True])
def test_chunked_gdn_adds_a_decay_for_each_channel(raw):
    x = draw("gdn", T=70, raw=raw) | {"gk": draw("kda", T=70, seed=1)["g"]}
    got = results(op("gdn"), x)
    want = results(op("gdn", "fused_recurrent", impl="reference"), x)
    assert_close(got, want, bounds=BOUNDS | {"dgk": BOUNDS["dg"]})
    if not raw:
        assert_close({"o": got["o"]}, {"o": expected(draw("gdn", T=70) | {"g": x["g"][..., None] + x["gk"]})["o"]})


@pytest.mark.parametrize(("rule", "form"), POSITIONS)
def test_unknown_keywords_are_refused(rule, form):
    function, x = op(rule, form, impl="reference"), draw(rule, T=12)
    for name, value in ("cu_seqlen", CU_SEQLENS), ("cu_seq_lens_k", CU_SEQLENS), ("is_causal", False):
        with pytest.raises(TypeError, match=f"'{name}'"):
            function(**x, **{name: value})
    harmless = {"num_items_in_batch": 3, "use_cache": False, "seq_idx": None, "is_causal": True, "chunk_size": 64}
    assert all(map(torch.equal, function(**x, **harmless), function(**x)))


def test_the_other_functions_refuse_them_too():
    x, weight = torch.ones(1, 12, 8), torch.ones(8, 4)
    for call in (
        lambda: chunk_local_cumsum(x, 16, seq_idx=SEQ_IDX),
        lambda: causal_conv1d(x, weight, initial_states=x),
        lambda: ShortConvolution(8, 4)(x, attention_mask=x[..., 0]),
        lambda: ShortConvolution(8, 4, dilation=2),
    ):
        with pytest.raises(TypeError, match="unexpected keyword argument"):
            call()
    with pytest.raises(ValueError, match=r"cu_seqlens_cpu .* got cu_seqlens=None"):
        causal_conv1d(x, weight, cu_seqlens_cpu=CU_SEQLENS.cpu())


@both_forms
@pytest.mark.parametrize("rule", ["kda", "gdn", "gdn2"])
def test_the_gates_arguments_need_its_flag(rule, form):
    raw = draw(rule, T=5, raw=True) | {"lower_bound": -1.0}
    for name in "A_log", "dt_bias", "lower_bound":
        with pytest.raises((ValueError, TypeError), match=name):
            op(rule, form)(**draw(rule, T=5), **{name: raw[name]})


@pytest.mark.parametrize("impl", IMPLS)
def test_the_lowest_bound_stays_finite(impl):
    x = draw("kda", T=5, raw=True, lower_bound=MIN_LOWER_BOUND, dtype=torch.float32)
    x["A_log"][0] = MAX_A_LOG
    assert all(y.isfinite().all() for y in results(op("kda", impl=impl), x).values())
    with pytest.raises(ValueError, match="lower_bound must be at least"):
        op("kda", impl=impl)(**x | {"lower_bound": -3e38})
    with pytest.raises(ValueError, match="lower_bound must be at least"):
        fused_kda_gate(x["g"], lower_bound=-3e38, impl=impl)
