"""The fused kernels and their schedule. `--kernels fused` gives them all the other tests too."""

import pytest

from fla.runtime import card
from tests.ops.cases import DEVICE, assert_matches, draw, op
from tests.ops.conftest import choose_kernels, spy_on_launches


def fuse(monkeypatch, multiprocessors=None):
    """Returns a function that lists the kernels launched since."""
    choose_kernels("fused", monkeypatch)
    if multiprocessors:
        small = card.card_of(DEVICE)._replace(multiprocessors=multiprocessors)
        monkeypatch.setattr(card, "card_of", lambda device: small)
    launched = spy_on_launches(monkeypatch)
    return lambda: [name for name, _ in launched()]


def mild(rule, **sizes):
    x = draw(rule, **{"H": 1, "K": 128, "V": 128} | sizes)
    return x | ({"dt_bias": x["dt_bias"] - 2} if "dt_bias" in x else {"g": x["g"] / 20})


def kernels_of(rule):
    return ("head_forward", "head_backward") if rule == "gdn" else ("channel_forward", "channel_backward")


@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_whole_sequences(rule, monkeypatch):
    launched = fuse(monkeypatch, multiprocessors=2)
    assert_matches(op(rule, impl="fused"), mild(rule, T=300, HV=2, raw=True))
    assert launched() == [*(["channel_prepare"] if rule == "kda" else []), *kernels_of(rule)]


@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_a_packed_row_with_run_ups_and_states_handed_over(rule, monkeypatch):
    launched = fuse(monkeypatch, multiprocessors=10)
    assert_matches(op(rule, impl="fused"), mild(rule, T=650, HV=2, K=96, V=80, offsets=[0, 0, 100, 530, 640]))
    assert {"divide", "prepare_run_ups", "run_up", *kernels_of(rule)} <= set(launched())
