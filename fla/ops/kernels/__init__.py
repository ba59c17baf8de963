"""The ops as Triton kernels."""

from fla.ops.kernels.chunk import chunk_backward, chunk_forward, new_saved
from fla.ops.kernels.cumsum import gate_backward, gate_forward
from fla.ops.kernels.halves import begin_backward, begin_forward, finish_backward, finish_forward
from fla.ops.kernels.plan import fused_at_once, obstacles, scans_at_once, why_too_large, wide_scans_at_once
from fla.ops.kernels.step import step
from fla.runtime.compiler import INTERPRETED

__all__ = [
    "INTERPRETED",
    "begin_backward",
    "begin_forward",
    "chunk_backward",
    "chunk_forward",
    "finish_backward",
    "finish_forward",
    "fused_at_once",
    "gate_backward",
    "gate_forward",
    "new_saved",
    "obstacles",
    "scans_at_once",
    "step",
    "why_too_large",
    "wide_scans_at_once",
]
