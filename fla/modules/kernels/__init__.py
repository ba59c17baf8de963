"""The modules as Triton kernels.

Each function takes its options and a list of tensors, as `fla.ops.replay` asks. Where there is a forward, its
backward's list is the forward's and then the results' gradients, and it returns a gradient or None for each of the
forward's tensors.
"""

from fla.modules.kernels.convolution import convolve_backward, convolve_forward
from fla.modules.kernels.embedding import embed_backward
from fla.modules.kernels.linear import then_linear_backward, then_linear_forward
from fla.modules.kernels.loss import cross_entropy_backward, cross_entropy_forward, linear_cross_entropy, rescale
from fla.modules.kernels.norm import norm_backward, norm_forward
from fla.modules.kernels.projection import project_backward, project_few, project_forward
from fla.modules.kernels.swiglu import swiglu_backward, swiglu_forward

__all__ = [
    "convolve_backward",
    "convolve_forward",
    "cross_entropy_backward",
    "cross_entropy_forward",
    "embed_backward",
    "linear_cross_entropy",
    "norm_backward",
    "norm_forward",
    "project_backward",
    "project_few",
    "project_forward",
    "rescale",
    "swiglu_backward",
    "swiglu_forward",
    "then_linear_backward",
    "then_linear_forward",
]
