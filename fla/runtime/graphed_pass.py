"""A function's forward and backward pass as two CUDA graphs, which autograd sees as one node.

The graphs of one runner keep all that they need in its pool of memory, each over the others'. So results are copied
out at once, and a backward pass whose forward pass has been overwritten runs that again.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fla.runtime.autograd import once_differentiable
from fla.runtime.graphs import GraphRunner


def borrowed(x: Any) -> Any:
    """A tensor on x's memory that does not own it, so that the next capture may use the memory too."""
    if x is None:
        return None
    storage = torch._C._construct_storage_from_data_pointer(
        x.untyped_storage().data_ptr(), x.device, x.untyped_storage().nbytes()
    )
    metadata = {
        "dtype": x.dtype,
        "device": x.device,
        "size": x.shape,
        "stride": x.stride(),
        "storage_offset": x.storage_offset(),
    }
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(metadata, storage)


class Within(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


def call_with(stand_ins: Mapping[Tensor, Tensor], module: nn.Module, function: Callable[[], Any]) -> Any:
    """Run the function while these parameters of the module are replaced.

    Each place is named once. Torch would swap that of a shared module twice, and then put back the stand-in.
    """
    named = {
        name: stand_ins[parameter]
        for path, owner in module.named_modules(prefix="module")
        for name, parameter in owner.named_parameters(path, recurse=False, remove_duplicate=False)
        if parameter in stand_ins
    }
    return torch.func.functional_call(Within(module), named, function, tie_weights=False)


class GraphedPass:
    """`function(x, *others)` reads the module's parameters. x and the `trained` ones get gradients."""

    def __init__(
        self,
        runner: GraphRunner,
        function: Callable,
        inputs: Sequence[Any],
        module: nn.Module,
        trained: Sequence[Tensor],
    ) -> None:
        # These stand in for the parameters, whose own nodes in autograd belong to another stream.
        self.runner, leaves = runner, {x: x.detach().requires_grad_() for x in trained}
        self.weights = list(module.parameters())
        self.places = list(map(Tensor.data_ptr, self.weights))

        def forward() -> tuple:
            given: list[Any] = [
                x if x is None else torch.empty_like(x, memory_format=torch.contiguous_format) for x in inputs
            ]
            y = function(given[0].requires_grad_(inputs[0].requires_grad), *given[1:])
            return given, y

        def backward(x: Tensor, y: Tensor) -> tuple:
            dy, sources = torch.empty_like(y), [x] * x.requires_grad + list(leaves.values())
            return dy, [None] * (not x.requires_grad) + list(torch.autograd.grad(y, sources, dy, allow_unused=True))

        def capture() -> None:
            with torch.autocast(
                "cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda"), cache_enabled=False
            ):
                self.forward, (given, y) = runner.capture(forward)
            with torch.autocast("cuda", enabled=False):
                self.backward, (dy, grads) = runner.capture(lambda: backward(given[0], y))
            self.inputs, self.y, self.dy, self.grads = (
                list(map(borrowed, given)),
                borrowed(y),
                borrowed(dy),
                list(map(borrowed, grads)),
            )

        with torch.cuda.device(inputs[0].device):
            call_with(leaves, module, capture)

    def __call__(self, inputs: Sequence[Any], trained: Sequence[Tensor]) -> Tensor:
        return Replay.apply(self, len(inputs), *inputs, *trained)

    def run_forward(self, inputs: Sequence[Any], turn: object) -> None:
        for buffer, x in zip(self.inputs, inputs, strict=True):
            if x is not None:
                buffer.copy_(x)
        self.forward.replay()
        self.runner.turn = turn


class Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: GraphedPass, count: int, *tensors: Any) -> Tensor:
        ctx.graphs, ctx.count, ctx.turn = graphs, count, object()
        ctx.save_for_backward(*tensors)  # Autograd then refuses weights that were changed in between.
        with torch.cuda.device(graphs.y.device):
            graphs.run_forward(tensors[:count], ctx.turn)
        return graphs.y.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple:
        graphs, inputs = ctx.graphs, ctx.saved_tensors[: ctx.count]
        if graphs.places != list(map(Tensor.data_ptr, graphs.weights)):
            raise RuntimeError("weights moved between a CUDA graph's forward and backward pass: set FLA_REPLAY=0")
        if graphs.runner.turn is not ctx.turn:
            graphs.run_forward(inputs, ctx.turn)
        graphs.dy.copy_(dy)
        graphs.backward.replay()
        graphs.runner.turn = None
        found = [x for x in graphs.grads if x is not None]
        copies: dict[int, Tensor] = {}
        for dtype in {x.dtype for x in found}:  # A few launches for all of one dtype
            alike = [x for x in found if x.dtype == dtype]
            copies |= zip(map(id, alike), torch._foreach_mul(alike, 1), strict=True)
        dx, *grads = (copies.pop(id(x), None) for x in graphs.grads)
        return None, None, dx, *[None] * (ctx.count - 1), *grads
