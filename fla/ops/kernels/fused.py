"""The launches of the fused kernels, each of which does the work of two stages, on the runs of schedule.py."""

from typing import Any

import torch
from torch import Tensor

from fla.ops.kernels import configs, plan
from fla.ops.kernels.grads import InputGrads
from fla.ops.kernels.schedule import FIELDS, Schedule, divide
from fla.ops.kernels.stages import Stages
from fla.ops.kernels.tiles import Rows, States, cdiv, like, rows
from fla.runtime.replay import launch


def forward(run: Stages, start: States | None, end: States | None, o: Tensor, chunk_states: Tensor | None) -> bool:
    """Whether a fused kernel has done the forward's work."""
    if (stage := run.plan.fused_forward) is None:
        return False
    x, saved, out = run.inputs, run.saved, rows(o)
    matrices = (None, None) if run.options.saves_nothing else (saved.scores, saved.inverse)
    with run.trying("fused"):
        programs, *work = share_out(run, start, end, None)
        described = describe((x.q, x.k, x.v, out), chunk_states if saved.states is None else saved.states, *matrices)
        launch(stage.kernel, programs, x, run.prepared, out, start, end, *described, *work, run.spec, **stage.config)
        return True
    run.plan_again()
    return False


def backward(run: Stages, start: States | None, end: States | None, do: Rows, dv: Rows) -> InputGrads | None:
    """None if no fused kernel has done the work."""
    if (stage := run.plan.fused_backward) is None:
        return None
    x, saved, out = run.inputs, run.saved, run.new_grads(parts=1)
    with run.trying("fused"):
        programs, *work = share_out(run, start, end, do)
        described = describe((x.q, x.k, x.v, do, out.q, out.k, dv), saved.states, saved.scores, saved.inverse)
        args = x, run.prepared, do, dv, saved.states, start, end, out
        launch(stage.kernel, programs, *args, *described, *work, run.spec, **stage.config)
        return out
    run.plan_again()
    return None


def describe(tokens: tuple[Rows, ...], states: Tensor | None, *squares: Tensor | None) -> list[Any]:
    fast = plan.load_gluon()
    matrices = [fast.describe_matrices(x, fast.SIDE.value) for x in squares]
    return [*map(fast.describe_rows, tokens), fast.describe_matrices(states, configs.WIDE.value), *matrices]


def share_out(run: Stages, start: States | None, end: States | None, do: Rows | None) -> tuple[Any, ...]:
    """The number of programs and their `Work`, after the run-ups."""
    spec, fast, card = run.spec, plan.load_gluon(), plan.card_for(run.x.q.device)
    programs, lanes = card.multiprocessors, run.segment_slots * spec.heads
    segments = run.segment_table, run.T, run.segments.size
    dense, longest = run.segment_table is None, cdiv(min(run.T, run.segments.size), spec.C)
    if dense and programs >= lanes >= configs.WHOLE_LANES * programs:
        return lanes, None, *segments, 0

    most = cdiv((run.slots + run.segment_slots) * spec.heads, programs) + 1
    tables = [
        like(run.x.q, *shape, dtype=torch.int32)
        for shape in ((programs, most, FIELDS.value), (programs, FIELDS.value), (2 * programs, 2))
    ]
    handed = like(run.x.q, 2 * programs, spec.V, spec.K, dtype=torch.float32)
    schedule = Schedule(tables[0], tables[1], handed, tables[2])
    launch(divide, programs, schedule, *segments, most, lanes, spec, ENDS=end is not None, num_warps=8)
    if not dense or longest > cdiv(run.slots * spec.heads, programs):
        if do is None:
            each, config = configs.RUN_UP_PREPARERS, run.plan.prepare.config
            launch(
                fast.prepare_run_ups,
                programs * each,
                run.inputs,
                run.prepared,
                schedule,
                *segments,
                spec,
                EACH=each,
                **config,
            )
        args = run.inputs, run.prepared, do, start, schedule, *segments, spec
        launch(fast.run_up, programs * spec.value_blocks.value, *args, DEPTH=2, **configs.ALL_REGISTERS)
    return programs, schedule, *segments, most
