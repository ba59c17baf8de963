"""Record what a function allocates, launches and asks of torch, as a flat list of steps.

The steps share a list of slots, which hold tensors, their addresses, constants, and tuples of those.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu, _empty_strided_cuda  # type: ignore[attr-defined]
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary

ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.empty_like, torch.ops.aten.new_empty)
STREAM = 0  # Its slot. The function's tensors follow, and then their addresses.
Step = Callable[[list[Any]], Any]  # It reads slots.


class Recording(NamedTuple):
    slots: list[Any]  # The constants, and None for what a run fills in
    steps: list[tuple[int, Step]]  # Each with the slot that takes its result
    result: int

    def run(self, tensors: list[Tensor], stream: int) -> Any:
        """Empties `tensors`, so that each is freed after its last use."""
        slots = self.slots.copy()
        slots[: 2 * len(tensors) + 1] = stream, *tensors, *map(Tensor.data_ptr, tensors)
        tensors.clear()
        for target, step in self.steps:
            slots[target] = step(slots)
        return slots[self.result]


class Variable(NamedTuple):
    """A tensor's slot, and how the tensor lay during the recording. Its views share it."""

    slot: int
    layout: tuple


@dataclass
class Address:
    """The `base` of a tensor descriptor that a recorded launch takes: a tensor's start, rounded down."""

    origin: Any  # The tensor or, in a replay, its address
    multiple: int

    @property
    def dtype(self) -> torch.dtype:
        return self.origin.dtype

    def data_ptr(self) -> int:
        start = self.origin if isinstance(self.origin, int) else self.origin.data_ptr()
        return start - start % self.multiple


def layout_of(x: Tensor) -> tuple:
    return x.shape, x.stride(), x.storage_offset()


def is_view(x: Tensor, base: Any) -> bool:
    return isinstance(base, Tensor) and x.dtype == base.dtype and x.untyped_storage() is base.untyped_storage()


def holds_tensors(x: Any) -> bool:
    return isinstance(x, Tensor) or (isinstance(x, tuple | list) and any(map(holds_tensors, x)))


def pick(slot: int, index: int) -> Step:
    return lambda s: s[slot][index]


def reading(slots: Sequence[int]) -> Step:
    """The step that makes a tuple of these slots."""
    return itemgetter(*slots) if len(slots) > 1 else lambda s: tuple([s[slot] for slot in slots])


class Recorder(TorchDispatchMode):
    """Writes a step for each torch op and each launch. A view needs none: it is an offset into its variable."""

    def __init__(self, name: str, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.name, self.in_torch = name, False
        self.slots: list[Any] = [None] * (1 + 2 * len(tensors))
        self.steps: list[tuple[int, Step]] = []
        self.last_use = dict.fromkeys(range(1, 1 + len(tensors)), 0)  # For each slot that keeps a tensor alive
        self.last_allocation = 0  # Any op of torch's may allocate.
        self.known: dict[Hashable, int] = {}  # The slots of addresses and of their tuples
        self.variables = WeakTensorKeyDictionary()
        for slot, x in enumerate(tensors, 1):
            self.variables[x] = Variable(slot, layout_of(x))
            self.known["address", slot, 0] = slot + len(tensors)

    def refuse(self, cause: str) -> RuntimeError:
        return RuntimeError(f"{self.name} cannot be replayed: it {cause}. FLA_REPLAY=0 runs it as it is")

    def constant(self, value: Any) -> int:
        self.slots.append(value)
        return len(self.slots) - 1

    def write(self, step: Step, *used: int, gives_tensors: bool = True) -> int:
        """Add a step that needs the `used` slots, and return that of its result."""
        target = self.constant(None)
        alive = [slot for slot in used if slot in self.last_use] + [target] * gives_tensors
        self.last_use |= dict.fromkeys(alive, len(self.steps))
        self.steps.append((target, step))
        return target

    def locate(self, x: Tensor) -> tuple[Variable, int]:
        """A tensor's variable, and its offset in that."""
        if (variable := self.variables.get(x)) is None:
            raise self.refuse(f"reads a {x.dtype} tensor of shape {list(x.shape)} that is not among its arguments")
        return variable, x.storage_offset() - variable.layout[2]

    def value(self, x: Any, returned: bool = False) -> int:
        """The slot of an op's argument, or of what is `returned`."""
        if not holds_tensors(x):
            return self.constant(x)
        if not isinstance(x, Tensor):
            kind, read = type(x), reading(items := [self.value(y, returned) for y in x])
            return self.write((lambda s: tuple.__new__(kind, read(s))) if hasattr(x, "_fields") else read, *items)
        ((slot, layout), offset), shape, strides = self.locate(x), x.shape, x.stride()
        if layout_of(x) == layout:
            return slot
        view = self.write(lambda s: s[slot].as_strided(shape, strides, s[slot].storage_offset() + offset), slot)
        # A view that was made without gradients could not be changed in place with them.
        return self.write(lambda s: s[view].detach(), view) if returned else view

    def address(self, x: Any, used: list[int]) -> int:
        """The slot of a kernel's argument, which has addresses for its tensors. Their own slots join `used`."""
        if isinstance(base := getattr(x, "base", None), Address):
            origin, unit, rest = self.address(base.origin, used), base.multiple, vars(x).copy()
            del rest["base"]
            return self.write(lambda s: SimpleNamespace(base=Address(s[origin], unit), **rest), gives_tensors=False)
        if not holds_tensors(x):
            return self.constant(x)
        key: Hashable
        if isinstance(x, Tensor):
            (slot, _), offset = self.locate(x)
            used.append(slot)
            offset *= x.itemsize
            key, step = ("address", slot, offset), lambda s: s[slot].data_ptr() + offset
        else:
            items = [self.address(y, used) for y in x]
            key = tuple(slot if holds_tensors(y) else (id(y),) for slot, y in zip(items, x, strict=True))
            step = reading(items)
        if key not in self.known:
            self.known[key] = self.write(step, gives_tensors=False)
        return self.known[key]

    def launch(self, variant: Any, programs: int, args: Sequence[Any]) -> None:
        """`variant` is the compiled kernel. The call is the one that Triton makes, without its hooks."""
        self.constant(variant)  # From Triton 3.8 on, freeing it unloads the function.
        used: list[int] = []
        grid = map(self.constant, (programs, 1, 1))
        kernel = map(self.constant, (variant.function, variant.packed_metadata, None, None, None))
        run, read = variant.run, reading([*grid, STREAM, *kernel, *(self.address(x, used) for x in args)])
        self.write(lambda s: run(*read(s)), *used, gives_tensors=False)

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
        given, named = list(map(self.value, args)), {name: self.value(x) for name, x in kwargs.items()}
        read, self.last_allocation = reading(given), len(self.steps)
        if not named:
            return self.write(lambda s: op(*read(s)), *given)
        return self.write(lambda s: op(*read(s), **{name: s[i] for name, i in named.items()}), *given, *named.values())

    def allocate(self, like: Tensor) -> int:
        """As Inductor's code does it: on the current device, and without the dispatcher."""
        shape, strides, dtype, device = tuple(like.shape), like.stride(), like.dtype, like.device
        empty = _empty_strided_cuda if like.is_cuda else _empty_strided_cpu
        self.last_allocation = len(self.steps)
        if torch.are_deterministic_algorithms_enabled():  # Only the public function then fills the memory.
            return self.write(lambda _: torch.empty_strided(shape, strides, dtype=dtype, device=device))
        return self.write(lambda _: empty(shape, strides, dtype))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:
            raise self.refuse(f"calls the collective {op}, which belongs between two replayed functions")
        self.in_torch = True
        result = op(*args, **(kwargs := kwargs or {}))
        self.in_torch = False
        if not holds_tensors((args, result)):  # `promote_types` and the like, whose results follow from the key
            return result
        results = result if isinstance(result, tuple | list) else [result]
        tensors = {index: x for index, x in enumerate(results) if x is not None}
        on_gpu = any(isinstance(x, Tensor) and x.is_cuda for x in args)
        on_host = any(not isinstance(x, Tensor) or (on_gpu and x.is_cpu) for x in tensors.values())
        if on_host or torch.Tag.dynamic_output_shape in op.tags:
            raise self.refuse(f"calls {op}, which hands a tensor's values to the host")
        if op._schema.is_mutable or not tensors:
            self.call(op, args, kwargs)
        elif op.overloadpacket in ALLOCATIONS:
            self.variables[result] = Variable(self.allocate(result), layout_of(result))
        elif args and all(is_view(x, args[0]) for x in tensors.values()):
            for x in tensors.values():
                self.variables[x] = self.locate(args[0])[0]
        else:
            slot = self.call(op, args, kwargs)
            for index, x in tensors.items():
                self.variables[x] = Variable(slot if x is result else self.write(pick(slot, index), slot), layout_of(x))
        return result

    def finish(self, result: Any) -> Recording:
        """A step that copies None to a tensor's slot follows its last use, if a later step can reuse its memory."""
        last, free = self.value(result, returned=True), itemgetter(self.constant(None))
        groups = [[step] for step in self.steps]
        for slot, index in self.last_use.items():
            if index < self.last_allocation and slot != last:
                groups[index].append((slot, free))
        return Recording(self.slots, [step for group in groups for step in group], last)
