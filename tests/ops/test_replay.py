"""A call that comes for the third time runs what the second one recorded."""

import gc
import weakref

import pytest
import torch

from fla.runtime.replay import Recorder, replay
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
    shape = {key: size for key, size in shape.items() if key != "HV" or rule != "gla"}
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


def scaled_sum(factor, operands):
    a, b = operands
    return [(a[1:] * factor).add_(b[:-1])[::2], None, b]


def test_settings_and_kinds_of_tensors_have_their_own_recordings(replays):
    buffer = torch.arange(64.0, device=DEVICE)
    for factor, a in [(2, buffer[:8]), (3, buffer[:8]), (3, buffer[1:9]), (3, buffer[:16:2]), (3, buffer[:8].int())]:
        replays.clear()
        for count, b in enumerate(buffer[32:].to(a.dtype).split(8)):
            got, nothing, same = replay(scaled_sum, factor, [a, b])
            assert torch.equal(got, scaled_sum(factor, [a, b])[0]) and nothing is None and same is b
            assert len(replays) == max(count - 1, 0)


def test_what_cannot_be_recorded_runs_as_it_is(replays):
    a, b, outside = torch.ones(3, 8, device=DEVICE)
    for _ in range(3):
        replay(scaled_sum, 2, [a, a])
    assert replay(scaled_sum, 2, [a, b * 5])[0][0] == 7
    for count in range(1, 5):
        outside = outside + 1
        assert replay(lambda _, x: [x[0] + outside], None, [a])[0][0] == 2 + count  # noqa: B023
        assert len(replay(lambda _, x: [x[0].nonzero()], None, [torch.arange(8, device=DEVICE) < count])[0]) == count
        assert replay(lambda _, x: [x[0] + x[0].sum().item()], None, [a * count])[0][0] == 9 * count
    assert not replays


def test_a_replay_holds_no_tensor(replays):
    for _ in range(3):
        operands = list(torch.ones(2, 8, device=DEVICE))
        held = [*map(weakref.ref, operands), weakref.ref(replay(scaled_sum, 2, operands)[0])]
        del operands
        assert [x() for x in held] == [None] * 3
    assert replays
