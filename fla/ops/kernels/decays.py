"""The decay between two tokens of a chunk, 2^(G[i] - G[j]), for any gate. See docs/algorithm.md."""

import triton
import triton.language as tl

from fla.ops import inputs
from fla.ops.kernels.activations import Inputs, chunk_gate
from fla.ops.kernels.tiles import Span, masked_sum, token_indices

LEVEL_SPAN = tl.constexpr(inputs.LEVEL_SPAN)


@triton.jit
def head_sums(g: tl.tensor, t: tl.tensor, spec: tl.constexpr) -> tuple:
    """With one decay a head: G and G_end."""
    if spec.exact:  # G can reach 2^12, which would cost its differences as many bits.
        g = g.to(tl.float64)
    G = tl.cumsum(g, 0)
    return G, tl.sum(tl.where(t == spec.C - 1, G, 0.0), 0)


@triton.jit
def head_decays(x: Inputs, s: Span, spec: tl.constexpr) -> tuple:
    """With one decay a head: 2^G, 2^(G_end - G), 2^G_end, and 2^(G[i] - G[j]) for j <= i, zero above."""
    t = tl.arange(0, spec.C)
    G, end = head_sums(chunk_gate(x, s, t, None, spec)[0], t, spec)
    between = tl.where(t[None, :] <= t[:, None], tl.exp2((G[:, None] - G[None, :]).to(tl.float32)), 0.0)
    return tl.exp2(G.to(tl.float32)), tl.exp2((end - G).to(tl.float32)), tl.exp2(end.to(tl.float32)), between


@triton.jit
def summable(g: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """A floored gate fits float16, which has three more bits than bfloat16."""
    return g if spec.exact else g.to(tl.float16)


@triton.jit
def sum_gates(weights: tl.tensor, g: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    if spec.exact:
        return masked_sum(weights, g, 3)
    else:
        return tl.dot(weights.to(tl.float16), g)


@triton.jit
def anchor_of(t: tl.tensor, half: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The middle of t's block of 2 * half tokens. At the first level, half = C, it is the chunk's start."""
    return tl.where(half == spec.C, -1, (t & -(2 * half)) + half)


@triton.jit
def gap_to_anchor(g: tl.tensor, half: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """G - G[anchor], summed from only the gates between the two."""
    _, i, j = token_indices(spec)
    return sum_gates((j <= i).to(tl.float16) - (j <= anchor_of(i, half, spec)).to(tl.float16), g, spec)


@triton.jit
def close_rows(closed_at: tl.tensor, gap: tl.tensor, t: tl.tensor, half: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """An open row closes at the first level whose anchor is near enough in every channel. NaN closes too."""
    fits = (t >= anchor_of(t, half, spec)) & ~(tl.min(gap, 1) < -LEVEL_SPAN)
    return tl.where((closed_at == 0) & fits, half, closed_at)


@triton.jit
def level_factors(gap: tl.tensor, i: tl.tensor, half: tl.tensor, spec: tl.constexpr) -> tuple:
    """rows[i] * columns[j] = 2^(G[i] - G[j]) on the level's pairs. Both are finite everywhere."""
    shift = tl.where(i >= anchor_of(i, half, spec), LEVEL_SPAN / 2, float("-inf"))
    return tl.exp2(gap + shift), tl.exp2(tl.minimum(-gap, LEVEL_SPAN) - LEVEL_SPAN / 2)


@triton.jit
def level_pairs(closed_at: tl.tensor, half: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The pairs across the anchor, and all that are left in a row that closes at this level. Some have j > i."""
    _, i, j = token_indices(spec)
    level = (i ^ j) | closed_at[:, None]
    return (level >= half) & (level < 2 * half)


@triton.jit
def level_operand(x: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """x rounded as a level's products see it. The factors need 8 exponent bits, so float16 will not do."""
    if spec.operand == tl.bfloat16:
        return x.to(tl.bfloat16)
    elif spec.precision == "tf32":
        return ((x.to(tl.float32).to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    else:
        return x
