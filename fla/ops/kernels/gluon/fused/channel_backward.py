"""The backward scan and all gradients in one kernel, for a decay per channel. Neither dS nor E reaches memory.

The gradients need every register, so dS waits in shared memory meanwhile, in the place of the scan's tiles. That leaves
no room to fetch the next chunk early. It is brought as far as the L2 cache.
"""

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
    store_gate_grads,
    store_grads,
)
from fla.ops.kernels.gluon.decays import from_start, to_end
from fla.ops.kernels.gluon.fused.copies import warm_matrix, warm_tokens
from fla.ops.kernels.gluon.fused.runs import enter, leave
from fla.ops.kernels.gluon.fused.step_back import STATE, Values, finish_back, start_back
from fla.ops.kernels.gluon.grads import Products, diagonal_of, times
from fla.ops.kernels.gluon.moves import (
    await_fetches,
    close_group,
    fetch,
    fetch_into,
    pin,
    square_at,
    state_at,
    tokens_at,
    unknown_zero,
)
from fla.ops.kernels.gluon.products import finish, publish, start_product, transposed
from fla.ops.kernels.gluon.tiles import (
    PLAIN,
    SIDE,
    Shared,
    by_column,
    by_row,
    column_sums,
    columns_layout,
    lines_layout,
    new_tile,
    read,
    share,
    shelve,
)
from fla.ops.kernels.grads import InputGrads
from fla.ops.kernels.prepare import Prepared
from fla.ops.kernels.schedule import Schedule, Work, count_runs, find_run
from fla.ops.kernels.tiles import Rows, Span, States, advance
from fla.runtime.compiler import kernel

LINES, COLUMNS = gl.constexpr(lines_layout(WIDE, 8)), gl.constexpr(columns_layout(8))
ONE = gl.constexpr(gl.BlockedLayout([1], [32], [8], [0]))
PARKED = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))  # Float32 from a product's layout, with no conflicts


@gluon.jit
def fetch_matrix(place: "tuple", spec: gl.constexpr) -> Shared:
    tile = new_tile(place[0].shape[0], place[0].shape[1], spec)
    fetch_into(tile, place)
    return tile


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
    for n in gl.static_range(6):
        s += (gl.sum(run.slice(n, 1).load(ONE), 0),)
    span = Span(s[0], s[1].to(gl.int32), s[2], s[3].to(gl.int32), s[4], s[5])
    return advance(span, gl.maximum(index, unknown_zero()), spec)


@gluon.jit
def warm_chunk(x: Inputs, p: Prepared, do: Rows, states: gl.tensor, s: Span, spec: gl.constexpr) -> None:
    tensors = x.g, x.q, x.k, do, x.v
    for n in gl.static_range(len(tensors)):
        warm_tokens(tensors[n], s)
    warm_matrix(states, s, spec.V, spec.K)
    warm_matrix(p.scores, s, SIDE // 2, 2 * SIDE)
    warm_matrix(p.inverse, s, SIDE // 2, 2 * SIDE)


@gluon.jit
def step_back(
    grad: gl.tensor,
    loaded: "tuple",
    run: Shared,
    index: gl.tensor,
    x: Inputs,
    p: Prepared,
    do: Rows,
    dv: Rows,
    states: gl.tensor,
    out: InputGrads,
    spec: gl.constexpr,
    WARM: gl.constexpr,
) -> tuple:
    s = chunk_of(run, index, spec)
    q, k = fetch(x.q, s, 0, WIDE), fetch(x.k, s, 0, WIDE)
    close_group()
    decay = load_decay(p, s, 0, COLUMNS, spec)
    c = activate(x, s, 0, q, k, loaded, spec)
    decay = shelve(decay)
    await_fetches()
    publish(spec)

    s = chunk_of(run, index, spec)
    output_grad, v = fetch(do, s, 0, WIDE), fetch(x.v, s, 0, WIDE)
    state = fetch_matrix(state_at(states, s, 0, 0, (WIDE, WIDE), spec), spec)
    scores, inverse = fetch_matrix(square_at(p.scores, s), spec), fetch_matrix(square_at(p.inverse, s), spec)
    close_group()
    factor, k, k_norm = from_start(c.gates, spec), read(c.k), by_row(c.k_norm)
    queries = share(read(c.q) * factor * (by_row(c.q_norm) * x.scale)[:, None], spec.operand)
    keys = share(k * factor * k_norm[:, None], spec.operand)
    writes = share(k * to_end(c.gates, spec) * (k_norm * by_row(c.beta))[:, None], spec.operand)
    await_fetches()
    publish(spec)

    y = Values(output_grad, v, writes, state, new_tile(WIDE, WIDE, spec), scores, inverse)
    grad, carried = start_back(grad, by_column(decay, STATE), writes, y, spec)
    grad = finish((finish_back(grad, carried, queries, keys, None, y, None, spec),), spec)[0]
    publish(spec)

    q_pairs, k_pairs = start_product(y.do, transposed(y.v), spec), start_product(y.dv, transposed(y.v), spec)
    at, exists = tokens_at(dv, chunk_of(run, index, spec), 0, WIDE)
    gl.store(at, y.dv.load(LINES), exists)
    carried = column_sums(times(y.state, y.state_grad, LINES))
    pin()
    q_reads, k_reads = start_product(y.do, y.state, spec), start_product(y.dv, y.state, spec)
    written = start_product(y.v, y.state_grad, spec)
    q_pairs, k_pairs, q_reads, k_reads, written = finish((q_pairs, k_pairs, q_reads, k_reads, written), spec)
    parked = gl.allocate_shared_memory(gl.float32, [WIDE, WIDE], PARKED, grad)
    diagonal = shelve(diagonal_of(q_pairs))
    products = Products(q_pairs, k_pairs, q_reads, k_reads, written, carried, diagonal, None, None)

    if WARM == 1:
        warm_chunk(x, p, do, states, chunk_of(run, index - 1, spec), spec)
    grads = find_grads(x, None, 0, c, products, by_column(decay, COLUMNS), spec)
    if WARM == 2:
        warm_chunk(x, p, do, states, chunk_of(run, index - 1, spec), spec)
    s = chunk_of(run, index, spec)
    dg = store_grads(x, out, s, 0, c, grads, spec)
    loaded = load_chunk(x, p, chunk_of(run, index - 1, spec), 0, spec)
    store_gate_grads(out, s, 0, dg, spec)
    return parked.load(STATE), loaded


@kernel("T", "size", "rows", jit=gluon.jit)
def channel_backward(
    x: Inputs,
    p: Prepared,
    do: Rows,
    dv: Rows,
    states: gl.tensor,
    start: States,
    end: States,
    out: InputGrads,
    schedule: Schedule,
    table: gl.tensor,
    T: int,
    size: int,
    rows: int,
    spec: gl.constexpr,
    WARM: gl.constexpr,
) -> None:
    work, index = Work(schedule, table, T, size, rows), gl.to_tensor(0)
    while condition(index < count_runs(work), disable_licm=True):
        run = find_run(work, index, spec, BACK=True)
        grad, left = enter(work, run, start, 0, spec)[0], gl.cdiv(run.span.length, SIDE)
        note = note_down(run.span)
        loaded = load_chunk(x, p, chunk_of(note, left - 1, spec), 0, spec)
        while condition(left > 0, disable_licm=True):
            left -= 1
            grad, loaded = step_back(grad, loaded, note, left, x, p, do, dv, states, out, spec, WARM)
        leave(work, find_run(work, index, spec, BACK=True), end, 0, (grad,), spec)
        index += 1
