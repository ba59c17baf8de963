"""The states at the two ends of a run of kernels/schedule.py, and the run-ups that find those inside a long lane."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.ops.kernels.activations import Inputs
from fla.ops.kernels.gluon.pipeline import blocks_of
from fla.ops.kernels.gluon.prepare import prepare_channels, prepare_head
from fla.ops.kernels.gluon.relay import find_work
from fla.ops.kernels.gluon.scan import carry
from fla.ops.kernels.gluon.scan_back import carry_back
from fla.ops.kernels.gluon.state import load_state, state_indices, store_state
from fla.ops.kernels.gluon.tiles import SIDE
from fla.ops.kernels.prepare import Prepared
from fla.ops.kernels.scan import ScanResults
from fla.ops.kernels.schedule import FIELDS, OWN, Run, Schedule, Work, span_at
from fla.ops.kernels.tiles import Rows, States, advance, load_matrix, matrix_at, state_mask
from fla.runtime.compiler import kernel
from fla.runtime.gluon import barrier


@gluon.jit
def set_down(work: Work, index: gl.tensor, first: gl.tensor, state: "tuple", spec: gl.constexpr) -> None:
    for block in gl.static_range(len(state)):
        values, d = state_indices(first, block)
        at = matrix_at(work.schedule.states, index, values, d, spec.V, spec.K)
        gl.store(at, state[block], state_mask(values, d, spec.V, spec.K))


@gluon.jit
def pick_up(work: Work, index: gl.tensor, first: gl.tensor, spec: gl.constexpr) -> tuple:
    """It waits only for an earlier program, which the GPU has started first."""
    while gl.atomic_add(work.schedule.ready + 2 * index + first // SIDE, 0, sem="acquire") == 0:
        pass
    state: "tuple" = ()
    for block in gl.static_range(blocks_of(spec.K, gl.num_warps())):
        values, d = state_indices(first, block)
        state += (load_matrix(work.schedule.states, index, values, d, spec.V, spec.K),)
    return state


@gluon.jit
def enter(work: Work, run: Run, start: States, first: gl.tensor, spec: gl.constexpr) -> tuple:
    if work.schedule is None or run.source == OWN:
        state = load_state(start, ScanResults(), run.lane, first, spec)
    else:
        state = pick_up(work, run.source, first, spec)
    return state


@gluon.jit
def leave(work: Work, run: Run, end: States, first: gl.tensor, state: "tuple", spec: gl.constexpr) -> None:
    if run.target == OWN:
        store_state(ScanResults(end), run.lane, first, state, spec)
    if work.schedule is not None and run.target >= 0:
        set_down(work, run.target, first, state, spec)
        barrier()
        gl.atomic_xchg(work.schedule.ready + 2 * run.target + first // SIDE, 1, sem="release")


@kernel("T", "size", jit=gluon.jit)
def prepare_run_ups(
    x: Inputs,
    p: Prepared,
    schedule: Schedule,
    table: gl.tensor,
    T: int,
    size: int,
    spec: gl.constexpr,
    EACH: gl.constexpr,
    BACK: gl.constexpr,
) -> None:
    """EACH programs take turns at the chunks of a run-up, and find what the forward does not store for the others."""
    row = schedule.run_ups + gl.program_id(0) // EACH * FIELDS
    span = span_at(row, Work(schedule, table, T, size, 0), spec, BACK)
    for step in range(gl.program_id(0) % EACH, gl.cdiv(span.length, SIDE), EACH):
        barrier()
        if spec.per_channel:
            prepare_channels(x, p, advance(span, step, spec), spec, SCORES=False, OPERANDS=True)
        else:
            prepare_head(x, p, advance(span, step, spec), spec)


@kernel("T", "size", jit=gluon.jit)
def run_up(
    x: Inputs,
    p: Prepared,
    do: Rows,
    start: States,
    schedule: Schedule,
    table: gl.tensor,
    T: int,
    size: int,
    spec: gl.constexpr,
    ABREAST: gl.constexpr,
) -> None:
    """The programs of a lane's first piece go on through the others, backwards if they are given dO."""
    blocks: gl.constexpr = blocks_of(spec.V, gl.num_warps())
    index, first, _ = find_work(blocks, LEAD=0)
    work, row, nothing = Work(schedule, table, T, size, 0), schedule.run_ups + index * FIELDS, ScanResults()
    state = load_state(start, nothing, gl.load(row), first, spec)
    more = (gl.load(row + 1) == 0) & (gl.load(row + 2) > 0)
    while more:
        span = span_at(row, work, spec, BACK=do is not None)
        if do is None:
            state = carry(state, span, first, x, p, nothing, spec, DEPTH=2, RESULTS=False)
        else:
            state = carry_back(state, span, first, do, x, p, nothing, spec, DEPTH=2, RESULTS=False)
        set_down(work, index, first, state, spec)
        index, row = index + ABREAST, row + ABREAST * FIELDS
        more = gl.load(row + 1, index < gl.num_programs(0) // blocks, 0) > 0
