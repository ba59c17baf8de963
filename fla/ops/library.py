"""The torch.library ops, their fakes and their autograd, and the chunked op's autograd outside a compiler.

An op's arguments are flat: the fields of its tensors, its rule and its options, in order. It cannot return None, so
absent results are left out of its list.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla.ops.backend import backend, load_kernels
from fla.ops.inputs import (
    GateOptions,
    GateTensors,
    Impl,
    Options,
    Results,
    Saved,
    Tensors,
    new_handed,
    new_state,
    span_slots,
)
from fla.ops.rules import Rule
from fla.runtime.autograd import keep, kept, once_differentiable

SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    str: "str",
    float: "float",
    bool: "bool",
    int: "SymInt",
    torch.dtype: "ScalarType",
}
CALL, GATE_CALL = (Tensors, Rule, Options), (GateTensors, GateOptions)
Grads = tuple[Tensor | None, ...]


def grouped(groups: Sequence[Any], args: Iterable[Any]) -> list[Any]:
    """An op's flat arguments as a named tuple for each of the groups, and then any further ones."""
    rest = iter(args)
    return [*(group(*itertools.islice(rest, len(group._fields))) for group in groups), *rest]


def define(name: str, groups: Sequence[Any], extra: str = "", *, fake: Callable, mutates: Iterable[str] = ()) -> Any:
    """Register `function(*groups, *extra)` as the op fla::name."""
    fields = [f"{SCHEMA_TYPES[kind]} {field}" for group in groups for field, kind in group.__annotations__.items()]
    schema = f"({', '.join([*fields, extra] if extra else fields)}) -> {'Tensor' if mutates else 'Tensor[]'}"

    def register(function: Callable) -> Any:
        op = torch.library.custom_op(
            f"fla::{name}", lambda *args: function(*grouped(groups, args)), mutates_args=mutates, schema=schema
        )
        op.register_fake(lambda *args: fake(*grouped(groups, args)))
        return op

    return register


def present(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [x for x in tensors if x is not None]


def with_blanks(tensors: Iterable[Tensor | None], like: Tensor) -> list[Tensor]:
    """An op's list cannot hold None, so an empty vector stands for it."""
    return [like.new_empty(0) if x is None else x for x in tensors]


def without_blanks(tensors: Iterable[Tensor]) -> list[Any]:
    return [None if x.ndim == 1 and x.shape[0] == 0 else x for x in tensors]


def listed(results: Results, options: Options) -> list[Tensor]:
    """The shapes of what the reference saves depend on the offsets' values, so there the backward redoes that work."""
    saved: Any = results.saved
    if options.impl != Impl.FUSED:
        saved = Saved(handed=saved.handed) if options.group_name else ()
    return present([results.o, results.final_state, results.states]) + with_blanks(saved, results.o)


def named(results: Iterable[Any], options: Options) -> Results:
    """The inverse of `listed`."""
    rest = iter(results)
    o, final_state = next(rest), next(rest) if options.output_final_state else None
    return Results(o, final_state, next(rest) if options.output_states else None, Saved(*without_blanks(rest)))


def spread(grads: Sequence[Tensor], x: Tensors | GateTensors, *others: tuple) -> Grads:
    """One gradient for each argument of an op, from those of its floating-point tensors."""
    rest = iter(grads)
    of_tensors = [next(rest) if y is not None and y.is_floating_point() else None for y in x]
    return *of_tensors, *(None for group in others for _ in group)


def fake_grads(x: Tensors | GateTensors, *_: Any) -> list[Tensor]:
    return [y.new_empty(y.shape) for y in present(x) if y.is_floating_point()]


def fake_step(x: Tensors, rule: Rule, options: Options, *_: Any) -> list[Tensor]:
    return present([x.v.new_empty(x.v.shape), new_state(x, options) if options.output_final_state else None])


def fake_chunk(x: Tensors, rule: Rule, options: Options) -> list[Tensor]:
    states = x.k.new_empty(span_slots(x.q, x.cu_seqlens, options.chunk_size), *x.v.shape[2:], x.k.shape[3])
    fused = options.impl == Impl.FUSED
    saved = load_kernels().new_saved(x, rule, options) if fused else Saved(handed=new_handed(x, options))
    o, *final_state = fake_step(x, rule, options)
    results = Results(o, final_state[0] if final_state else None, states if options.output_states else None, saved)
    return listed(results, options)


@define("chunk", CALL, fake=fake_chunk)
def chunk(x: Tensors, rule: Rule, options: Options) -> list[Tensor]:
    with backend(options.impl, x) as ops:
        return listed(ops.chunk_forward(x, rule, options), options)


@define("chunk_backward", CALL, "Tensor? o, Tensor[] saved, Tensor? do, Tensor? dfinal", fake=fake_grads)
def chunk_backward(x: Tensors, rule: Rule, options: Options, o: Tensor, saved: list, *grads: Any) -> list[Tensor]:
    with backend(options.impl, x) as ops:
        return present(ops.chunk_backward(x, rule, options, o, [Saved(*without_blanks(saved))], *grads))


@define("step", CALL, fake=fake_step)
def step(x: Tensors, rule: Rule, options: Options) -> list[Tensor]:
    with backend(options.impl, x) as ops:
        return present(ops.step(x, rule, options))


@define("step_pooled", CALL, "Tensor slots", fake=fake_step)
def step_pooled(x: Tensors, rule: Rule, options: Options, slots: Tensor) -> list[Tensor]:
    with backend(options.impl, x) as ops:
        return present(ops.step(x, rule, options, slots))


@define(
    "step_inplace",
    CALL,
    "Tensor? slots, Tensor(a!) pool",
    fake=lambda x, *_: x.v.new_empty(x.v.shape),
    mutates=["pool"],
)
def step_inplace(x: Tensors, rule: Rule, options: Options, slots: Tensor | None, pool: Tensor) -> Tensor:
    with backend(options.impl, x) as ops:
        return ops.step(x._replace(initial_state=pool), rule, options, slots, inplace=True)[0]


@define("gate", GATE_CALL, fake=lambda x, options: [x.g.new_empty(x.g.shape, dtype=options.dtype)])
def gate(x: GateTensors, options: GateOptions) -> list[Tensor]:
    with backend(options.impl, x) as ops:
        return [ops.gate_forward(x, options)]


@define("gate_backward", GATE_CALL, "Tensor dy", fake=fake_grads)
def gate_backward(x: GateTensors, options: GateOptions, dy: Tensor) -> list[Tensor]:
    with backend(options.impl, x) as ops:
        return present(ops.gate_backward(x, options, dy))


class Kept(NamedTuple):
    """What a chunked op holds from its forward to its backward."""

    x: Tensors
    o: Tensor | None
    saved: Saved


def to_keep(x: Tensors, rule: Rule, options: Options, results: Results) -> Kept:
    """The kernels get l2norm's backward from q.dq = do.o."""
    return Kept(x, results.o if rule.l2norm and options.impl == Impl.FUSED else None, results.saved)


def save_chunk(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, ctx.rule, ctx.options = grouped(CALL, inputs)
    ctx.mark_non_differentiable(*output[1 + ctx.options.output_final_state :])
    keep(ctx, to_keep(x, ctx.rule, ctx.options, named(output, ctx.options)))


def save_step(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, ctx.rule, ctx.options = grouped(CALL, inputs)
    keep(ctx, x)


def save_gate(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, ctx.options = grouped(GATE_CALL, inputs)
    keep(ctx, x)
    ctx.set_materialize_grads(True)


def input_grads(held: Kept, rule: Rule, options: Options, grads: Sequence[Tensor | None]) -> Grads:
    saved, dfinal = with_blanks(held.saved, held.x.q), grads[1] if options.output_final_state else None
    return spread(chunk_backward(*held.x, *rule, *options, held.o, saved, grads[0], dfinal), held.x, rule, options)


def grads_from_inputs(x: Tensors, rule: Rule, options: Options, grads: Sequence[Tensor | None]) -> Grads:
    """For a forward that has kept nothing else. The kernels run the chunked forward first."""
    held, again = Kept(x, None, Saved()), options._replace(output_final_state=False, fills_saved=True)
    if again.impl == Impl.FUSED:
        held = to_keep(x, rule, again, named(chunk(*x, *rule, *again), again))
    return input_grads(held, rule, options, grads)


def chunk_grads(ctx: Any, grads: Sequence[Tensor | None]) -> Grads:
    """A graph that was exported without gradients can still be differentiated."""
    if ctx.options.fills_saved:
        return input_grads(kept(ctx), ctx.rule, ctx.options, grads)
    return grads_from_inputs(kept(ctx).x, ctx.rule, ctx.options, grads)


def step_grads(ctx: Any, grads: Sequence[Tensor | None]) -> Grads:
    return grads_from_inputs(kept(ctx), ctx.rule, ctx.options, grads)


def gate_grads(ctx: Any, grads: Sequence[Tensor]) -> Grads:
    x = kept(ctx)
    return spread(gate_backward(*x, *ctx.options, grads[0]), x, ctx.options)


chunk.register_autograd(chunk_grads, setup_context=save_chunk)
step.register_autograd(step_grads, setup_context=save_step)
gate.register_autograd(gate_grads, setup_context=save_gate)


class EagerChunk(torch.autograd.Function):
    """The chunk op without the dispatcher's cost."""

    @staticmethod
    def forward(ctx: Any, rule: Rule, options: Options, *tensors: Any) -> tuple[Any, ...]:
        x, ctx.rule, ctx.options = Tensors(*tensors), rule, options
        with backend(options.impl, x) as ops:
            results = ops.chunk_forward(x, rule, options)
        keep(ctx, to_keep(x, rule, options, results))
        return results.o, results.final_state, results.states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: Tensor | None, dfinal: Tensor | None, _: None) -> Grads:
        x, o, *saved = kept(ctx, release=True)
        with backend(ctx.options.impl, x) as ops:
            return None, None, *ops.chunk_backward(x, ctx.rule, ctx.options, o, saved, do, dfinal)
