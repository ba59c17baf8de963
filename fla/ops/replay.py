"""Do a repeated call's work on the GPU without the Python that chose it, which takes most of a short call's time.

Calls with the same settings and the same kinds of tensors allocate and launch the same things. The second such call is
recorded as a flat function of its tensors, and the later ones run that. Unlike a CUDA graph, it allocates afresh and
takes tensors at any address.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary

Operands = list[Any]  # Tensors and Nones
ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.empty_like, torch.ops.aten.new_empty)


class Thread(threading.local):
    recorder: "Recorder | None" = None


THREAD = Thread()


@dataclass
class Plan:
    calls: int = 0
    run: Callable[[Operands, int], Sequence[Any]] | None = None


class Variable(NamedTuple):
    """The tensor `t{number}` of the recorded function, as it lay during the recording. `p{number}` is its address."""

    number: int
    dtype: torch.dtype
    layout: tuple


def layout_of(x: Tensor) -> tuple:
    return x.shape, x.stride(), x.storage_offset()


def is_view(x: Tensor, base: Tensor) -> bool:
    return x.untyped_storage() is base.untyped_storage()


class Recorder(TorchDispatchMode):
    """Writes a line for each torch op and each launch. A view needs none: it is an offset into its variable."""

    def __init__(self, operands: Operands) -> None:
        super().__init__()
        self.variables, self.count = WeakTensorKeyDictionary(), 0
        self.lines: list[str] = []
        self.constants: list[Any] = []
        self.last_use: dict[int, int] = {}
        self.used: set[int] = set()  # By the line that is being written
        self.addressed: set[int] = set()
        self.complete = True  # Until a tensor of unknown origin turns up, or an op that depends on values
        self.write(f"{self.define(operands)} = operands; operands.clear()")

    def write(self, line: str) -> None:
        self.last_use |= dict.fromkeys(self.used, len(self.lines))
        self.used.clear()
        self.lines.append(line)

    def define(self, tensors: Sequence[Tensor | None]) -> str:
        first, self.count = self.count, self.count + len(tensors)
        for number, x in enumerate(tensors, first):
            if x is not None:
                self.complete &= x not in self.variables  # A later call may give two different tensors.
                self.variables[x] = Variable(number, x.dtype, layout_of(x))
                self.used.add(number)
        return "".join(f"t{number}, " for number in range(first, self.count))

    def constant(self, x: Any) -> str:
        self.constants.append(x)
        return f"c[{len(self.constants) - 1}]"

    def source(self, x: Any, address: bool = False) -> str:
        """An expression for an argument, with its tensors as such or as their addresses."""
        if isinstance(x, tuple | list):
            return f"({''.join(f'{self.source(y, address)}, ' for y in x)})"
        if not isinstance(x, Tensor):
            return self.constant(x)
        variable = self.variables.get(x)
        if variable is None or variable.dtype != x.dtype:
            self.complete = False
            return "None"
        number, offset = variable.number, x.storage_offset() - variable.layout[2]
        self.used.add(number)
        if address:
            if number not in self.addressed:
                self.addressed.add(number)
                self.lines.append(f"p{number} = t{number}.data_ptr()")
            return f"p{number} + {self.constant(offset * x.itemsize)}" if offset else f"p{number}"
        if layout_of(x) == variable.layout:
            return f"t{number}"
        start = f"t{number}.storage_offset() + {self.constant(offset)}"
        return f"t{number}.as_strided(*{self.constant(layout_of(x)[:2])}, {start})"

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs := kwargs or {}))
        tensors = result if isinstance(result, tuple | list) else [] if result is None else [result]
        if torch.Tag.dynamic_output_shape in op.tags or not all(isinstance(x, Tensor) for x in tensors):
            self.complete = False
        elif op.overloadpacket in ALLOCATIONS:
            size, dtype, device = map(self.constant, (layout_of(result)[:2], result.dtype, result.device))
            self.write(f"{self.define(tensors)} = empty(*{size}, dtype={dtype}, device={device}),")
        elif op._schema.is_mutable or not tensors:
            self.write(self.call(op, args, kwargs))
        elif args and isinstance(args[0], Tensor) and all(is_view(x, args[0]) for x in tensors):
            for x in tensors:
                self.variables[x] = self.variables.get(args[0])
        else:
            call = self.call(op, args, kwargs)
            self.write(f"{self.define(tensors)} = {call}{',' if isinstance(result, Tensor) else ''}")
        return result

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        named = "".join(f", {name}={self.source(x)}" for name, x in kwargs.items())
        return f"{self.constant(op)}(*{self.source(args)}{named})"

    def launch(self, variant: Any, programs: int, args: Sequence[Any]) -> None:
        if variant is None:  # The interpreter compiles nothing.
            self.complete = False
            return
        self.constants.append(variant)  # From Triton 3.8 on, freeing it unloads the function.
        run, grid = self.constant(variant.run), self.constant(programs)
        function, metadata = self.constant(variant.function), self.constant(variant.packed_metadata)
        arguments = "".join(f", {self.source(x, address=True)}" for x in args)
        self.write(f"{run}({grid}, 1, 1, stream, {function}, {metadata}, None, None, None{arguments})")

    def finish(self, results: Sequence[Any]) -> Callable | None:
        """The function frees each tensor after its last use."""
        # A view that was made without gradients could not be changed in place with them.
        sources = [f"{x}.detach()" if "as_strided" in x else x for x in map(self.source, results)]
        self.write(f"return [{', '.join(sources)}]")
        for number, line in sorted(self.last_use.items()):
            self.lines[line] += f"; del t{number}"
        return functools.partial(compile_body("\n ".join(self.lines)), self.constants) if self.complete else None


@functools.lru_cache(maxsize=256)
def compile_body(body: str) -> Callable:
    """Sizes are among the constants, so a new length compiles nothing."""
    scope: dict[str, Any] = {"empty": torch.empty_strided}
    exec(compile(f"def run(c, operands, stream):\n {body}", "<fla replay>", "exec"), scope)
    return scope["run"]


@functools.lru_cache(maxsize=1024)
def plan_of(signature: Hashable) -> Plan:
    return Plan()


def stream_of(x: Tensor) -> int | None:
    return torch._C._cuda_getCurrentRawStream(x.get_device()) if x.is_cuda else None


def replay(function: Callable[[Any, Operands], Sequence[Any]], settings: Hashable, operands: Operands) -> Sequence[Any]:
    """`function(settings, operands)`, which returns tensors and Nones. The first operand's GPU must be current.

    What it does may depend only on `settings` and on the operands' dtypes, shapes and strides. It must launch through
    `launch`, need no gradient and have no other effect. The list may be emptied, so that its tensors can be freed.
    """
    if THREAD.recorder or (stream := stream_of(operands[0])) is None:
        return function(settings, operands)
    kinds = [x if x is None else (x.dtype, x.shape, x.stride(), x.data_ptr() % 16, x.get_device()) for x in operands]
    plan = plan_of((function.__code__, settings, *kinds))
    if plan.run:
        return plan.run(operands, stream)
    plan.calls += 1
    if plan.calls != 2:
        return function(settings, operands)
    try:
        THREAD.recorder = recorder = Recorder(operands)
        with recorder:
            results = function(settings, operands)
    finally:
        THREAD.recorder = None
    plan.run = recorder.finish(results)
    return results


def launch(kernel: Any, programs: int, *args: Any, **config: Any) -> None:
    """Launch a Triton kernel. `config` has its remaining arguments, which are constants, and the compiler's options."""
    variant = kernel[(programs,)](*args, **config, enable_fp_fusion=True)  # Off by default from Triton 3.10 on
    kernel.used_global_vals = {}  # They never change, and Triton would compare them at every launch.
    if THREAD.recorder:
        THREAD.recorder.launch(variant, programs, [*args, *(config[name] for name in kernel.arg_names[len(args) :])])
