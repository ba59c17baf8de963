"""../scan.py, which has the equations, for the delta rule. One warpgroup takes 64 values.

A chunk's products wait on each other, so all else is kept out of their way: the inputs are fetched two chunks ahead,
and the stores go on while the tensor cores work.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from fla.ops.kernels.activations import Inputs
from fla.ops.kernels.hopper.tiles import (
    LINES,
    PLAIN,
    PRODUCT,
    SIDE,
    SPREAD,
    SWIZZLED,
    Shared,
    column_index,
    fetch_into,
    finish,
    left,
    product,
    row_index,
    square_offsets,
    start_product,
    store_block,
    transposed,
    widen,
)
from fla.ops.kernels.prepare import Prepared
from fla.ops.kernels.scan import ScanResults, load_start, store_chunk_state, store_end, store_transitions
from fla.ops.kernels.tiles import Rows, Span, States, advance, locate
from fla.runtime.compiler import kernel
from fla.runtime.gluon import async_load, barrier

STAGES = gl.constexpr(3)


class Stages(NamedTuple):
    """Room in shared memory for STAGES chunks. What no product reads takes none."""

    queries: Any
    keys: Any
    writes: Any
    tokens: Any  # V or dO
    scores: Any
    inverse: Any
    factors: Any
    decay: Any


@gluon.jit
def new_stages(spec: gl.constexpr) -> Stages:
    return Stages(
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, SIDE, spec.K], SWIZZLED),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, SIDE, spec.K], SWIZZLED),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, SIDE, spec.K], SWIZZLED),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, SIDE, SIDE], SWIZZLED),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, SIDE, SIDE], SWIZZLED),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, SIDE, SIDE], SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [STAGES, 4 * SIDE], PLAIN),
        gl.allocate_shared_memory(gl.float32, [STAGES, spec.K], PLAIN),
    )


@gluon.jit
def from_end(segment: Span, step: gl.tensor, spec: gl.constexpr) -> Span:
    """A segment's chunks, last to first, and then empty ones."""
    count = gl.cdiv(segment.length, SIDE)
    return advance(segment, gl.where(step < count, count - 1 - step, count), spec)


@gluon.jit
def fetch_chunk(
    stages: Stages,
    step: gl.tensor,
    p: Prepared,
    values: Rows,
    first: gl.tensor,
    s: Span,
    spec: gl.constexpr,
    READS: gl.constexpr,
) -> None:
    """Without READS, it leaves out what only the outputs need. Values past the last are zero."""
    stage, exists = step % STAGES, s.length > 0
    fetch_into(stages.keys.index(stage), p.keys, s, 0)
    length = gl.where(first < spec.V, s.length, 0)
    fetch_into(stages.tokens.index(stage), values, Span(s.batch, s.head, s.start, length, s.chunk, s.first), first)
    async_load(stages.inverse.index(stage), p.inverse + square_offsets(s), exists)
    if READS:
        fetch_into(stages.queries.index(stage), p.queries, s, 0)
        async_load(stages.scores.index(stage), p.scores + square_offsets(s), exists)
    d = gl.arange(0, spec.K, SPREAD)
    if spec.per_channel:
        fetch_into(stages.writes.index(stage), p.writes, s, 0)
        decay = p.decay + s.chunk * spec.K + d
    else:
        n = gl.arange(0, 4 * SIDE, SPREAD)
        factors = p.factors + s.chunk * (3 * SIDE) + n
        async_load(stages.factors.index(stage), factors, exists & (n < 3 * SIDE))
        decay = p.decay + s.chunk + 0 * d
    async_load(stages.decay.index(stage), decay, exists)
    async_copy.commit_group()


@gluon.jit
def await_chunk() -> None:
    """Past this barrier, every warp has also finished with the chunk before.

    As in Triton's own pipelines, products read what was fetched without `publish`, whose fence would wait for stores.
    """
    async_copy.wait_group(STAGES - 2)
    barrier()


@gluon.jit
def factor(stages: Stages, stage: gl.tensor, index: gl.constexpr, spec: gl.constexpr) -> gl.tensor:
    """What turns q, k and k into Qg, Kg and Wd, for an index of 0, 1 and 2."""
    if spec.per_channel:
        return 1.0
    else:
        return stages.factors.index(stage).slice(index * SIDE, SIDE).load(gl.SliceLayout(0, PRODUCT))[None, :]


@gluon.jit
def decayed(state: gl.tensor, decay: Shared) -> gl.tensor:
    return state * decay.load(gl.SliceLayout(0, state.type.layout))[None, :]


@gluon.jit
def start_update(state: gl.tensor, a: gl.tensor, b: Shared) -> gl.tensor:
    layout: gl.constexpr = state.type.layout
    return start_product(left(a, gl.bfloat16, layout), b, state)


@gluon.jit
def state_indices(first: gl.tensor, spec: gl.constexpr) -> tuple:
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, spec.K, 16])
    return first + row_index(layout)[:, None], column_index(layout, spec.K)[None, :]


@gluon.jit
def keep_state(states: gl.tensor, s: Span, first: gl.tensor, rounded: gl.tensor, spec: gl.constexpr) -> None:
    if states is not None:
        values, d = first + row_index(LINES)[:, None], column_index(LINES, spec.K)[None, :]
        store_chunk_state(states, s, values, d, gl.convert_layout(rounded, LINES), spec)


@kernel("T", "size", jit=gluon.jit)
def scan(
    x: Inputs, p: Prepared, start: States, out: ScanResults, table: gl.tensor, T: int, size: int, spec: gl.constexpr
) -> None:
    identity: gl.constexpr = out.transitions is not None
    reads: gl.constexpr = out.tokens is not None
    blocks: gl.constexpr = (spec.V + (spec.K if identity else 0)) // SIDE
    lane, first = gl.program_id(0) // blocks, gl.program_id(0) % blocks * SIDE
    segment, stages = locate(table, lane, T, size, spec), new_stages(spec)
    for step in gl.static_range(STAGES - 1):
        fetch_chunk(stages, step, p, x.v, first, advance(segment, step, spec), spec, reads)
    values, d = state_indices(first, spec)
    state = gl.where(values - spec.V == d, 1.0, 0.0) if identity else load_start(start, lane, values, d, spec)
    for step in range(gl.cdiv(segment.length, SIDE)):
        s, stage, rounded = advance(segment, step, spec), step % STAGES, left(state)
        await_chunk()
        keys = stages.keys.index(stage)
        predicted = start_product(rounded, transposed(keys))
        if reads:
            recalled = start_product(rounded, transposed(stages.queries.index(stage)))
        state, v = decayed(state, stages.decay.index(stage)), transposed(stages.tokens.index(stage)).load(PRODUCT)
        fetch_chunk(stages, step + STAGES - 1, p, x.v, first, advance(s, STAGES - 1, spec), spec, reads)
        keep_state(out.states, s, first, rounded, spec)
        if reads:
            predicted, recalled = finish((predicted, recalled))
        else:
            predicted = finish((predicted,))

        # E = Y (V - Kg S);  O = Qg S + Aqw E;  S = decay S + Wd^T E
        surprise = widen(v) - predicted * factor(stages, stage, 1, spec)
        errors = product(left(surprise), transposed(stages.inverse.index(stage)))
        if reads:
            o = product(left(errors), transposed(stages.scores.index(stage)), recalled * factor(stages, stage, 0, spec))
        writes = stages.writes.index(stage) if spec.per_channel else keys
        updated = start_update(state, errors * factor(stages, stage, 2, spec), writes)
        if reads:
            store_block(out.tokens, s, first, o.trans())
        if out.errors is not None:
            store_block(out.errors, s, first, errors.trans())
        state = finish((updated,))
    async_copy.wait_group(0)
    store_end(out.end, lane, values, d, state, spec)
    if identity:
        store_transitions(out.transitions, lane, values - spec.V, d, state, spec)


@kernel("T", "size", jit=gluon.jit)
def scan_back(
    x: Inputs,
    p: Prepared,
    do: Rows,
    start: States,
    out: ScanResults,
    table: gl.tensor,
    T: int,
    size: int,
    spec: gl.constexpr,
) -> None:
    blocks: gl.constexpr = spec.V // SIDE
    lane, first = gl.program_id(0) // blocks, gl.program_id(0) % blocks * SIDE
    segment, stages = locate(table, lane, T, size, spec), new_stages(spec)
    for step in gl.static_range(STAGES - 1):
        fetch_chunk(stages, step, p, do, first, from_end(segment, step, spec), spec, True)
    values, d = state_indices(first, spec)
    state_grad = load_start(start, lane, values, d, spec)
    for step in range(gl.cdiv(segment.length, SIDE)):
        s, stage, rounded = from_end(segment, step, spec), step % STAGES, left(state_grad)
        await_chunk()

        # dV = Y^T (Aqw^T dO + Wd dS);  dS = decay dS + Qg^T dO - Kg^T dV
        keys, output_grad = stages.keys.index(stage), transposed(stages.tokens.index(stage))
        carried = start_product(rounded, transposed(stages.writes.index(stage) if spec.per_channel else keys))
        own = start_product(output_grad, stages.scores.index(stage))
        scaled = widen(output_grad.load(PRODUCT)) * factor(stages, stage, 0, spec)
        updated = start_update(decayed(state_grad, stages.decay.index(stage)), scaled, stages.queries.index(stage))
        ahead = step + STAGES - 1
        fetch_chunk(stages, ahead, p, do, first, from_end(segment, ahead, spec), spec, True)
        keep_state(out.states, s, first, rounded, spec)
        carried, own, state_grad = finish((carried, own, updated))
        dv = product(left(own + carried * factor(stages, stage, 2, spec)), stages.inverse.index(stage))
        updated = start_update(state_grad, dv * -factor(stages, stage, 1, spec), keys)
        if out.tokens is not None:
            store_block(out.tokens, s, first, dv.trans())
        state_grad = finish((updated,))
    async_copy.wait_group(0)
    store_end(out.end, lane, values, d, state_grad, spec)
