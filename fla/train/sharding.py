"""FSDP2: a model's way from the meta device to its shards, on which no device holds all of its weights."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from fla.train.matrices import matrices_of


class Parked(TorchFunctionMode):
    """Under this, a parameter has its memory only for the length of a call that takes it. In between, each process
    keeps a slice of it on the host. All processes must make the same calls.

    So a model's own code draws the very weights that it draws in one process, which it would not for shards.
    """

    def __init__(self) -> None:
        super().__init__()
        self._slices: dict[torch.UntypedStorage, tuple[Tensor, int]] = {}

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Park each parameter that a module is given."""
        with register_module_parameter_registration_hook(lambda _, __, new: self._park(new.untyped_storage())), self:
            yield

    def take(self, parameter: Tensor) -> Tensor:
        """Give it its memory for good."""
        self._restore(parameter.untyped_storage())
        return parameter

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, storages = kwargs or {}, []
        if function.__name__ not in ("__get__", "untyped_storage", "size", "dim", "numel"):  # These read no values.
            given = [x for arg in (*args, *kwargs.values()) for x in (arg if isinstance(arg, list | tuple) else [arg])]
            storages = [x.untyped_storage() for x in given if isinstance(x, Tensor)]
        restored = [storage for storage in storages if self._restore(storage)]
        result = function(*args, **kwargs)
        for storage in restored:
            self._park(storage)
        return result

    def _park(self, storage: torch.UntypedStorage) -> None:
        if (size := storage.nbytes()) and storage.resizable():
            length = math.ceil(size / dist.get_world_size())
            part = _bytes(storage)[dist.get_rank() * length :][:length]
            own = torch.empty(length, dtype=torch.uint8, device="cpu")
            own[: len(part)] = part
            storage.resize_(0)
            self._slices[storage] = own, size

    def _restore(self, storage: torch.UntypedStorage) -> bool:
        if storage not in self._slices:
            return False
        own, size = self._slices.pop(storage)
        joined = torch.empty(dist.get_world_size(), len(own), dtype=torch.uint8, device=storage.device)
        dist.all_gather(list(joined), own.to(storage.device))
        storage.resize_(size)
        _bytes(storage).copy_(joined.flatten()[:size])
        return True


def _bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def shard(
    model: nn.Module,
    blocks: list[nn.Module],
    device: torch.device,
    reshards: bool,
    parked: Parked,
    size: int | None = None,
    in_bf16: bool = False,
) -> None:
    """In place, with the first process's values. The weights may be anywhere, or parked.

    Each `size` neighbouring processes hold one copy. With `in_bf16`, the blocks' matrices are gathered in bf16.
    """
    weights: dict[str, Tensor] = {}
    for name, parameter in model.named_parameters():
        weights[name] = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
        torch.utils.swap_tensors(parameter, weights[name])  # Tied weights stay so.
    buffers = dict(model.named_buffers(remove_duplicate=False))

    copies = dist.get_world_size() // (size := size or dist.get_world_size())
    shape, names = ((copies, size), ("replicate", "shard")) if copies > 1 else ((size,), None)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=names)
    exact = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    halved = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    # A unit has one dtype. So a block leaves its gates, norms and filters to the root, which finds them in this list.
    left = nn.ParameterList()
    for block in blocks:
        small = _beside_matrices(block) if in_bf16 else None
        policy = exact if small is None else halved
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=reshards, ignored_params=set(small or ()))
        left.extend(small or ())
    model.add_module("left_by_blocks", left)
    fully_shard(model, mesh=mesh, mp_policy=exact)
    del model.left_by_blocks
    model.to_empty(device=device)

    def first_ones(name: str) -> Tensor:
        tensor = buffers[name] if name in buffers else parked.take(weights.pop(name))
        # As DDP does. FSDP2 would join the shards of whichever models the processes hold.
        dist.broadcast(tensor := tensor.detach().to(device).contiguous(), 0)
        return tensor

    fill(dict(model.named_parameters()) | dict(model.named_buffers(remove_duplicate=False)), first_ones)


def _beside_matrices(block: nn.Module) -> list[nn.Parameter] | None:
    """The parameters that a pass may read in float32, as a router's. None if they are too large to stay whole."""
    matrices = set(matrices_of(block))
    rest = [p for p in block.parameters() if p not in matrices]
    is_small = sum(map(torch.numel, rest)) <= max(2**20, sum(map(torch.numel, matrices)) // 10)
    return rest if matrices and is_small else None


@torch.no_grad()
def fill(tensors: dict[str, Any], read: Callable[[str], Tensor]) -> None:
    """Read one whole tensor at a time, of which each process keeps its own shard."""
    for name, tensor in tensors.items():
        values = read(name)
        if values.shape != tensor.shape:
            raise ValueError(f"{name} is stored as {list(values.shape)}, and the model has {list(tensor.shape)}")
        if isinstance(tensor, DTensor):
            values = distribute_tensor(values, tensor.device_mesh, tensor.placements, src_data_rank=None)
        tensor.copy_(values)


def reshard(model: nn.Module) -> None:
    """Drop the weights that FSDP has gathered. Only a backward does that by itself."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def whole(tensor: Tensor) -> Tensor:
    """A tensor with all its shards. Every process must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
