"""Two programs for one scan, where the card has room for both but too little for splitting to pay.

The first takes LEAD sixteenths of the chunks. The second runs up through those without results, which is faster, and
takes the rest. So neither waits for the other, and they find the same states.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fla.ops.kernels.gluon.tiles import SIDE, width_of
from fla.ops.kernels.tiles import Span, steps_of


@gluon.jit
def find_work(blocks: gl.constexpr, LEAD: gl.constexpr) -> tuple:
    """This program's pair of a segment and a head, its first value, and whether it scans to the segment's end."""
    runners: gl.constexpr = 2 if LEAD else 1
    index = gl.program_id(0) // runners
    return index // blocks, index % blocks * width_of(gl.num_warps()), gl.program_id(0) % runners == runners - 1


@gluon.jit
def legs(segment: Span, last: gl.tensor, spec: gl.constexpr, LEAD: gl.constexpr, BACK: gl.constexpr) -> tuple:
    """A program's run-up and its own chunks."""
    count = gl.cdiv(segment.length, SIDE)
    lead = count * LEAD // 16
    begin, end = gl.where(last, lead, 0), gl.where(last, count, lead)
    return steps_of(segment, 0, begin, spec, BACK), steps_of(segment, begin, end, spec, BACK)
