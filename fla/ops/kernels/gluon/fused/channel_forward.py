"""A wide scan, on runs. With a decay per channel, the rest of prepare takes too many instructions to go beside it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import condition

from fla.ops.kernels.activations import Inputs
from fla.ops.kernels.gluon.fused.runs import enter, leave
from fla.ops.kernels.gluon.scan import carry
from fla.ops.kernels.prepare import Prepared
from fla.ops.kernels.scan import ScanResults
from fla.ops.kernels.schedule import Schedule, Work, count_runs, find_run
from fla.ops.kernels.tiles import States
from fla.runtime.compiler import kernel


@kernel("T", "size", "rows", jit=gluon.jit)
def channel_forward(
    x: Inputs,
    p: Prepared,
    start: States,
    out: ScanResults,
    schedule: Schedule,
    table: gl.tensor,
    T: int,
    size: int,
    rows: int,
    spec: gl.constexpr,
) -> None:
    work, index = Work(schedule, table, T, size, rows), gl.to_tensor(0)
    while condition(index < count_runs(work), disable_licm=True):
        run = find_run(work, index, spec, BACK=False)
        state = carry(enter(work, run, start, 0, spec), run.span, 0, x, p, out, spec, DEPTH=2, RESULTS=True)
        leave(work, find_run(work, index, spec, BACK=False), out.end, 0, state, spec)
        index += 1
