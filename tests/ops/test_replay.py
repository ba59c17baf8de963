"""The ops under replay."""

import gc
import weakref

import pytest
import torch

from fla.runtime.recorder import Recorder
from tests.ops.cases import DEVICE, LAYOUTS, RULES, TOKENS, assert_same_bits, draw, op, results

pytest.importorskip("triton")
FORMS = {
    "dense": ("chunk", {"B": 2, "T": 20}, {}),
    "packed and split": ("chunk", {"T": 80, "offsets": [0, 70, 70, 75], "HV": 4}, {"split_size": 64}),
    "step": ("fused_recurrent", {"B": 2, "T": 1}, {}),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rule", ["kda", *(pytest.param(rule, marks=pytest.mark.slow) for rule in RULES[1:])])
def test_a_replay_gives_the_same_bits_on_new_tensors(rule, form, replays):
    name, shape, options = FORMS[form]
    shape = {key: size for key, size in shape.items() if key != "HV" or "gla" not in rule}
    function, (x, other) = (
        op(rule, name, impl="fused", **options),
        (draw(rule, raw=True, seed=n, **shape) for n in (0, 1)),
    )
    for inputs in (x, other):
        inputs |= {key: LAYOUTS["slices" if key == "q" else "tokens last"](inputs[key]) for key in TOKENS[:3]}
    first = results(function, x)
    results(function, other)
    assert not replays
    assert_same_bits(results(function, x), first)
    assert len(replays) >= 2


def test_a_replay_keeps_its_kernels_loaded(replays, monkeypatch):
    """From Triton 3.8 on, a compiled kernel unloads its code when it is freed."""
    from fla.ops.kernels.step import step_kernel

    variants, launch = [], Recorder.launch
    monkeypatch.setattr(Recorder, "launch", lambda *args: variants.append(weakref.ref(args[1])) or launch(*args))
    function, x = op("gdn", "fused_recurrent", impl="fused"), draw("gdn", T=1)
    first, _ = function(**x), function(**x)
    if DEVICE.type == "cuda":
        step_kernel.device_caches.clear()
    gc.collect()
    assert [variant() is not None for variant in variants] == [True]
    assert all(map(torch.equal, function(**x), first)) and replays


OPTIONS = {
    "scale": 0.5,
    "use_qk_l2norm_in_kernel": False,
    "use_gate_in_kernel": False,
    "use_beta_sigmoid_in_kernel": False,
    "allow_neg_eigval": True,
    "lower_bound": -3.0,
    "state_v_first": True,
    "output_final_state": False,
}
CHUNK_OPTIONS = {"chunk_size": 32, "split_size": 16, "fastmath": True, "return_intermediate_states": True}


@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
def test_a_replay_heeds_each_option(form, replays):
    x, changes = draw("kda", T=2, H=1, raw=True, dtype=torch.float32), OPTIONS
    if form == "chunk":
        x, changes = draw("kda", T=20, H=1, raw=True, dtype=torch.float32, chunk_size=16), OPTIONS | CHUNK_OPTIONS

    def run(**change):
        change |= {"A_log": None, "dt_bias": None} if "use_gate_in_kernel" in change else {}
        return torch.cat([y.flatten() for y in op("kda", form, impl="fused")(**x | change) if y is not None])

    *_, usual = (run() for _ in range(3))
    for name, value in changes.items():
        assert not torch.equal(run(**{name: value}), usual), name
    assert len(replays) == 1
