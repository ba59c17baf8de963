"""Kernels that do the work of two stages on Hopper, with one program on each multiprocessor.

A program takes all channels of a head, and the runs that kernels/schedule.py gives it.
"""

from fla.ops.kernels.gluon.fused.channel_backward import channel_backward
from fla.ops.kernels.gluon.fused.channel_forward import channel_forward
from fla.ops.kernels.gluon.fused.copies import describe_matrices, describe_rows
from fla.ops.kernels.gluon.fused.head_backward import head_backward
from fla.ops.kernels.gluon.fused.head_forward import head_forward
from fla.ops.kernels.gluon.fused.runs import prepare_run_ups, run_up

__all__ = [
    "channel_backward",
    "channel_forward",
    "describe_matrices",
    "describe_rows",
    "head_backward",
    "head_forward",
    "prepare_run_ups",
    "run_up",
]
