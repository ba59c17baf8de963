"""What the public chunked and recurrent ops do with their arguments."""

import functools
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from fla.ops import library
from fla.ops.backend import backend, fused_at_once, resolve_impl, wide_scans_at_once
from fla.ops.checks import INTEGERS, Common, cast, check_chunk_size, check_inputs, check_tensor
from fla.ops.cp.context import FLACPContext, check_share
from fla.ops.fusing import fuses_backward
from fla.ops.inputs import Impl, Options, Tensors, working_dtype
from fla.ops.rules import Rule
from fla.ops.sequences import compact_states, read_slots, reversed_tokens, zero_padded
from fla.ops.splitting import choose_split_size
from fla.ops.widening import scans_wide
from fla.runtime.autograd import checkpoint_pass, has_memory_to_spare, needs_grad
from fla.runtime.tracing import is_eager, is_transformed

P = ParamSpec("P")
R = TypeVar("R")
Result = tuple[Tensor, Any]  # o, and the final state or None
ChunkResult = tuple[Any, ...]  # The same, then the intermediate states if they are asked for


class Chunks(NamedTuple):
    """The options of the chunked ops."""

    chunk_size: int | None = None
    split_size: int | None = None
    fastmath: bool = False
    return_intermediate_states: bool = False
    cp_context: FLACPContext | None = None
    disable_recompute: bool = False


class Pool(NamedTuple):
    """The options of the recurrent ops."""

    state_indices: Tensor | None = None
    inplace_final_state: bool = False


def as_share(given: Tensors, common: Common, chunks: Chunks) -> tuple[Tensors, str]:
    """The tensors with the offsets of `cp_context`, and its group's name. A group of one runs the plain op."""
    context = check_share(
        chunks.cp_context,
        check_tensor("q", given.q),
        initial_state=given.initial_state,
        output_final_state=bool(common.output_final_state),
        return_intermediate_states=bool(chunks.return_intermediate_states),
    )
    given = given._replace(cu_seqlens=context.cu_seqlens, cu_seqlens_cpu=None)
    return (given, "") if context.world_size == 1 else (given._replace(partners=context.partners), context.group_name)


def check_chunk(
    given: Tensors, rule: Rule, common: Common, chunks: Chunks, backward: bool = False
) -> tuple[Tensors, Options]:
    """A `backward` follows if the caller says so, or else if a tensor requires a gradient."""
    given, group_name = (given, "") if chunks.cp_context is None else as_share(given, common, chunks)
    impl = resolve_impl(common.impl, check_tensor("q", given.q).device)
    x, options = check_inputs(given, rule, common, impl, chunked=True)
    size, split_size = 64 if chunks.chunk_size is None else check_chunk_size(chunks.chunk_size), chunks.split_size
    if split_size is not None and (not isinstance(split_size, Integral) or split_size < 0 or split_size % size):
        raise ValueError(f"split_size must be None, 0 or a positive multiple of chunk_size {size}, got {split_size!r}")
    if chunks.fastmath and options.impl == Impl.REFERENCE:
        raise ValueError("fastmath=True needs impl='fused', but this call runs the reference")
    if chunks.return_intermediate_states and needs_grad(x):
        raise ValueError(
            "return_intermediate_states=True has no backward, but an input requires a gradient: use torch.no_grad()"
        )
    options = options._replace(
        chunk_size=size,
        split_size=choose_split_size(x, rule, size, split_size) if options.impl == Impl.FUSED else 0,
        fastmath=bool(chunks.fastmath),
        output_states=bool(chunks.return_intermediate_states),
        group_name=group_name,
    )
    if not (backward or needs_grad(x)):
        return x, options._replace(fills_saved=False)
    return x, choose_saved(x, rule, options, bool(chunks.disable_recompute) or has_memory_to_spare())


def choose_saved(x: Tensors, rule: Rule, options: Options, disable_recompute: bool) -> Options:
    """Chosen before the op, so that a compiled graph's cache key holds it.

    Checkpointing lets only one block at a time hold what it saves, so there a call saves all that it can.
    """
    if options.impl != Impl.FUSED:
        return options
    checkpointed = None if torch.compiler.is_compiling() else checkpoint_pass()
    if checkpointed == "first" and is_eager(x.q):  # Selective checkpointing may keep the dispatcher's results.
        options = options._replace(fills_saved=False)
    if not (disable_recompute or checkpointed):
        return options._replace(saves_states=fuses_backward(x, rule, options, fused_at_once))
    wide = scans_wide(x, rule, options, wide_scans_at_once)  # With E kept too, those beat the fused kernels.
    if not wide and fuses_backward(x, rule, options, fused_at_once):
        return options._replace(saves_states=True)
    return options._replace(saves_states=True, saves_all=True, saves_operands=not wide)


def chunk(rule: Rule, given: Tensors, common: Common, chunks: Chunks) -> ChunkResult:
    x, options = check_chunk(given, rule, common, chunks)
    if not is_eager(x.q):
        o, final_state, states, _ = library.named(library.chunk(*x, *rule, *options), options)
    elif needs_grad(x) or is_transformed():
        o, final_state, states = library.EagerChunk.apply(rule, options, *x)
    else:
        with backend(options.impl, x) as ops:
            o, final_state, states, _ = ops.chunk_forward(x, rule, options)
    if states is None:
        return cast(o, given.q.dtype), final_state
    states = compact_states(states, x, options.chunk_size)
    states = states if options.state_v_first else states.mT.contiguous()
    return cast(o, given.q.dtype), final_state, cast(states, given.k.dtype)


def unsplit(op: Callable[P, R], module: str) -> Callable[P, R]:
    """The `fused_` form of a chunked op."""

    @functools.wraps(op)
    def fused(*args: Any, split_size: int | None = None, **kwargs: Any) -> R:
        return op(*args, split_size=0 if split_size is None else split_size, **kwargs)  # type: ignore[arg-type]

    fused.__name__ = fused.__qualname__ = f"fused_{op.__name__}"
    fused.__doc__ = f"`{op.__name__}`, except that `split_size=None` never splits a sequence."
    fused.__module__ = module
    return fused  # type: ignore[return-value]


def check_pool(x: Tensors, pool: Pool) -> None:
    if pool.state_indices is not None:
        check_tensor("state_indices", pool.state_indices, (x.sequences,), x.q.device, INTEGERS)
        if x.initial_state is None:
            raise ValueError("state_indices needs initial_state, the pool of states that it indexes; got None")
    if pool.inplace_final_state:
        check_tensor("initial_state, with inplace_final_state=True,", x.initial_state, dtypes=(working_dtype(x.q),))
        state: Any = x.initial_state
        if any(stride == 0 and size > 1 for size, stride in zip(state.shape, state.stride(), strict=True)):
            raise ValueError(
                f"inplace_final_state=True cannot write an expanded initial_state: strides {state.stride()}"
            )
        if needs_grad(x):
            raise ValueError(
                "inplace_final_state=True has no backward, but an input requires a gradient: use torch.no_grad()"
            )


def step(x: Tensors, rule: Rule, options: Options, pool: Pool) -> Sequence[Any]:
    slots, inplace = pool
    if is_eager(x.q) and not needs_grad(x):
        if options.impl == Impl.FUSED and is_transformed():
            raise NotImplementedError("the kernels have no jvp and no rule for torch.func: use impl='reference'")
        with backend(options.impl, x) as ops:
            return ops.step(x, rule, options, slots, inplace)
    if inplace:
        o = library.step_inplace(*x._replace(initial_state=None), *rule, *options, slots, x.initial_state)
        return o, x.initial_state
    if slots is None:
        return *library.step(*x, *rule, *options), None
    if not needs_grad(x):
        return *library.step_pooled(*x, *rule, *options, slots), None
    on_host = is_eager(x.q) and (options.impl == Impl.REFERENCE or slots.is_cpu)
    o, *final_state = library.step(*read_slots(x, slots, on_host), *rule, *options)
    return zero_padded(o, final_state[0] if final_state else None, slots, x.cu_seqlens)


def recurrent(rule: Rule, given: Tensors, common: Common, pool: Pool, reverse: bool = False) -> Result:
    impl = resolve_impl(common.impl, check_tensor("q", given.q).device)
    x, options = check_inputs(given, rule, common, impl, pooled=pool.state_indices is not None)
    check_pool(x, pool)
    if reverse:
        order = reversed_tokens(x.q, x.cu_seqlens)
        x = x._replace(q=x.q[:, order], k=x.k[:, order], v=x.v[:, order], g=x.g[:, order])
    o, final_state = step(x, rule, options, pool)[:2]
    return cast(o[:, order] if reverse else o, (given.v if rule.delta else given.q).dtype), final_state


def naive(rule: Rule, given: Tensors, common: Common) -> Result:
    """The token-by-token reference, differentiated by autograd."""
    x, options = check_inputs(given, rule, common, Impl.REFERENCE)
    with backend(options.impl, x) as ops:
        o, final_state = ops.step(x, rule, options)
    return cast(o, (given.v if rule.delta else given.q).dtype), final_state
