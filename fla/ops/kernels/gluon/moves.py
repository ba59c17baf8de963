"""Tiles on their way from and to global memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fla.ops.kernels.activations import Inputs, bias_index, erase_keys, load_parameters
from fla.ops.kernels.gluon.tiles import (
    SIDE,
    SWIZZLED,
    Shared,
    column_index,
    keys_layout,
    line_threads,
    lines_layout,
    row_index,
    share,
    token_index,
)
from fla.ops.kernels.tiles import Rows, Span, inside, row_start
from fla.runtime.gluon import async_load, barrier


@gluon.jit
def lines_at(
    start: gl.tensor, stride: gl.constexpr, width: gl.constexpr, count: gl.tensor, first: gl.tensor, shape: "tuple"
) -> tuple:
    """Pointers to the columns from `first` on of `count` rows of `width` numbers, and which of them exist.

    A row's index is split into the thread's own part and a constant, so that one address serves all of a thread's.
    """
    layout: gl.constexpr = lines_layout(shape[1], gl.num_warps())
    step: gl.constexpr = gl.num_warps() * 32 // line_threads(shape[1], gl.num_warps())
    t, d = row_index(layout, shape[0])[:, None], column_index(layout, shape[1])[None, :]
    own, fixed = t & (step - 1), t & -step
    return start + first + (own * stride + d) + fixed * stride, inside(own < count - fixed, first + d, width)


@gluon.jit
def tokens_at(x: Rows, s: Span, first: gl.tensor, columns: gl.constexpr) -> tuple:
    return lines_at(row_start(x, s.batch, s.head, s.start), x.token, x.width, s.length, first, (SIDE, columns))


@gluon.jit
def square_at(x: gl.tensor, s: Span) -> tuple:
    """For a chunk's matrix in a [slots,HV,C,C] tensor."""
    return lines_at(x + s.chunk * (SIDE * SIDE), SIDE, SIDE, SIDE, 0, (SIDE, SIDE))


@gluon.jit
def state_at(
    x: gl.tensor, slot: gl.tensor, value: gl.tensor, key: gl.tensor, shape: "tuple", spec: gl.constexpr
) -> tuple:
    """For a tile of a chunk's state in a [slots,HV,V,K] tensor."""
    count = shape[0] if spec.V % shape[0] == 0 else spec.V - value
    return lines_at(x + (slot * spec.V + value) * spec.K, spec.K, spec.K, count, key, shape)


@gluon.jit
def fetch_into(tile: Shared, place: "tuple") -> None:
    """Start to copy. What does not exist becomes zero."""
    async_load(tile, place[0], place[1])


@gluon.jit
def fetch(x: Rows, s: Span, first: gl.tensor, columns: gl.constexpr) -> Shared:
    tile = gl.allocate_shared_memory(x.data.dtype.element_ty, [SIDE, columns], SWIZZLED)
    fetch_into(tile, tokens_at(x, s, first, columns))
    return tile


@gluon.jit
def load_gates(x: Inputs, s: Span, first: gl.tensor, columns: gl.constexpr, spec: gl.constexpr) -> tuple:
    """`load_gate` for a decay per channel."""
    is_narrow: gl.constexpr = x.g.data.dtype.element_ty.primitive_bitwidth == 16  # Else a thread's two loads share L1.
    at, live = tokens_at(x.g, s, first, columns)
    d = first + column_index(lines_layout(columns, gl.num_warps()), columns)[None, :]
    gate = load_parameters(x.gate, s.head, bias_index(s.head, d, spec))
    return gl.load(at, live, 0.0, cache_modifier=".cg" if spec.fused and is_narrow else ""), gate, live


@gluon.jit
def times_erase(tile: gl.tensor, x: Inputs, s: Span, first: gl.tensor, spec: gl.constexpr) -> gl.tensor:
    """`erase_keys` for a block. beta is loaded at each use, since a small card has no room to keep it."""
    d = first + column_index(keys_layout(gl.num_warps()), tile.shape[1])
    return erase_keys(tile, x, s, token_index()[:, None], d[None, :], spec)


@gluon.jit
def close_group() -> None:
    """The fetches since the last call can be awaited together."""
    async_copy.commit_group()


@gluon.jit
def await_fetches(but: gl.constexpr = 0) -> None:
    """Wait for every group of fetches `but` the last so many, and for the other warps.

    As in Triton's own pipelines, products read what was fetched without `publish`, whose fence would wait for them all.
    """
    async_copy.wait_group(but)
    barrier()


@gluon.jit
def pin() -> None:
    """Keep what is above from mixing with what is below.

    The assembler would put loads off until their use and then wait for them in turn, or start work early and spill it.
    No load sinks past a barrier, and no arithmetic rises past a loop. This one never repeats.
    """
    code: gl.constexpr = "{.reg .pred p; again: setp.ne.b32 p,0,0; bar.red.or.pred p,0,p; @p bra.uni again;}"
    gl.inline_asm_elementwise(code, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def store(place: "tuple", tile: gl.tensor) -> None:
    """A product's result gets into whole lines by way of shared memory."""
    lines = share(tile, place[0].dtype.element_ty).load(lines_layout(tile.shape[1], gl.num_warps()))
    gl.store(place[0], lines, place[1])


@gluon.jit
def store_block(x: Rows, s: Span, first: gl.tensor, tile: gl.tensor) -> None:
    store(tokens_at(x, s, first, tile.shape[1]), tile)


@gluon.jit
def store_lines(x: Rows, s: Span, first: gl.tensor, tile: gl.tensor) -> None:
    """`store_block` for any dtype."""
    at, exists = tokens_at(x, s, first, tile.shape[1])
    gl.store(at, gl.convert_layout(tile, lines_layout(tile.shape[1], gl.num_warps())), exists)


@gluon.jit
def unknown_zero() -> gl.tensor:
    """A 0 that the compiler can match with no other. What follows from it is worked out anew, and not kept."""
    code: gl.constexpr = "{.reg .b32 y; mov.u32 y,%ctaid.y; mul.lo.u32 $0,y,${:uid}+1;}"
    return gl.inline_asm_elementwise(code, "=r", [], gl.int32, is_pure=False, pack=1)
