"""Signatures, refusals and warnings."""

import importlib
import inspect

import numpy as np
import pytest
import torch

from fla import ops
from fla.ops import backend, dispatch
from fla.ops.checks import Common
from fla.ops.gated_delta_rule import fused_gdn_gate
from fla.ops.inputs import Tensors
from fla.ops.kda import fused_kda_gate, kda_gate_chunk_cumsum
from fla.ops.rules import Rule
from fla.ops.utils import chunk_local_cumsum
from fla.runtime import card
from tests.ops.cases import DEVICE, IMPLS, NAMES, RULES, assert_matches, draw, op

COMMON = "scale initial_state output_final_state"
CHUNK_KDA = f"""q k v g beta {COMMON} use_qk_l2norm_in_kernel use_gate_in_kernel use_beta_sigmoid_in_kernel
    allow_neg_eigval safe_gate lower_bound disable_recompute return_intermediate_states state_v_first cu_seqlens
    cu_seqlens_cpu cp_context use_graph max_num_seqs"""
CHUNK_GDN = f"""q k v g beta {COMMON} use_qk_l2norm_in_kernel use_beta_sigmoid_in_kernel allow_neg_eigval
    state_v_first cu_seqlens cu_seqlens_cpu chunk_indices cp_context"""
PRODUCT = f"q k v g beta num_householder {COMMON} use_qk_l2norm_in_kernel cu_seqlens cu_seqlens_cpu cp_context"
POSITIONS = {
    ("kda", "chunk"): CHUNK_KDA,
    ("kda", "fused_chunk"): CHUNK_KDA,
    ("kda", "fused_recurrent"): f"""q k v g beta A_log dt_bias {COMMON} use_qk_l2norm_in_kernel use_gate_in_kernel
        use_beta_sigmoid_in_kernel allow_neg_eigval lower_bound state_v_first cu_seqlens""",
    ("gdn", "chunk"): CHUNK_GDN,
    ("gdn", "fused_chunk"): CHUNK_GDN,
    ("gdn", "fused_recurrent"): f"""q k v g gk gv beta {COMMON} use_qk_l2norm_in_kernel use_gate_in_kernel A_log dt_bias
        use_beta_sigmoid_in_kernel allow_neg_eigval state_v_first cu_seqlens""",
    ("gla", "chunk"): f"q k v g g_gamma {COMMON} state_v_first cu_seqlens cu_seqlens_cpu",
    ("gla", "fused_chunk"): f"q k v g g_gamma {COMMON} cu_seqlens",
    ("gla", "fused_recurrent"): f"q k v g g_gamma {COMMON} reverse state_v_first cu_seqlens",
    ("delta", "chunk"): f"q k v beta {COMMON} use_qk_l2norm_in_kernel cu_seqlens cu_seqlens_cpu",
    ("delta", "fused_recurrent"): f"q k v beta {COMMON} use_qk_l2norm_in_kernel cu_seqlens",
    ("product", "chunk"): PRODUCT,
    ("product", "fused_recurrent"): PRODUCT,
    ("channel_gla", "chunk"): f"q k v g {COMMON} state_v_first cu_seqlens cu_seqlens_cpu return_intermediate_states",
    ("channel_gla", "fused_recurrent"): f"q k v gk gv {COMMON} reverse state_v_first cu_seqlens out",
    ("gdn2", "chunk"): f"""q k v g b w {COMMON} use_qk_l2norm_in_kernel use_gate_in_kernel cu_seqlens cu_seqlens_cpu
        safe_gate lower_bound disable_recompute return_intermediate_states state_v_first cp_context""",
    ("gdn2", "fused_recurrent"): f"""q k v g b w A_log dt_bias {COMMON} use_qk_l2norm_in_kernel use_gate_in_kernel
        lower_bound state_v_first cu_seqlens""",
}
KEYWORDS = {
    "chunk": "chunk_size split_size fastmath return_intermediate_states disable_recompute use_graph max_num_seqs",
    "fused_chunk": "chunk_size split_size fastmath",
    "fused_recurrent": "state_indices inplace_final_state",
}


@pytest.mark.parametrize(("rule", "form"), POSITIONS)
def test_signature_and_import_paths(rule, form):
    name, package = f"{form}_{NAMES[rule]}", f"fla.ops.{NAMES[rule]}"
    function = getattr(ops, name)
    assert all(getattr(importlib.import_module(path), name) is function for path in (package, f"{package}.{form}"))
    parameters = inspect.signature(function).parameters
    assert [n for n, p in parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD] == POSITIONS[rule, form].split()
    assert parameters.keys() >= {
        *KEYWORDS[form].split(),
        "impl",
        "state_v_first",
        "head_first",
        "transpose_state_layout",
    }
    assert function.__name__ == name


def test_aliases():
    assert ops.chunk_gdn is ops.chunk_gated_delta_rule
    assert ops.fused_recurrent_gdn is ops.fused_recurrent_gated_delta_rule


def zeros(*shape, dtype=torch.float32, device=DEVICE):
    return torch.zeros(shape, dtype=dtype, device=device)


def offsets(*values, device=DEVICE):
    return torch.tensor(values, dtype=torch.int64, device=device)


GATED = {"use_gate_in_kernel": True, "A_log": zeros(2)}
REFUSED = [
    ({"q": None}, "q must be a tensor, got NoneType"),
    ({"q": zeros(5, 2, 64)}, r"q must have shape \[B, T, H, K\], got \[5, 2, 64\]"),
    ({"q": zeros(1, 5, 2, 64, dtype=torch.int64)}, "q must have one of the dtypes .* got torch.int64"),
    ({"k": zeros(1, 5, 2, 32)}, r"k must have shape \[1, 5, 2, 64\], got \[1, 5, 2, 32\]"),
    ({"k": zeros(1, 5, 2, 64, device="meta")}, "k must be on .* got meta"),
    ({"v": zeros(1, 4, 2, 64)}, r"v must have shape \[1, 5, HV, V\]"),
    ({"v": zeros(1, 5, 3, 64)}, "multiple of q's 2, got 3"),
    ({"v": zeros(1, 5, 2, 0)}, "at least one head and one channel"),
    ({"g": zeros(1, 5, 2)}, r"g must have shape \[1, 5, 2, 64\]"),
    ({"beta": zeros(1, 5, 2, 64)}, r"beta must have shape \[1, 5, 2\]"),
    ({"initial_state": zeros(2, 2, 64, 64)}, r"initial_state must have shape \[1, 2, 64, 64\]"),
    ({"cu_seqlens": offsets(0, 2, 5)}, r"initial_state must have shape \[2, 2, 64, 64\]"),
    ({"cu_seqlens": zeros(2)}, "cu_seqlens must have one of the dtypes"),
    ({"cu_seqlens": [0, 5]}, "cu_seqlens must be a tensor, got list"),
    ({"cu_seqlens": offsets()}, r"N \+ 1 offsets"),
    (draw("kda", B=2, T=5) | {"cu_seqlens": offsets(0, 5)}, "batch size 1, got batch size 2"),
    ({"scale": "1"}, "scale must be a finite number"),
    ({"scale": float("nan")}, "scale must be a finite number"),
    ({"use_gate_in_kernel": True}, "needs A_log"),
    (GATED | {"A_log": zeros(3)}, r"A_log must have shape \[2\], got \[3\]"),
    (GATED | {"dt_bias": zeros(2)}, r"dt_bias must have shape \[128\]"),
    (GATED | {"lower_bound": 5.0}, "lower_bound .* must not be positive"),
    ({"allow_neg_eigval": True}, "needs use_beta_sigmoid_in_kernel"),
    ({"head_first": True}, "head_first"),
    ({"state_v_first": True, "transpose_state_layout": True}, "alias of state_v_first"),
    ({"cp_context": object()}, "cp_context must be None"),
    ({"impl": "auto"}, "'fused', 'reference' or None, got 'auto'"),
]
REFUSED_BY_CHUNK = [
    ({"chunk_size": 128}, "16, 32 or 64, got 128"),
    ({"split_size": 96}, "multiple of chunk_size 64, got 96"),
    ({"split_size": -64}, "split_size"),
    ({"fastmath": True, "impl": "reference"}, "fastmath"),
    (GATED | {"safe_gate": True}, "safe_gate needs"),
    (GATED | {"safe_gate": True, "lower_bound": -6.0}, "safe_gate needs"),
    ({"return_intermediate_states": True, "g": zeros(1, 5, 2, 64).requires_grad_()}, "no backward"),
    ({"cu_seqlens_cpu": offsets(0, 5, device="cpu")}, "cu_seqlens_cpu .* got cu_seqlens=None"),
    ({"cu_seqlens": offsets(0, 5), "cu_seqlens_cpu": offsets(0, 6, device="cpu")}, "cu_seqlens_cpu must end at T = 5"),
]
REFUSED_BY_RECURRENT = [
    ({"state_indices": offsets(0, 1)}, r"state_indices must have shape \[1\]"),
    ({"state_indices": offsets(0), "initial_state": None}, "state_indices needs initial_state"),
    ({"state_indices": offsets(1), "impl": "reference"}, "below the pool's size 1"),
    ({"state_indices": offsets(1), "impl": "reference", "g": zeros(1, 5, 2, 64).requires_grad_()}, "pool's size 1"),
    ({"inplace_final_state": True, "initial_state": None}, "inplace_final_state.* must be a tensor"),
    ({"inplace_final_state": True, "initial_state": zeros(1, 2, 64, 64).half()}, "float32.* got torch.float16"),
    ({"inplace_final_state": True, "initial_state": zeros().expand(1, 2, 64, 64)}, "expanded"),
    ({"inplace_final_state": True, "g": zeros(1, 5, 2, 64).requires_grad_()}, "no backward"),
]
TABLE = [("chunk", *row) for row in REFUSED + REFUSED_BY_CHUNK]
TABLE += [("fused_recurrent", *row) for row in REFUSED + REFUSED_BY_RECURRENT]


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize(("form", "change", "message"), TABLE)
def test_refused(impl, form, change, message):
    with pytest.raises(ValueError, match=message):
        op("kda", form, impl=impl)(**draw("kda", T=5) | change)


@pytest.mark.parametrize(
    ("rule", "change", "message"),
    [
        ("gdn", {"gv": zeros(1, 5, 2, 64)}, "gv must be None"),
        ("gdn", {"gk": zeros(1, 5, 2)}, r"gk must have shape \[1, 5, 2, 64\]"),
        ("gla", {"g_gamma": zeros(2)}, "g or g_gamma"),
        ("gla", {"g": None, "g_gamma": zeros(3)}, r"g_gamma must have shape \[2\]"),
        ("gla", {"v": zeros(1, 5, 4, 64)}, r"v must have shape \[1, 5, 2, V\]"),
    ],
)
def test_refused_by_one_rule(rule, change, message):
    with pytest.raises(ValueError, match=message):
        op(rule, "fused_recurrent")(**draw(rule, T=5) | change)


@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
@pytest.mark.parametrize(
    ("size", "message"),
    [({"K": 257}, "K up to 256, got 257"), ({"V": 513}, "V up to 512, got 513"), ({"dtype": torch.float64}, "float64")],
)
def test_kernel_limits(form, size, message):
    with pytest.raises(ValueError, match=message):
        op("gdn", form, impl="fused")(**draw("gdn", T=5, **size))


def test_small_cards_refuse_the_largest_float32_keys(monkeypatch):
    monkeypatch.setattr(card, "card_of", lambda device: card.Card(120, 170, 99 * 1024))
    with pytest.raises(ValueError, match="K up to 128 with this card's 99 KiB"):
        op("gdn", impl="fused")(**draw("gdn", T=5, K=256, dtype=torch.float32))


@pytest.mark.parametrize("impl", IMPLS)
def test_numpy_scalars(impl):
    x, function = draw("gdn"), op("gdn", impl=impl)
    got = function(**x, chunk_size=np.int64(64), split_size=np.int32(64), scale=np.float32(0.5))
    assert all(map(torch.equal, got, function(**x, split_size=64, scale=0.5)))
    assert fused_kda_gate(zeros(3, 16), zeros(2), np.int64(8), impl=impl).shape == (3, 2, 8)


@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
@pytest.mark.parametrize(
    ("values", "message"), [([1, 5], "start at 0, got 1"), ([0, 4, 3], "never decrease"), ([0, 6], "T = 5 .* got 6")]
)
def test_bad_offsets_on_the_host(form, values, message):
    with pytest.raises(ValueError, match=message):
        op("gdn", form, impl="reference")(**draw("gdn", T=5, offsets=values))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fused_kda_gate(zeros(2, 8)), "needs A_log"),
        (lambda: fused_kda_gate(zeros(8), zeros(2)), r"\[..., H, K\]"),
        (lambda: fused_kda_gate(zeros(3, 9), zeros(2), 4), "head_dim 4"),
        (lambda: fused_kda_gate(zeros(2, 8), zeros(2), zeros(16), g_bias=zeros(16)), "one bias"),
        (lambda: fused_gdn_gate(zeros(3, 2), zeros(2), output_dtype=torch.int32), "output_dtype"),
        (lambda: fused_gdn_gate(zeros(3, 2).double(), zeros(2), impl="fused"), "float64"),
        (lambda: kda_gate_chunk_cumsum(zeros(1, 5, 2, 8), zeros(2), 48), "power of two up to 256, got 48"),
        (lambda: chunk_local_cumsum(zeros(5, 2), 16), r"\[B, T, H\]"),
        (lambda: chunk_local_cumsum(zeros(1, 5, 2), 16, head_first=True), "head_first"),
    ],
)
def test_refused_by_the_gates(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_g_bias_is_the_gates_only_keyword_outside_its_signature():
    names = inspect.signature(fused_kda_gate).parameters
    assert "lower_bound" in names and "g_bias" not in names
    with pytest.raises(TypeError, match="unexpected keyword argument 'bias'"):
        fused_kda_gate(zeros(2, 8), zeros(2), bias=zeros(16))


def test_deprecated_state_layout():
    x = draw("kda", T=5, V=32, state_v_first=True)
    want = op("kda", impl="reference")(**x)
    with pytest.warns(DeprecationWarning, match="state_v_first"):
        got = op("kda", impl="reference")(**x | {"state_v_first": False}, transpose_state_layout=True)
    assert all(map(torch.equal, got, want))


@pytest.mark.parametrize(("form", "impl"), [("chunk", "fused"), ("chunk", "reference"), ("fused_recurrent", "fused")])
def test_tangents_are_refused_and_not_dropped(form, impl):
    x = draw("gdn", T=5)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        op("gdn", form, impl=impl)(**x | {"v": torch.autograd.forward_ad.make_dual(x["v"], x["v"])})


def test_fused_never_falls_back(monkeypatch):
    monkeypatch.setattr(backend.load_kernels(), "INTERPRETED", False)
    with pytest.raises(RuntimeError, match="needs tensors on a CUDA GPU, got cpu"):
        op("kda", impl="fused")(**{name: y.cpu() for name, y in draw("kda", T=5).items()})


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("rule", RULES)
def test_second_gpu(rule, function):
    assert_matches(function, {name: y.to("cuda:1") for name, y in draw(rule).items()})
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(("erase", "write"), [("none", "beta"), ("beta", "one")])
def test_a_rule_that_no_stage_computes_is_refused(erase, write):
    with pytest.raises(NotImplementedError, match="scales both erase and write"):
        dispatch.naive(Rule("head", erase, write), Tensors(**draw("gdn", T=2)), Common())
