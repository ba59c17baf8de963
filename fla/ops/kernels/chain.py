"""Chain the segments of a split sequence. One program takes a block of one head's values through one sequence."""

import triton
import triton.language as tl

from fla.ops.kernels.packing import sequence_bounds
from fla.ops.kernels.scan import load_start, store_end
from fla.ops.kernels.tiles import States, load_matrix, matrix_at, state_mask
from fla.runtime.compiler import kernel


@triton.jit
def transit(
    state: tl.tensor, transitions: tl.tensor, segment: tl.tensor, spec: tl.constexpr, BACK: tl.constexpr
) -> tl.tensor:
    """S M, or dS M^T. Rounding errors would add up over the segments, so this product keeps float32's precision."""
    width: tl.constexpr = min(spec.whole_key, 8192 // spec.whole_key)  # Rows of M at a time
    parts: tl.constexpr = spec.whole_key // width
    columns, result = tl.arange(0, spec.whole_key)[None, :], tl.zeros_like(state)
    for part in tl.static_range(parts):
        rows = part * width + tl.arange(0, width)[:, None]
        at = columns * spec.K + rows if BACK else rows * spec.K + columns
        M = tl.load(transitions + segment * (spec.K * spec.K) + at, (rows < spec.K) & (columns < spec.K), 0.0)
        chosen = tl.arange(0, parts)[None, :, None] == part
        piece = tl.sum(tl.where(chosen, tl.reshape(state, [state.shape[0], parts, width]), 0.0), 1)
        result = tl.dot(piece, M, result, input_precision="tf32x3")
    return result


@kernel("N", "T", "size")
def chain(
    transitions: tl.tensor,
    shifts: tl.tensor,
    start: States,
    starts: tl.tensor,
    end: States,
    cu_seqlens: tl.tensor,
    N: int,
    T: int,
    size: int,
    spec: tl.constexpr,
    BV: tl.constexpr,
    BACK: tl.constexpr,
) -> None:
    """A segment maps its incoming state to `S M + shift`, and its outgoing state's gradient to `dS M^T + shift`.

    Writes what each segment's scan starts from, and what is left after the sequence.
    """
    blocks: tl.constexpr = (spec.V + BV - 1) // BV
    lane, values = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BV + tl.arange(0, BV)[:, None]
    n, d = lane // spec.heads, tl.arange(0, spec.whole_key)[None, :]
    if cu_seqlens is None:
        count = tl.cdiv(T, size)
        first = n * count
    else:
        left, right = sequence_bounds(cu_seqlens, n, N, T)
        count, first = tl.cdiv(right - left, size), n + left // size
    state = load_start(start, lane, values, d, spec)
    for step in range(count):
        segment = (first + (count - 1 - step if BACK else step)).to(tl.int64) * spec.heads + lane % spec.heads
        tl.store(matrix_at(starts, segment, values, d, spec.V, spec.K), state, state_mask(values, d, spec.V, spec.K))
        if spec.simple:
            state *= tl.load(transitions + segment)
        else:
            state = transit(state, transitions, segment, spec, BACK)
        state += load_matrix(shifts, segment, values, d, spec.V, spec.K)
    store_end(end, lane, values, d, state, spec)
