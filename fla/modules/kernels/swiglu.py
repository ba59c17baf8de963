"""y = act(gate) * up, with silu or the sigmoid."""

import triton.language as tl
from torch import Tensor

from fla.modules.kernels.common import activate, gather
from fla.ops.kernels.tiles import cdiv, like
from fla.runtime.compiler import kernel
from fla.runtime.replay import launch, replayed

BLOCK = tl.constexpr(2048)


@kernel()
def swiglu_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    y: tl.tensor,
    dy: tl.tensor,
    dgate: tl.tensor,
    dup: tl.tensor,
    size: int,
    ACTIVATION: tl.constexpr,
) -> None:
    """Writes y, the gradients or both. y may be dy, and the gradients may be gate and up."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    opening, slope = activate(tl.load(gate + at, at < size).to(tl.float32), ACTIVATION)
    factor = tl.load(up + at, at < size).to(tl.float32)
    if dy is not None:
        grad = tl.load(dy + at, at < size).to(tl.float32)
        tl.debug_barrier()
        tl.store(dgate + at, grad * factor * slope, at < size)
        tl.store(dup + at, grad * opening, at < size)
    if y is not None:
        tl.store(y + at, opening * factor, at < size)


@replayed
def swiglu_forward(activation: str, gate: Tensor, up: Tensor) -> tuple[Tensor]:
    gate, up = gather(gate, up)
    launch(
        swiglu_kernel, cdiv(up.numel(), BLOCK.value), gate, up, y := like(up), None, None, None, up.numel(), activation
    )
    return (y,)


@replayed
def swiglu_backward(
    activation: str, wanted: tuple, gate: Tensor, up: Tensor, dy: Tensor, y: Tensor | None = None, inplace: bool = False
) -> tuple:
    gate, up, dy = gather(gate, up, dy)
    dgate, dup = (gate, up) if inplace else (like(gate), like(up))
    launch(swiglu_kernel, cdiv(up.numel(), BLOCK.value), gate, up, y, dy, dgate, dup, up.numel(), activation)
    return dgate, dup
