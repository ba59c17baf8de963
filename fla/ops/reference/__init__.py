"""The ops in torch. Start with equations.py, which has the recurrence and its chunked form on one page.

The other files add batches, packing, the activations and a backward, in functions named as in `fla.ops.kernels`.
"""

from fla.ops.reference.chunk import chunk_backward, chunk_forward
from fla.ops.reference.gate import gate_backward, gate_forward
from fla.ops.reference.halves import begin_backward, begin_forward, finish_backward, finish_forward
from fla.ops.reference.step import step

__all__ = [
    "begin_backward",
    "begin_forward",
    "chunk_backward",
    "chunk_forward",
    "finish_backward",
    "finish_forward",
    "gate_backward",
    "gate_forward",
    "step",
]
