"""The torch.library ops, their fakes and their autograd.

Each op takes the fields of a tuple of tensors and of a tuple of options from inputs.py, in order. An op cannot return
None, so absent results are left out of its list.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fla.ops.backend import backend, load_kernels
from fla.ops.inputs import GateOptions, GateTensors, Impl, Options, Tensors, new_state, span_slots

SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    str: "str",
    float: "float",
    bool: "bool",
    int: "SymInt",
    torch.dtype: "ScalarType",
}
Grads = tuple[Tensor | None, ...]


def define(name: str, groups: tuple[Any, Any], extra: str = "", *, fake: Callable, mutates: Iterable[str] = ()) -> Any:
    """Register `function(tensors, options, *extra)` as the op fla::name."""
    tensors, options = groups
    first, second = len(tensors._fields), len(tensors._fields) + len(options._fields)
    fields = [f"{SCHEMA_TYPES[kind]} {field}" for group in groups for field, kind in group.__annotations__.items()]
    schema = f"({', '.join([*fields, extra] if extra else fields)}) -> {'Tensor' if mutates else 'Tensor[]'}"

    def flat(function: Callable) -> Callable:
        return lambda *args: function(tensors(*args[:first]), options(*args[first:second]), *args[second:])

    def register(function: Callable) -> Any:
        op = torch.library.custom_op(f"fla::{name}", flat(function), mutates_args=mutates, schema=schema)
        op.register_fake(flat(fake))
        return op

    return register


def present(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [x for x in tensors if x is not None]


def with_blanks(saved: Iterable[Tensor | None], x: Tensors) -> list[Tensor]:
    """The kernels' saved tensors go by position, so a vector stands for each that is None. No real one is a vector."""
    return [x.q.new_empty(0) if y is None else y for y in saved]


def spread(grads: Sequence[Tensor], x: Tensors | GateTensors, options: Options | GateOptions) -> Grads:
    """One gradient for each argument of an op, from those of its floating-point tensors."""
    rest = iter(grads)
    return *(next(rest) if y is not None and y.is_floating_point() else None for y in x), *(None for _ in options)


def fake_grads(x: Tensors | GateTensors, *_: Any) -> list[Tensor]:
    return [y.new_empty(y.shape) for y in present(x) if y.is_floating_point()]


def fake_step(x: Tensors, options: Options, *_: Any) -> list[Tensor]:
    return present([x.v.new_empty(x.v.shape), new_state(x, options) if options.output_final_state else None])


def fake_chunk(x: Tensors, options: Options) -> list[Tensor]:
    results = fake_step(x, options)
    if options.output_states:
        results.append(x.k.new_empty(span_slots(x.q, x.cu_seqlens, options.chunk_size), *x.v.shape[2:], x.k.shape[3]))
    return results + (with_blanks(load_kernels().new_saved(x, options), x) if options.impl == Impl.FUSED else [])


@define("chunk", (Tensors, Options), fake=fake_chunk)
def chunk(x: Tensors, options: Options) -> list[Tensor]:
    """o, the final state, the chunks' states, and what the kernels keep for the backward."""
    with backend(options.impl, x) as ops:
        *results, saved = ops.chunk_forward(x, options)
    # The shapes of what the reference keeps depend on the offsets' values, so its backward redoes that work.
    return present(results) + (with_blanks(saved, x) if options.impl == Impl.FUSED else [])


@define("chunk_backward", (Tensors, Options), "Tensor? o, Tensor[] saved, Tensor do, Tensor? dfinal", fake=fake_grads)
def chunk_backward(x: Tensors, options: Options, o: Tensor | None, saved: list[Tensor], *grads: Any) -> list[Tensor]:
    with backend(options.impl, x) as ops:
        return present(ops.chunk_backward(x, options, o, [None if y.ndim == 1 else y for y in saved], *grads))


@define("step", (Tensors, Options), fake=fake_step)
def step(x: Tensors, options: Options) -> list[Tensor]:
    with backend(options.impl, x) as ops:
        return present(ops.step(x, options))


@define("step_pooled", (Tensors, Options), "Tensor slots", fake=fake_step)
def step_pooled(x: Tensors, options: Options, slots: Tensor) -> list[Tensor]:
    with backend(options.impl, x) as ops:
        return present(ops.step(x, options, slots))


@define(
    "step_inplace",
    (Tensors, Options),
    "Tensor? slots, Tensor(a!) pool",
    fake=lambda x, *_: x.v.new_empty(x.v.shape),
    mutates=["pool"],
)
def step_inplace(x: Tensors, options: Options, slots: Tensor | None, pool: Tensor) -> Tensor:
    with backend(options.impl, x) as ops:
        return ops.step(x._replace(initial_state=pool), options, slots, inplace=True)[0]


@define("gate", (GateTensors, GateOptions), fake=lambda x, options: [x.g.new_empty(x.g.shape, dtype=options.dtype)])
def gate(x: GateTensors, options: GateOptions) -> list[Tensor]:
    with backend(options.impl, x) as ops:
        return [ops.gate_forward(x, options)]


@define("gate_backward", (GateTensors, GateOptions), "Tensor dy", fake=fake_grads)
def gate_backward(x: GateTensors, options: GateOptions, dy: Tensor) -> list[Tensor]:
    with backend(options.impl, x) as ops:
        return present(ops.gate_backward(x, options, dy))


def save_inputs(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor], keep: Sequence[Tensor | None] = ()) -> None:
    ctx.set_materialize_grads(False)
    ctx.options = Options(*inputs[len(Tensors._fields) :])
    ctx.save_for_backward(*inputs[: len(Tensors._fields)], *keep)


def save_chunk(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    options = Options(*inputs[len(Tensors._fields) :])
    saved = output[1 + options.output_final_state + options.output_states :]
    ctx.mark_non_differentiable(*output[1 + options.output_final_state :])
    save_inputs(ctx, inputs, output, [output[0] if needs_output(options) else None, *saved])


def needs_output(options: Options) -> bool:
    """The kernels get l2norm's backward from q.dq = do.o."""
    return options.l2norm and options.impl == Impl.FUSED


def result_grads(x: Tensors, options: Options, grads: Sequence[Tensor | None]) -> tuple[Tensor, Tensor | None]:
    return torch.zeros_like(x.v) if grads[0] is None else grads[0], grads[1] if options.output_final_state else None


def unpack(ctx: Any) -> tuple[Tensors, Options, list[Any]]:
    tensors, count = ctx.saved_tensors, len(Tensors._fields)
    return Tensors(*tensors[:count]), ctx.options, list(tensors[count:])


def chunk_grads(ctx: Any, grads: Sequence[Tensor | None]) -> Grads:
    x, options, (o, *saved) = unpack(ctx)
    return spread(chunk_backward(*x, *options, o, saved, *result_grads(x, options, grads)), x, options)


def step_grads(ctx: Any, grads: Sequence[Tensor | None]) -> Grads:
    """The step kernel keeps nothing, so its gradients come from the chunked forward and backward."""
    x, options, _ = unpack(ctx)
    o, *saved = chunk(*x, *options._replace(output_final_state=False)) if options.impl == Impl.FUSED else [None]
    return spread(chunk_backward(*x, *options, o, saved, *result_grads(x, options, grads)), x, options)


def save_gate(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.options = GateOptions(*inputs[len(GateTensors._fields) :])
    ctx.save_for_backward(*inputs[: len(GateTensors._fields)])


def gate_grads(ctx: Any, grads: Sequence[Tensor]) -> Grads:
    x = GateTensors(*ctx.saved_tensors)
    return spread(gate_backward(*x, *ctx.options, grads[0]), x, ctx.options)


chunk.register_autograd(chunk_grads, setup_context=save_chunk)
step.register_autograd(step_grads, setup_context=save_inputs)
gate.register_autograd(gate_grads, setup_context=save_gate)


def once_differentiable(backward: Callable) -> Callable:
    """Torch's decorator would pass off a gradient as a constant whenever the incoming one is."""

    def guarded(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph=True asks for a second derivative, which layers and models lack. Only the "
                "naive_recurrent ops have one, and fla.modules with impl='reference'"
            )
        return backward(*args)

    return guarded


class EagerChunk(torch.autograd.Function):
    """The chunk op without the dispatcher's cost."""

    @staticmethod
    def forward(ctx: Any, options: Options, *tensors: Any) -> tuple[Tensor, ...]:
        x = Tensors(*tensors)
        with backend(options.impl, x) as ops:
            o, final_state, states, saved = ops.chunk_forward(x, options)
        save_inputs(ctx, (*x, *options), (), [o if needs_output(options) else None, *saved])
        return tuple(present([o, final_state, states]))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> Grads:
        x, options, (o, *saved) = unpack(ctx)
        ctx.maybe_clear_saved_tensors()  # Unless the graph is retained, the backward then holds the last reference.
        with backend(options.impl, x) as ops:
            return None, *ops.chunk_backward(x, options, o, saved, *result_grads(x, options, grads)), None, None
