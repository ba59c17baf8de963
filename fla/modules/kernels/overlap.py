"""Let a short kernel start while the one before it still runs, by Hopper's programmatic dependent launch.

A step of decoding is a chain of kernels of a few microseconds, and memory would be idle between each two. So each
first asks for its weights, and only then waits for its input. Before `wait`, it must touch nothing that another kernel
of the step writes, and write nothing that one reads. A prefetch is always safe.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fla.runtime.card import card_of
from fla.runtime.compiler import INTERPRETED


def overlap_config(x: Tensor, is_short: bool = True) -> dict[str, bool]:
    overlaps = is_short and not INTERPRETED and card_of(x.device).capability >= 90
    return {"OVERLAPS": overlaps, "launch_pdl": overlaps}


@triton.jit
def wait(OVERLAPS: tl.constexpr, EARLY: tl.constexpr = False) -> None:
    """Wait for the kernel before, and let the next one start: afterwards or, if this one is short, `EARLY`."""
    if OVERLAPS:
        if EARLY:
            gdc_launch_dependents()
        gdc_wait()
        if not EARLY:
            gdc_launch_dependents()


@triton.jit
def prefetch(first: tl.tensor, rows: tl.tensor, stride: tl.tensor, size: tl.tensor) -> None:
    """Bring the first bytes of some rows into the L2 cache, a row for each thread. All are multiples of 16 bytes."""
    tl.inline_asm_elementwise(
        """{
        .reg .pred inside; .reg .b64 row;
        mov.u32 $0, %tid.x; setp.lt.s32 inside, $0, $2; mad.wide.s32 row, $0, $3, $1;
        @inside cp.async.bulk.prefetch.L2.global [row], $4;
        }""",
        "=&r,l,r,r,r",
        [first.to(tl.int64), tl.cast(rows, tl.int32), tl.cast(stride, tl.int32), tl.cast(size, tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def address(table: tl.tensor, index: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """A pointer from a table of tensors that torch allocated whole, and so aligned."""
    return tl.multiple_of(tl.load(table + index).to(tl.pointer_type(dtype)), 16)
