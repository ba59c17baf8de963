"""Run the linear layers that `Fp8` has chosen, under autograd and `torch.compile`."""

import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fla.modules.backend import kernels
from fla.modules.inputs import Cast, Joint, NormOptions, fp8_padded
from fla.runtime.autograd import keep, kept, once_differentiable
from fla.runtime.tracing import is_eager
from fla.runtime.trees import leaves
from fla.utils import autocast_once

WIDEST_HEAD = 256  # The norm that writes FP8 holds at least 16 tokens of a head in registers.
LAYERS: weakref.WeakValueDictionary[int, "Fp8Linear"] = weakref.WeakValueDictionary()


class Fp8Linear(nn.Linear):
    """The class of a chosen layer. It has no parameter or buffer that an `nn.Linear` lacks."""

    fp8: Any  # Its `Fp8`
    key: Tensor  # Its key in `LAYERS`. As a tensor, it lets one compiled graph serve all blocks.

    def is_on(self) -> bool:
        return self.fp8.is_in_pass and torch.is_grad_enabled()

    def forward(self, input: Tensor) -> Tensor:
        if not self.is_on():
            return super().forward(input)
        if is_eager(input):
            return Scaled(self.weight, self.bias, self)(input)
        y = traced(autocast_once(input), self.weight, self.key)[0]
        return y if self.bias is None else y + self.bias.to(y.dtype)


class Scaled(NamedTuple):
    """The snapshot of an `Fp8Linear` while FP8 is on."""

    weight: Tensor
    bias: Tensor | None
    module: Fp8Linear
    widths: tuple[int, ...] = ()  # As a `Linear`'s

    def __call__(self, x: Tensor) -> Tensor:
        return project_scaled(x, [self._replace(widths=())])[0]


class Node(torch.autograd.Function):
    """It stands for results that have been found without gradients. `tensors` are the inputs that they depend on."""

    @staticmethod
    def forward(ctx: Any, backward: tuple[Callable, Any], saved: tuple, ys: tuple, *tensors: Any) -> tuple:
        ctx.find_grads, ctx.options = backward
        keep(ctx, saved)
        ctx.set_materialize_grads(True)
        return ys

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        return None, None, None, *leaves(ctx.find_grads(ctx.options, ctx.needs_input_grad[3:], *kept(ctx), *grads))


def joint_of(x: Tensor, width: int, *layers: Scaled) -> Joint:
    """For layers that read so many channels of each of x's tokens."""
    for weight, *_ in layers:
        if weight.shape[1] != width or weight.device != x.device or x.numel() == 0:
            raise ValueError(
                f"this FP8 layer takes one or more tokens of {weight.shape[1]} channels on {weight.device}, "
                f"got shape {tuple(x.shape)} on {x.device}"
            )
    modules, weights = tuple(layer.module for layer in layers), tuple(layer.weight for layer in layers)
    return modules[0].fp8.joint(modules, weights)


def project_scaled(x: Tensor, layers: Sequence[Scaled], narrow: Sequence[Any] = ()) -> list[Tensor]:
    """`project` for the layers and then for `narrow` ones, which are bare `Linear`s and add to the same gradient."""
    x, k, parts = autocast_once(x), kernels(), [layer.widths or (len(layer.weight),) for layer in layers]
    joint, widths = joint_of(x, x.shape[-1], *layers), tuple(chain(*parts))
    forms, matrices = tuple(layer.form() for layer in narrow), tuple(layer.matrices() for layer in narrow)
    with torch.no_grad():
        ys, saved = k.scaled_project_forward(joint, widths, forms, x, matrices)
    backward = k.scaled_project_backward, (joint, len(widths), forms)
    ys = Node.apply(backward, saved, ys, x, *leaves(matrices), *joint.weights)
    biases = [[None] * len(own) if y.bias is None else y.bias.split(own) for y, own in zip(layers, parts, strict=True)]
    pairs = zip(ys, chain(*biases), strict=False)
    return [*(y if bias is None else y + bias.to(y.dtype) for y, bias in pairs), *ys[len(widths) :]]


def are_bare_scaled(*layers: Any) -> bool:
    return all(type(layer) is Scaled and layer.bias is None for layer in layers)


def scaled_mlp(x: Tensor, gate_proj: Scaled, up_proj: Scaled, down_proj: Scaled) -> Tensor:
    """As in `fused_last`, the node comes before the last matmul, which checkpointing then need not repeat."""
    if (shape := gate_proj.weight.shape) != up_proj.weight.shape:
        raise ValueError(f"gate_proj and up_proj must have one shape, got {shape} and {up_proj.weight.shape}")
    first, down, k = joint_of(x, x.shape[-1], gate_proj, up_proj), joint_of(x, shape[0], down_proj), kernels()
    with torch.no_grad():
        (pair,), (x8, *_) = k.scaled_project_forward(first, (), (), x, ())
    ys = (x.new_empty(*x.shape[:-1], len(down_proj.weight)),)
    (y,) = Node.apply((k.scaled_mlp_backward, (first, down)), (x8, pair), ys, x, *first.weights, *down.weights)
    with torch.no_grad():
        y.data = k.scaled_swiglu_forward(down, pair)
    return y


def scaled_norm(options: NormOptions, inputs: tuple, layer: Scaled) -> Tensor:
    """The layer's result for the norm of heads `[B, T, H, D]`. `inputs` are the norm's."""
    joint, k = joint_of(inputs[0], inputs[0].shape[2:].numel(), layer), kernels()
    with torch.no_grad():
        y, hidden = k.scaled_norm_forward(joint, options, inputs)
    return Node.apply((k.scaled_norm_backward, (joint, options)), (inputs, hidden), (y,), *inputs, *joint.weights)[0]


# A compiled graph has a layer as these ops. They are told of no change in place, since the graph cannot see the maxima.


def traced_joint(x: Tensor, weight: Tensor, key: Tensor, width: int) -> Joint:
    return joint_of(x, width, Scaled(weight, None, LAYERS[int(key)]))._replace(is_trained=True)


@torch.library.custom_op("fla::scaled_linear", mutates_args=())
def traced(x: Tensor, weight: Tensor, key: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """y, and x's transposed copy with its scale."""
    joint = traced_joint(x, weight.detach(), key, x.shape[-1])
    (y,), (x8, *_) = kernels().scaled_project_forward(joint, (), (), x.detach(), ())
    return y, x8.columns, x8.scale


@torch.library.custom_op("fla::scaled_linear_backward", mutates_args=())
def traced_backward(dy: Tensor, weight: Tensor, key: Tensor, columns: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    options, x8 = (traced_joint(dy, weight.detach(), key, len(columns)), 1, ()), Cast(None, columns, scale)
    dx, _, (dweight,) = kernels().scaled_project_backward(options, (True, True), x8, None, (), dy)
    return dx, dweight


@traced.register_fake
def traced_shapes(x: Tensor, weight: Tensor, key: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    columns = x.new_empty(x.shape[-1], fp8_padded(x.numel() // x.shape[-1]), dtype=torch.float8_e4m3fn)
    return x.new_empty(*x.shape[:-1], weight.shape[0]), columns, x.new_empty(1, dtype=torch.float32)


@traced_backward.register_fake
def traced_backward_shapes(dy: Tensor, weight: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return dy.new_empty(*dy.shape[:-1], weight.shape[1]), weight.new_empty(weight.shape)


def save(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[1:], *output[1:])


def traced_grads(ctx: Any, dy: Tensor, *_: Any) -> tuple:
    return *traced_backward(dy, *ctx.saved_tensors), None


traced.register_autograd(traced_grads, setup_context=save)
