"""The backward scan and all gradients in one kernel, for a decay per channel. Neither dS nor E reaches memory.

The gradients need every register, so dS waits in shared memory meanwhile, in the place of the scan's tiles. That leaves
no room to bring the next chunk early. A chunk comes while its gates are activated.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import condition

from fla.ops.kernels.activations import Inputs
from fla.ops.kernels.configs import WIDE
from fla.ops.kernels.gluon.channel_grads import (
    activate,
    find_grads,
    load_chunk,
    load_decay,
    share_parts,
    store_beta_grads,
    store_gate_grads,
    sum_terms,
)
from fla.ops.kernels.gluon.decays import from_start, to_end
from fla.ops.kernels.gluon.equations import weigh
from fla.ops.kernels.gluon.fused.copies import (
    TILE,
    Described,
    Descriptions,
    await_copies_out,
    await_signal,
    chunk_box,
    copy_in,
    copy_out,
    expect,
    matrix_box,
    new_signals,
    state_box,
    warm,
    warm_part,
)
from fla.ops.kernels.gluon.fused.runs import enter, leave
from fla.ops.kernels.gluon.fused.step_back import STATE, Values, finish_back, start_back
from fla.ops.kernels.gluon.grads import Products, diagonal_of, start_key_grads, start_pair_grads, times
from fla.ops.kernels.gluon.moves import load_gates, pin, unknown_zero
from fla.ops.kernels.gluon.products import finish, publish
from fla.ops.kernels.gluon.tiles import (
    PLAIN,
    SIDE,
    Shared,
    by_column,
    by_row,
    column_index,
    column_sums,
    columns_layout,
    lines_layout,
    new_tile,
    read,
    row_index,
    share,
    shelve,
)
from fla.ops.kernels.grads import InputGrads
from fla.ops.kernels.prepare import Prepared
from fla.ops.kernels.scan import ScanResults
from fla.ops.kernels.schedule import Schedule, Work, count_runs, find_run
from fla.ops.kernels.tiles import Rows, Span, States, advance, row_start
from fla.runtime.compiler import kernel
from fla.runtime.gluon import barrier

LINES, COLUMNS = gl.constexpr(lines_layout(WIDE, 8)), gl.constexpr(columns_layout(8))
ONE = gl.constexpr(gl.BlockedLayout([1], [32], [8], [0]))
PARKED = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))  # Float32 from a product's layout, with no conflicts


class Room(NamedTuple):
    """What lasts from one step to the next. The compiler lays all other tiles over each other."""

    q: Any  # This and k end up holding their gradients.
    k: Any
    keys_in: Any
    values_in: Any


@gluon.jit
def note_down(s: Span) -> Shared:
    note = gl.allocate_shared_memory(gl.int64, [8], PLAIN)
    for n in gl.static_range(len(s)):
        note.slice(n, 1).store(gl.full([1], s[n], gl.int64, ONE))
    return note


@gluon.jit
def chunk_of(run: Shared, index: gl.tensor, spec: gl.constexpr) -> Span:
    """Each part of a step reads the note again, so that no address waits in a register for a later part."""
    s: "tuple" = ()
    for n in gl.static_range(7):
        s += (gl.sum(run.slice(n, 1).load(ONE), 0),)
    span = Span(s[0], s[1].to(gl.int32), s[2], s[3].to(gl.int32), s[4], s[5], s[6].to(gl.int32))
    return advance(span, gl.maximum(index, unknown_zero()), spec)


@gluon.jit
def warm_chunk(x: Inputs, p: Prepared, s: Span, spec: gl.constexpr) -> None:
    """What its first loads will ask for."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [8, 4], [8, 1], [1, 0])
    grain: gl.constexpr = 512 // x.g.data.dtype.element_ty.primitive_bitwidth
    t, d = (
        gl.minimum(row_index(layout), s.length - 1),
        gl.minimum(column_index(layout, WIDE // grain) * grain, spec.K - 1),
    )
    warm(row_start(x.g, s.batch, s.head, s.start) + (t[:, None] * x.g.token + d[None, :]))
    warm(x.beta + s.first + t * spec.heads)
    warm_part(p.norms, s.chunk, 2 * SIDE, 2 * SIDE)
    warm_part(p.closed_at, s.chunk, spec.level_blocks * SIDE, 2 * SIDE)
    warm_part(p.decay, s.chunk, spec.padded_key, WIDE)


@gluon.jit
def step_back(
    grad: gl.tensor,
    run: Shared,
    index: gl.tensor,
    step: gl.tensor,
    room: Room,
    x: Inputs,
    p: Prepared,
    do: Rows,
    scanned: ScanResults,
    out: InputGrads,
    d: Descriptions,
    spec: gl.constexpr,
) -> gl.tensor:
    """dS before the run's chunk at `index`."""
    s = chunk_of(run, index, spec)
    decay, loaded = load_decay(p, s, 0, COLUMNS, spec), load_chunk(x, p, s, 0, spec)
    signal = expect(room.keys_in, step, 2 * TILE)
    copy_in(room.q, d.q, chunk_box(x.q, s), signal)
    copy_in(room.k, d.k, chunk_box(x.k, s), signal)
    output_grad, v, state = new_tile(SIDE, WIDE, spec), new_tile(SIDE, WIDE, spec), new_tile(WIDE, WIDE, spec)
    scores, inverse, signal = (
        new_tile(SIDE, SIDE, spec),
        new_tile(SIDE, SIDE, spec),
        expect(room.values_in, step, 5 * TILE),
    )
    copy_in(output_grad, d.o, chunk_box(do, s), signal)
    copy_in(v, d.v, chunk_box(x.v, s), signal)
    copy_in(state, d.states, state_box(s, spec, scanned.compact), signal)
    copy_in(scores, d.scores, matrix_box(s), signal)
    copy_in(inverse, d.inverse, matrix_box(s), signal)
    c = activate(x, s, 0, room.q, room.k, loaded, spec)
    decay = shelve(decay)
    publish(spec)

    factor = from_start(c.gates, spec)
    await_signal(room.keys_in, step)
    k, k_norm = read(c.k), by_row(c.k_norm)
    queries = share(weigh(read(c.q), factor, c.q_norm, x.scale), spec.operand)
    keys = share(weigh(k, factor, k_norm), spec.operand)
    writes = share(weigh(k, to_end(c.gates, spec), c.beta, k_norm), spec.operand)
    publish(spec)

    y = Values(output_grad, v, writes, state, new_tile(WIDE, WIDE, spec), scores, inverse)
    grad, carried = start_back(grad, by_column(decay, STATE), writes, y, spec)
    await_signal(room.values_in, step)
    grad = finish((finish_back(grad, carried, queries, keys, (None, None, None), y, None, spec),), spec)[0]
    publish(spec)

    copy_out(d.dv, chunk_box(scanned.tokens, chunk_of(run, index, spec)), y.dv)
    q_pairs, k_pairs = start_pair_grads(y.do, y.dv, y.v, spec)
    carried = column_sums(times(y.state, y.state_grad, LINES))
    pin()
    q_reads, k_reads, written = start_key_grads(y.do, y.dv, y.v, y.state, y.state_grad, (None, None, None), spec)
    q_pairs, k_pairs, q_reads, k_reads, written = finish((q_pairs, k_pairs, q_reads, k_reads, written), spec)
    await_copies_out()
    barrier()
    parked = gl.allocate_shared_memory(gl.float32, [WIDE, WIDE], PARKED, grad)
    diagonal = shelve(diagonal_of(q_pairs))
    products = Products(q_pairs, k_pairs, q_reads, k_reads, written, carried, diagonal, None, None)

    warm_chunk(x, p, chunk_of(run, index - 1, spec), spec)
    grads = find_grads(x, None, 0, c, products, by_column(decay, COLUMNS), spec)

    room.q.store(grads.q.to(spec.operand))
    room.k.store(grads.k.to(spec.operand))
    ends = share_parts(grads.ends, 2)
    publish(spec)
    s = chunk_of(run, index, spec)
    gates = load_gates(x, s, 0, WIDE, spec)
    copy_out(d.dq, chunk_box(out.q, s), room.q)
    copy_out(d.dk, chunk_box(out.k, s), room.k)
    pin()
    store_beta_grads(out, s, 0, c, grads, spec)
    store_gate_grads(out, s, 0, sum_terms(ends, grads, spec), gates, spec)
    await_copies_out()
    return parked.load(STATE)


@kernel("T", "size", "rows", jit=gluon.jit)
def channel_backward(
    x: Inputs,
    p: Prepared,
    do: Rows,
    start: States,
    scanned: ScanResults,
    out: InputGrads,
    Q: Described,
    K: Described,
    V: Described,
    DO: Described,
    S: Described,
    A: Described,
    Y: Described,
    DQ: Described,
    DK: Described,
    DV: Described,
    schedule: Schedule,
    table: gl.tensor,
    T: int,
    size: int,
    rows: int,
    spec: gl.constexpr,
) -> None:
    work, d = Work(schedule, table, T, size, rows), Descriptions(Q, K, V, DO, S, A, Y, DQ, DK, DV)
    room = Room(new_tile(SIDE, WIDE, spec), new_tile(SIDE, WIDE, spec), new_signals(1), new_signals(1))
    index, step = gl.to_tensor(0), gl.to_tensor(0)
    while condition(index < count_runs(work), disable_licm=True):
        run = find_run(work, index, spec, BACK=True)
        grad, left = enter(work, run, start, 0, spec)[0], gl.cdiv(run.span.length, SIDE)
        note = note_down(run.span)
        while condition(left > 0, disable_licm=True):
            left -= 1
            grad = step_back(grad, note, left, step, room, x, p, do, scanned, out, d, spec)
            step += 1
        leave(work, find_run(work, index, spec, BACK=True), scanned.end, 0, (grad,), spec)
        index += 1
