"""The chunked ops' kernels again, in Gluon. Their prepare and scans fill the same tensors.

Gluon fixes each tile's layout and its place in shared memory, which spares the conversions and spills that bound the
Triton kernels. A program is four warps, and works on 64 x 64 tiles of 16-bit numbers; a wide scan (pipeline.py) has
twice the warps and the channels. Larger heads take several tiles, and a head's last is filled up with zeros. Only
products.py knows which card it is compiled for, and only fused/ needs Hopper.
"""

from fla.ops.kernels.gluon import fused
from fla.ops.kernels.gluon.channel_grads import channel_grads
from fla.ops.kernels.gluon.head_grads import head_grads
from fla.ops.kernels.gluon.prepare import channel_prepare, head_prepare
from fla.ops.kernels.gluon.scan import scan
from fla.ops.kernels.gluon.scan_back import scan_back
from fla.ops.kernels.gluon.tiles import SIDE

__all__ = ["SIDE", "channel_grads", "channel_prepare", "fused", "head_grads", "head_prepare", "scan", "scan_back"]
