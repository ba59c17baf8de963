"""The fused kernels and their schedule. `--kernels fused` gives them all the other tests too."""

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


def mild(**sizes):
    x = draw("gdn", **{"H": 1, "K": 128, "V": 128} | sizes)
    return x | ({"dt_bias": x["dt_bias"] - 2} if "dt_bias" in x else {"g": x["g"] / 20})


def test_whole_sequences(monkeypatch):
    launched = fuse(monkeypatch, multiprocessors=2)
    assert_matches(op("gdn", impl="fused"), mild(T=300, HV=2, raw=True))
    assert launched() == ["fused_forward", "fused_backward"]


def test_a_packed_row_with_run_ups_and_states_handed_over(monkeypatch):
    launched = fuse(monkeypatch, multiprocessors=5)
    assert_matches(op("gdn", impl="fused"), mild(T=650, K=96, V=80, offsets=[0, 0, 100, 530, 640]))
    assert launched() == ["divide", "prepare_run_ups", "run_up", "fused_forward", "divide", "run_up", "fused_backward"]
