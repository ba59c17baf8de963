"""The chunked ops' kernels again, in Gluon for Hopper. Their prepare and scans fill the same tensors.

Gluon fixes each tile's layout and its place in shared memory, which spares the conversions and spills that bound the
Triton kernels. A program is one warpgroup, and works on 64 x 64 tiles of bfloat16.
"""

from fla.ops.kernels.hopper.channel_grads import channel_grads
from fla.ops.kernels.hopper.head_grads import head_grads
from fla.ops.kernels.hopper.prepare import channel_prepare, head_prepare
from fla.ops.kernels.hopper.scan import scan, scan_back
from fla.ops.kernels.hopper.tiles import SIDE

__all__ = ["SIDE", "channel_grads", "channel_prepare", "head_grads", "head_prepare", "scan", "scan_back"]
