"""../prepare.py, which has the equations, with one program for each chunk."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.ops.kernels.activations import Inputs, activate_beta, floored_gate, inverse_root, load_beta, load_gate
from fla.ops.kernels.decays import close_rows, head_sums, level_factors
from fla.ops.kernels.gluon.decays import (
    decays_between,
    from_start,
    gap_to_anchor,
    head_decays,
    level_columns,
    portions,
    stretched,
    to_end,
)
from fla.ops.kernels.gluon.equations import weigh
from fla.ops.kernels.gluon.inverse import invert
from fla.ops.kernels.gluon.moves import (
    await_fetches,
    close_group,
    fetch,
    load_gates,
    pin,
    square_at,
    store,
    store_block,
    times_erase,
)
from fla.ops.kernels.gluon.products import finish, publish, row_squares, start_product, transposed
from fla.ops.kernels.gluon.tiles import (
    PRODUCT,
    SIDE,
    VECTOR,
    Shared,
    block_of,
    by_column,
    by_row,
    column_index,
    column_parts,
    column_sums,
    columns_layout,
    read,
    row_and_column,
    row_index,
    share,
    shelve,
    widen,
)
from fla.ops.kernels.prepare import Prepared, load_norms, store_factors, store_norms
from fla.ops.kernels.tiles import Span, locate_chunk, ones_like, vector_at
from fla.runtime.compiler import kernel

RUNS = gl.constexpr(gl.BlockedLayout([8], [32], [4], [0]))  # Eight numbers of a vector in each thread


@gluon.jit
def norm_of(tile: Shared, spec: gl.constexpr) -> gl.tensor:
    """1 / |x| for each row, or 1 without l2norm."""
    if spec.l2norm:
        return inverse_root(row_squares(tile, spec))
    else:
        return ones_like(row_index(PRODUCT))


@gluon.jit
def level_scores(x: Shared, rows: gl.tensor, writes: "tuple", spec: gl.constexpr) -> gl.tensor:
    reads, total = portions(read(x) * rows, spec), None
    for part in gl.static_range(spec.operand_parts):
        total = start_product(reads[part], transposed(writes[part]), spec, total)
    return finish((total,), spec)[0]


@gluon.jit
def add_levels(
    x: Inputs,
    s: Span,
    block: gl.tensor,
    q: Shared,
    k: Shared,
    gates: Shared,
    qk: gl.tensor,
    kk: gl.tensor,
    spec: gl.constexpr,
) -> tuple:
    """Add one block of channels to both score matrices, halving the blocks of tokens until every row has closed."""
    t = row_index(PRODUCT)
    fixed, own = column_parts()
    closed_at, half, more = t * 0, gl.to_tensor(SIDE), gl.to_tensor(True)
    while more:
        gap = gap_to_anchor(gates, half, spec)
        closed_at = close_rows(closed_at, gap, t, half, spec)
        all_closed_at = shelve(closed_at)  # Between the same barriers
        rows, columns = level_factors(gap, t[:, None], half, spec)
        keys = read(k) * columns
        writes: "tuple" = (share(keys, gl.bfloat16),)
        if spec.operand_parts > 1:
            writes += (share(stretched(keys, 1, spec), gl.bfloat16),)
        publish(spec)
        first, count = level_columns(closed_at, half)
        pairs = (fixed ^ (own ^ first[:, None])) < count[:, None]
        qk = gl.where(pairs, qk + level_scores(q, rows, writes, spec), qk)
        if spec.delta:
            kk = gl.where(pairs, kk + level_scores(k, times_erase(rows, x, s, block * SIDE, spec), writes, spec), kk)
        more = gl.min(all_closed_at.load(VECTOR), 0) == 0
        half //= 2
    return qk, kk, closed_at


@gluon.jit
def clear(x: gl.tensor, s: Span, size: gl.constexpr) -> None:
    if x is not None:
        for start in gl.static_range(0, size, 1024):
            n = start + gl.arange(0, 1024, RUNS)
            gl.store(x + s.chunk * size + n, 0, n < size)


@gluon.jit
def clear_slot(p: Prepared, s: Span, spec: gl.constexpr) -> None:
    """No kernel reads an empty slot. But it is part of the op's results, which must not differ between calls."""
    clear(p.factors, s, 3 * SIDE)
    clear(p.decay, s, spec.padded_key if spec.per_channel else 1)
    clear(p.scores, s, SIDE * SIDE)
    clear(p.inverse, s, SIDE * SIDE)
    clear(p.norms, s, 2 * SIDE)
    clear(p.closed_at, s, spec.level_blocks * SIDE)


@gluon.jit
def prepare_channels(
    x: Inputs, p: Prepared, s: Span, spec: gl.constexpr, SCORES: gl.constexpr, OPERANDS: gl.constexpr
) -> None:
    t = row_index(PRODUCT)
    i, j = row_and_column()
    raw, gate, live = load_gates(x, s, 0, spec.whole_key, spec)
    beta = load_beta(x, s, t, spec)
    if not (SCORES and spec.l2norm):
        q_norm, k_norm = load_norms(p, s, t, spec)
    qs, ks = fetch(x.q, s, 0, spec.whole_key), fetch(x.k, s, 0, spec.whole_key)
    close_group()
    pin()
    g = floored_gate(widen(raw), gate, live, spec)[0]
    all_gates = share(g, gl.float16)
    if SCORES:
        d = column_index(columns_layout(4), spec.whole_key)
        gl.store(p.decay + s.chunk * spec.padded_key + d, gl.exp2(column_sums(g)), d < spec.padded_key)
    await_fetches()
    publish(spec)
    if SCORES and spec.l2norm:
        q_norm, k_norm = norm_of(qs, spec), norm_of(ks, spec)
        store_norms(p, s, t, q_norm, k_norm)
    q_norm, w_norm = q_norm * x.scale, k_norm * activate_beta(beta, spec)[0]
    if SCORES:
        store_factors(p, s, t, q_norm, k_norm, w_norm)
    q_size, k_size, w_size = shelve(q_norm), shelve(k_norm), shelve(w_norm)

    for block in range(spec.level_blocks if OPERANDS else 0):
        q, k, gates = block_of(qs, block), block_of(ks, block), block_of(all_gates, block)
        factor = from_start(gates, spec)
        store_block(p.queries, s, block * SIDE, weigh(read(q), factor, q_size))
        keys = read(k)
        if spec.delta:
            erasing = times_erase(keys, x, s, block * SIDE, spec)
            store_block(p.keys, s, block * SIDE, weigh(erasing, factor, k_size))
        store_block(p.writes, s, block * SIDE, weigh(keys, to_end(gates, spec), w_size))
    if SCORES:
        qk, kk = gl.zeros([SIDE, SIDE], gl.float32, PRODUCT), gl.zeros([SIDE, SIDE], gl.float32, PRODUCT)
        for block in range(spec.level_blocks):
            q, k, gates = block_of(qs, block), block_of(ks, block), block_of(all_gates, block)
            qk, kk, closed_at = add_levels(x, s, block, q, k, gates, qk, kk, spec)
            gl.store(vector_at(p.closed_at, s, block, spec.level_blocks, t), closed_at)
        w_sizes = by_column(w_size)[None, :]
        store(square_at(p.scores, s), gl.where(j <= i, qk * by_row(q_size)[:, None] * w_sizes, 0.0))
        if spec.delta:
            store(square_at(p.inverse, s), invert(kk * by_row(k_size)[:, None] * w_sizes, spec))


@kernel("T", jit=gluon.jit)
def channel_prepare(
    x: Inputs, p: Prepared, table: gl.tensor, T: int, spec: gl.constexpr, SCORES: gl.constexpr, OPERANDS: gl.constexpr
) -> None:
    """Without OPERANDS it leaves Qg, Kg and Wd to a wide scan."""
    s = locate_chunk(table, gl.program_id(0), T, spec)
    if table is not None and s.length <= 0:
        if SCORES:
            clear_slot(p, s, spec)
        return
    prepare_channels(x, p, s, spec, SCORES, OPERANDS)


@gluon.jit
def start_pairs(x: Shared, k: Shared, spec: gl.constexpr) -> gl.tensor:
    pairs = None
    for block in gl.static_range(spec.level_blocks):
        pairs = start_product(block_of(x, block), transposed(block_of(k, block)), spec, pairs)
    return pairs


@gluon.jit
def pair_weights(sums: Shared, w_norm: Shared) -> gl.tensor:
    """With one decay a head: what turns a row of q k^T or k k^T into one of Aqw or Akw, but for its own norm."""
    return decays_between(sums) * by_column(w_norm)[None, :]


@gluon.jit
def prepare_head(x: Inputs, p: Prepared, s: Span, spec: gl.constexpr) -> None:
    t, tokens = row_index(PRODUCT), gl.arange(0, SIDE, VECTOR)
    raw, gate, live = load_gate(x, s, tokens, None, spec)
    beta = load_beta(x, s, t, spec)
    q, k = fetch(x.q, s, 0, spec.whole_key), fetch(x.k, s, 0, spec.whole_key)
    close_group()
    pin()
    sums, end = head_sums(floored_gate(raw, gate, live, spec)[0], tokens, spec)
    sums, beta = shelve(sums), activate_beta(beta, spec)[0]
    await_fetches()
    q_norm, k_norm = norm_of(q, spec), norm_of(k, spec)
    store_norms(p, s, t, q_norm, k_norm)
    q_norm, w_norm = q_norm * x.scale, k_norm * beta
    reads, writes = head_decays(by_row(sums), end)
    decay = gl.exp2(end)
    store_factors(p, s, t, q_norm * reads, k_norm * reads, w_norm * writes)
    gl.store(p.decay + s.chunk, decay)
    weights = pair_weights(sums, shelve(w_norm))
    qk, kk = finish((start_pairs(q, k, spec), start_pairs(k, k, spec)), spec)
    store(square_at(p.scores, s), weigh(qk, weights, q_norm))
    store(square_at(p.inverse, s), invert(weigh(kk, weights, k_norm), spec))


@kernel("T", jit=gluon.jit)
def head_prepare(x: Inputs, p: Prepared, table: gl.tensor, T: int, spec: gl.constexpr) -> None:
    s = locate_chunk(table, gl.program_id(0), T, spec)
    if table is not None and s.length <= 0:
        clear_slot(p, s, spec)
        return
    prepare_head(x, p, s, spec)
