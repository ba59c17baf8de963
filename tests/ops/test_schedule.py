"""The fused kernels' schedule, played through step by step."""

import itertools
import random

import pytest
import torch

from tests.ops.cases import DEVICE

schedule = pytest.importorskip("fla.ops.kernels.schedule")
OWN, NOWHERE = schedule.OWN.value, schedule.NOWHERE.value


def divide(lengths, heads, programs, abreast):
    """Each program's runs in the order that it takes them, and its run-up."""
    from fla.ops.kernels import configs, packing

    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)
    T, lanes = sum(lengths), len(lengths) * heads
    table = packing.span_tables(offsets.new_empty(1, T), offsets, 64, T + 1)[1]
    rows = -(-(T // 64 + 2 * len(lengths)) * heads // programs) + 1
    runs, run_ups, ready = (
        offsets.new_full(shape, 99) for shape in ((programs, rows, 8), (programs, 8), (4 * programs,))
    )
    out, spec = schedule.Schedule(runs, run_ups, ready, ready), configs.make_spec(64, heads, 128)
    schedule.divide[programs,](out, table, T, T + 1, rows, lanes, spec, ENDS=True, ABREAST=abreast, num_warps=8)
    assert ready.tolist() == [1] * 2 * programs + [0] * 2 * programs
    return [own[own[0][0] : 0 : -1] for own in runs[:, :, :5].tolist()], run_ups[:, :3].tolist()


@pytest.mark.parametrize("seed", range(12))
def test_every_step_is_taken_once_from_the_right_state_and_no_program_waits(seed):
    draw = random.Random(seed)
    lengths = [draw.choice([0, 1, 64, int(draw.lognormvariate(6, 2)) % 30000]) for _ in range(draw.randint(1, 9))]
    lengths[0] += 1
    heads, abreast = draw.choice([(1, 1), (3, 1), (4, 2), (8, 4)])
    programs = abreast * draw.randint(2, 5)
    runs, run_ups = divide(lengths, heads, programs, abreast)
    steps = [max(-(-length // 64), 1) for length in lengths for _ in range(heads)]
    share = -(-sum(steps) // programs)

    states = {}  # By place: the lane, the steps that it has had, and when it is ready
    for program, (lane, begin, end) in enumerate(run_ups):
        if end:
            assert begin == 0 or states[program - abreast] == (lane, begin, 0)
            states[program] = lane, end, 0
    taken = []
    for own in runs:
        time = 0
        for lane, begin, end, source, target in own:
            found = (lane, 0, 0) if source == OWN else states[source]
            assert found[:2] == (lane, begin) and found[2] <= share - (end - begin)
            time = max(time, found[2]) + end - begin
            taken += [(lane, step) for step in range(begin, end)]
            assert (target == OWN) == (end == steps[lane])
            if target not in (OWN, NOWHERE):
                assert target not in states
                states[target] = lane, end, time
        assert time <= share
    assert sorted(taken) == [(lane, step) for lane, count in enumerate(steps) for step in range(count)]
