"""y = silu(gate) * up."""

import triton.language as tl
from torch import Tensor

from fla.modules.kernels.common import activate, gather
from fla.ops.kernels.tiles import cdiv, like
from fla.runtime.compiler import kernel
from fla.runtime.replay import launch, replayed

BLOCK = tl.constexpr(2048)


@kernel()
def swiglu_kernel(
    gate: tl.tensor, up: tl.tensor, y: tl.tensor, dy: tl.tensor, dgate: tl.tensor, dup: tl.tensor, size: int
) -> None:
    """Writes y, the gradients or both. y may be dy."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    silu, slope = activate(tl.load(gate + at, at < size).to(tl.float32), "silu")
    factor = tl.load(up + at, at < size).to(tl.float32)
    if dy is not None:
        grad = tl.load(dy + at, at < size).to(tl.float32)
        tl.store(dgate + at, grad * factor * slope, at < size)
        tl.store(dup + at, grad * silu, at < size)
    if y is not None:
        if dy is not None:
            tl.debug_barrier()
        tl.store(y + at, silu * factor, at < size)


@replayed
def swiglu_forward(_: None, gate: Tensor, up: Tensor) -> tuple[Tensor]:
    gate, up = gather(gate, up)
    launch(swiglu_kernel, cdiv(up.numel(), BLOCK.value), gate, up, y := like(up), None, None, None, up.numel())
    return (y,)


@replayed
def swiglu_backward(_: None, wanted: tuple, gate: Tensor, up: Tensor, dy: Tensor, y: Tensor | None = None) -> tuple:
    gate, up, dy = gather(gate, up, dy)
    dgate, dup = like(gate), like(up)
    launch(swiglu_kernel, cdiv(up.numel(), BLOCK.value), gate, up, y, dy, dgate, dup, up.numel())
    return dgate, dup
