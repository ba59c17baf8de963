"""The ops in plain torch. Each function here has a twin of the same name in `fla.ops.kernels`."""

from fla.ops.reference.chunk import chunk_backward, chunk_forward
from fla.ops.reference.gate import gate_backward, gate_forward
from fla.ops.reference.step import step

__all__ = ["chunk_backward", "chunk_forward", "gate_backward", "gate_forward", "step"]
