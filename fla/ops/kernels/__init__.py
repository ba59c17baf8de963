"""The ops as Triton kernels."""

import triton

from fla.ops.kernels.choice import obstacles, scans_at_once
from fla.ops.kernels.chunk import chunk_backward, chunk_forward
from fla.ops.kernels.cumsum import gate_backward, gate_forward
from fla.ops.kernels.saved import new_saved
from fla.ops.kernels.step import step

__all__ = [
    "INTERPRETED",
    "chunk_backward",
    "chunk_forward",
    "gate_backward",
    "gate_forward",
    "new_saved",
    "obstacles",
    "scans_at_once",
    "step",
]

INTERPRETED = bool(triton.knobs.runtime.interpret)
if INTERPRETED:
    from fla.ops.kernels.interpreter import mend_interpreter

    mend_interpreter()
