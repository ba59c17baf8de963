"""The modules as Triton kernels.

A forward takes its options and its inputs, and returns a tuple. Its backward takes the options, whether each tensor of
the inputs wants a gradient, the inputs, and the results' gradients. It returns the inputs' gradients, in their form.
"""

from fla.modules.kernels.attention_step import attention_step
from fla.modules.kernels.casts import cast_weights, new_weights
from fla.modules.kernels.convolution import convolve_backward, convolve_forward
from fla.modules.kernels.embedding import embed_backward
from fla.modules.kernels.few_tokens import project_few, run_experts
from fla.modules.kernels.linear import (
    norm_linear_backward,
    norm_linear_forward,
    swiglu_linear_backward,
    swiglu_linear_forward,
)
from fla.modules.kernels.loss import cross_entropy_backward, cross_entropy_forward, linear_cross_entropy, rescale
from fla.modules.kernels.mixer_step import mixer_step
from fla.modules.kernels.norm import norm_backward, norm_forward
from fla.modules.kernels.projection import project_backward, project_forward
from fla.modules.kernels.rotary import rotate
from fla.modules.kernels.scaled import (
    scaled_mlp_backward,
    scaled_norm_backward,
    scaled_norm_forward,
    scaled_project_backward,
    scaled_project_forward,
    scaled_swiglu_forward,
)
from fla.modules.kernels.swiglu import swiglu_backward, swiglu_forward
from fla.modules.kernels.truncation import truncate

__all__ = [
    "attention_step",
    "cast_weights",
    "convolve_backward",
    "convolve_forward",
    "cross_entropy_backward",
    "cross_entropy_forward",
    "embed_backward",
    "linear_cross_entropy",
    "mixer_step",
    "new_weights",
    "norm_backward",
    "norm_forward",
    "norm_linear_backward",
    "norm_linear_forward",
    "project_backward",
    "project_few",
    "project_forward",
    "rescale",
    "rotate",
    "run_experts",
    "scaled_mlp_backward",
    "scaled_norm_backward",
    "scaled_norm_forward",
    "scaled_project_backward",
    "scaled_project_forward",
    "scaled_swiglu_forward",
    "swiglu_backward",
    "swiglu_forward",
    "swiglu_linear_backward",
    "swiglu_linear_forward",
    "truncate",
]
