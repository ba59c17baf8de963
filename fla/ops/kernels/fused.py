"""The launches of the fused kernels, each of which does the work of two stages, on the runs of schedule.py."""

import math
from typing import Any

import torch

from fla.ops.inputs import Saved
from fla.ops.kernels import configs, plan
from fla.ops.kernels.grads import InputGrads
from fla.ops.kernels.scan import ScanResults
from fla.ops.kernels.schedule import FIELDS, Schedule, divide
from fla.ops.kernels.stages import Stages
from fla.ops.kernels.tiles import Rows, States, cdiv, like
from fla.runtime.replay import launch


def forward(run: Stages, start: States | None, out: ScanResults) -> bool:
    """Whether a fused kernel has done the forward's work."""
    if run.plan.fused_forward is not None and run.spec.per_channel:
        run.prepare(scores=True)  # If that fails to compile, the plan changes.
    if (stage := run.plan.fused_forward) is None:
        return False
    x, saved = run.inputs, run.saved if run.options.fills_saved else Saved()
    with run.trying("fused"):
        programs, *work = share_out(run, start, out.end, None)
        args: tuple = start, out
        if not run.spec.per_channel:
            args += describe((x.q, x.k, x.v, out.tokens), out.states, saved.scores, saved.inverse)
        launch(stage.kernel, programs, x, run.prepared(), *args, *work, run.spec, **stage.config)
        return True
    run.plan_again()
    return False


def backward(run: Stages, start: States | None, end: States | None, do: Rows, dv: Rows) -> InputGrads | None:
    """None if no fused kernel has done the work."""
    if (stage := run.plan.fused_backward) is None:
        return None
    x, saved = run.inputs, run.saved
    with run.trying("fused"):
        programs, *work = share_out(run, start, end, do)
        run.decayed = None
        out = run.new_grads(parts=1)
        args: tuple = do, start, ScanResults(end, dv, saved.states, compact=run.compact), out
        args += describe((x.q, x.k, x.v, do), saved.states, saved.scores, saved.inverse, out.q, out.k, dv)
        launch(stage.kernel, programs, x, run.prepared(), *args, *work, configs.as_fused(run.spec), **stage.config)
        return out
    run.plan_again()
    return None


def describe(tokens: tuple[Rows, ...], states: Any, scores: Any, inverse: Any, *grads: Rows) -> tuple:
    """For the copy engine, in the order of `Descriptions`."""
    fast = plan.load_gluon()
    sides = configs.WIDE.value, fast.SIDE.value, fast.SIDE.value
    matrices = map(fast.fused.describe_matrices, (states, scores, inverse), sides)
    return *map(fast.fused.describe_rows, tokens), *matrices, *map(fast.fused.describe_rows, grads)


def share_out(run: Stages, start: States | None, end: States | None, do: Rows | None) -> tuple:
    """The number of programs and their `Work`, after the run-ups."""
    spec, programs = run.spec, plan.card_for(run.x.q.device).multiprocessors
    lanes, segments = run.segment_slots * spec.heads, (run.segment_table, run.T, run.segments.size)
    dense, longest = run.segment_table is None, cdiv(min(run.T, run.segments.size), spec.C)
    if dense and programs >= lanes >= configs.WHOLE_LANES * programs:
        # Two builds of KDA's backward may fuse different products into their sums, so it has only the scheduled one.
        if do is None or not spec.per_channel:
            return lanes, None, *segments, 0
        programs = lanes

    abreast = math.gcd(spec.heads, programs, configs.ABREAST)
    most = cdiv((run.slots + run.segment_slots) * spec.heads, programs) + 1
    shapes = (programs, most, FIELDS.value), (programs, FIELDS.value), (2 * programs, 2)
    runs, run_ups, ready = (like(run.x.q, *shape, dtype=torch.int32) for shape in shapes)
    schedule = Schedule(runs, run_ups, like(run.x.q, 2 * programs, spec.V, spec.K, dtype=torch.float32), ready)
    launch(divide, programs, schedule, *segments, most, lanes, spec, ENDS=end is not None, ABREAST=abreast, num_warps=8)
    if not dense or longest > cdiv(run.slots * spec.heads, programs):
        run_up(run, start, do, programs, abreast, (schedule, *segments, spec))
    return programs, schedule, *segments, most


def run_up(run: Stages, start: States | None, do: Rows | None, programs: int, abreast: int, work: tuple) -> None:
    """Run-ups are the stages' narrow scans, which are the quickest from one chunk to the next."""
    spec, fast, decayed = run.spec, plan.load_gluon().fused, run.decayed
    # KDA's lack Qg, Kg and Wd unless a stage has stored them. GDN's forward has prepared nothing yet.
    unprepared = decayed is None if spec.per_channel else do is None
    if unprepared:
        decayed = run.new_decayed() if spec.per_channel else None
        args, each = (run.inputs, run.prepared(decayed), *work), configs.RUN_UP_PREPARERS
        launch(fast.prepare_run_ups, programs * each, *args, EACH=each, BACK=do is not None, maxnreg=168)
    args = run.inputs, run.prepared(decayed), do, start, *work
    launch(fast.run_up, programs * spec.value_blocks.value, *args, ABREAST=abreast, **configs.ALL_REGISTERS)
