"""Record what a function allocates, launches and asks of torch, as a flat list of steps."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary

from fla.runtime.trees import leaves

ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.empty_like, torch.ops.aten.new_empty)
STREAM = 0  # Its slot. The function's tensors have those after it.


class Step(NamedTuple):
    """`slots[target] = function(*arguments(slots))`"""

    target: int
    function: Callable
    arguments: Callable[[list], Sequence]
    freed: list[int]  # The slots that no later step reads


class Recording(NamedTuple):
    slots: list[Any]  # The constants, and None for what a run fills in
    steps: list[Step]

    def run(self, tensors: list[Tensor], stream: int) -> Any:
        """Empties `tensors`, so that each is freed after its last use."""
        slots = self.slots.copy()
        slots[: len(tensors) + 1] = stream, *tensors
        tensors.clear()
        for target, function, arguments, freed in self.steps:
            slots[target] = function(*arguments(slots))
            for slot in freed:
                slots[slot] = None
        return slots[target]


class Variable(NamedTuple):
    """A tensor's slot, and how the tensor lay during the recording. Its views share it."""

    slot: int
    layout: tuple


def layout_of(x: Tensor) -> tuple:
    return x.shape, x.stride(), x.storage_offset()


def is_view(x: Tensor, base: Any) -> bool:
    return isinstance(base, Tensor) and x.dtype == base.dtype and x.untyped_storage() is base.untyped_storage()


def holds_tensors(x: Any) -> bool:
    return isinstance(x, tuple | list) and any(isinstance(y, Tensor) for y in leaves(x))


def pack(*items: Any) -> tuple:
    return items


def view(x: Tensor, shape: tuple, strides: tuple, offset: int) -> Tensor:
    """Detached, because a view that was made without gradients could not be changed in place with them."""
    return x.as_strided(shape, strides, x.storage_offset() + offset).detach()


def call_with_keywords(op: Callable, names: tuple[str, ...], args: tuple, values: tuple) -> Any:
    return op(*args, **dict(zip(names, values, strict=True)))


class Recorder(TorchDispatchMode):
    """Writes a step for each torch op and each launch. A view needs none: it is an offset into its variable."""

    def __init__(self, name: str, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.name, self.in_torch = name, False
        self.slots: list[Any] = [None] * (1 + len(tensors))
        self.steps: list[Step] = []
        self.last_use: dict[int, int] = {}
        self.addresses: dict[int, int] = {}  # From a tensor's slot to that of its address
        self.variables = WeakTensorKeyDictionary()
        for slot, x in enumerate(tensors, STREAM + 1):
            self.define(x, slot)

    def refuse(self, cause: str) -> RuntimeError:
        return RuntimeError(f"{self.name} cannot be replayed: it {cause}. FLA_REPLAY=0 runs it as it is")

    def define(self, x: Tensor, slot: int) -> None:
        self.variables[x] = Variable(slot, layout_of(x))
        self.last_use.setdefault(slot, 0)

    def constant(self, value: Any) -> int:
        self.slots.append(value)
        return len(self.slots) - 1

    def write(self, function: Callable, *slots: int, holding: Sequence[int] = ()) -> int:
        """Add a step and return its result's slot. The tensors in `holding` must outlive it, as its arguments do."""
        target = self.constant(None)
        self.last_use[target] = len(self.steps)
        self.last_use |= {slot: len(self.steps) for slot in (*slots, *holding) if slot in self.last_use}
        arguments = operator.itemgetter(*slots if len(slots) > 1 else [slice(slots[0], slots[0] + 1)])
        self.steps.append(Step(target, function, arguments, []))
        return target

    def variable(self, x: Tensor) -> Variable:
        if (variable := self.variables.get(x)) is None:
            raise self.refuse(f"reads a {x.dtype} tensor of shape {list(x.shape)} that is not among its arguments")
        return variable

    def value(self, x: Any) -> int:
        """The slot of an op's argument or of a result."""
        if holds_tensors(x):
            return self.write(type(x) if hasattr(x, "_fields") else pack, *map(self.value, x))
        if not isinstance(x, Tensor):
            return self.constant(x)
        slot, layout = self.variable(x)
        if layout_of(x) == layout:
            return slot
        return self.write(view, slot, *map(self.constant, (x.shape, x.stride(), x.storage_offset() - layout[2])))

    def address(self, x: Any, holding: list[int]) -> int:
        """The slot of a kernel's argument, which has addresses for its tensors. Their own slots join `holding`."""
        if holds_tensors(x):
            return self.write(pack, *(self.address(y, holding) for y in x))
        if not isinstance(x, Tensor):
            return self.constant(x)
        slot, layout = self.variable(x)
        holding.append(slot)
        if slot not in self.addresses:
            self.addresses[slot] = self.write(Tensor.data_ptr, slot)
        offset = (x.storage_offset() - layout[2]) * x.itemsize
        return self.write(operator.add, self.addresses[slot], self.constant(offset)) if offset else self.addresses[slot]

    def launch(self, variant: Any, programs: int, args: Sequence[Any]) -> None:
        """`variant` is the compiled kernel. The call is the one that Triton makes, without its hooks."""
        self.constant(variant)  # From Triton 3.8 on, freeing it unloads the function.
        holding: list[int] = []
        grid = map(self.constant, (programs, 1, 1))
        kernel = map(self.constant, (variant.function, variant.packed_metadata, None, None, None))
        self.write(variant.run, *grid, STREAM, *kernel, *(self.address(x, holding) for x in args), holding=holding)

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
        if args and not kwargs:
            return self.write(op, *map(self.value, args))
        function = functools.partial(call_with_keywords, op, tuple(kwargs))
        return self.write(function, self.value(tuple(args)), self.value(tuple(kwargs.values())))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:
            raise self.refuse(f"calls the collective {op}, which belongs between two replayed functions")
        self.in_torch = True
        result = op(*args, **(kwargs := kwargs or {}))
        self.in_torch = False
        results = result if isinstance(result, tuple | list) else [result]
        tensors = {index: x for index, x in enumerate(results) if x is not None}
        on_gpu = any(isinstance(x, Tensor) and x.is_cuda for x in args)
        on_host = any(not isinstance(x, Tensor) or (on_gpu and x.is_cpu) for x in tensors.values())
        if on_host or torch.Tag.dynamic_output_shape in op.tags:
            raise self.refuse(f"calls {op}, which hands a tensor's values to the host")
        if op.overloadpacket in ALLOCATIONS:
            empty = functools.partial(torch.empty_strided, dtype=result.dtype, device=result.device)
            self.define(result, self.write(empty, self.constant(result.shape), self.constant(result.stride())))
        elif op._schema.is_mutable or not tensors:
            self.call(op, args, kwargs)
        elif args and all(is_view(x, args[0]) for x in tensors.values()):
            for x in tensors.values():
                self.variables[x] = self.variable(args[0])
        else:
            slot = self.call(op, args, kwargs)
            for index, x in tensors.items():
                self.define(x, slot if x is result else self.write(operator.itemgetter(index), slot))
        return result

    def finish(self, result: Any) -> Recording:
        last = self.write(lambda x: x, self.value(result))
        for slot, step in self.last_use.items():
            if slot != last and slot not in self.addresses.values():
                self.steps[step].freed.append(slot)
        return Recording(self.slots, self.steps)
