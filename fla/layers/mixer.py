"""The delta-rule layer as a function of its config and its weights.

    y = output(norm(rule(conv(q), conv(k), conv(v), g, beta), gate))

Where all is fused, the backward keeps x, the projections' results, o and the op's `Saved`. It finds the convolutions'
results again in `ConvolveAndScan`, and the norm's in `fla.modules.kernels.linear`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.layers.cache import State
from fla.layers.documents import line_up
from fla.modules.backend import kernels, runs_kernels
from fla.modules.convolution import Filter, check_wrapper
from fla.modules.convolution_seam import across_seam
from fla.modules.convolve import check_branches, convolve
from fla.modules.inputs import Branch, ConvolveOptions
from fla.modules.norms import normalize_and_project
from fla.modules.projection import project
from fla.ops import dispatch, library
from fla.ops.backend import across_ranks, load_kernels
from fla.ops.checks import Common, check_tensor, or_constant
from fla.ops.cp import FLACPContext
from fla.ops.dispatch import Chunks, Pool
from fla.ops.inputs import Impl, Options, Tensors
from fla.ops.rules import Rule
from fla.runtime.autograd import (
    are_saved_tensors_hooked,
    has_memory_to_spare,
    keep,
    kept,
    needs_grad,
    once_differentiable,
)
from fla.runtime.replay import replayed
from fla.runtime.trees import leaves


class Config(NamedTuple):
    rule: Rule
    heads: tuple[int, int, int, int]  # H and HV of them, with K and V channels
    recurrent: bool
    impl: Impl | str | None
    silu: bool = True  # Whether q, k and v get that without a convolution


class OwnGate(NamedTuple):
    """A function of the layer's input, such as a user's module. Its result goes to the op as it is."""

    name: str  # "g", "beta", "b" or "w", as in the ops
    module: Callable[[Tensor], Tensor]
    width: int


class Weights(NamedTuple):
    """Each part is a snapshot, or else a module that must be called because a hook or an adapter has changed it."""

    projections: tuple
    convolutions: tuple  # For q, k and v, or none
    A_log: Tensor
    dt_bias: Tensor
    norm: Any
    output: Any
    gates: tuple[OwnGate, ...] = ()
    names: tuple[str, ...] = ()  # What each projection gives: a field of `Tokens`, or the output's "gate"


class Tokens(NamedTuple):
    """What feeds the recurrence, each `[B, T, channels]`. Only an `OwnGate` has been activated."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Any = None  # None if nothing decays
    beta: Any = None  # None if nothing is erased
    w: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Tokens":
        return Tokens._make(None if y is None else function(y) for y in self)


class Layout(NamedTuple):
    """How a call's tokens form sequences, and what becomes of their states."""

    real: Tensor | None  # [B, T], False at padding
    cu_seqlens: Tensor | None  # They count the real tokens, row after row.
    keep_state: bool
    inplace: bool
    context: FLACPContext | None = None  # If the tokens are one rank's share
    tree: tuple | None = None  # The levels of `fla.layers.tree`


def delta_layer(x: Tensor, config: Config, weights: Weights, layout: Layout, entry: State | None) -> tuple[Tensor, Any]:
    """y, and the state after x if it is to be kept and has not overwritten the entry."""
    tokens, gate = read_in(x, weights)
    o, state = mix(tokens, config, weights, layout, entry)
    return read_out(o, gate, weights), None if layout.inplace else state


replayed_delta_layer = replayed(delta_layer, autocast=True)


def read_in(x: Tensor, weights: Weights, project: Callable = project) -> tuple[Tokens, Tensor | None]:
    found = dict(zip(weights.names, project(x, weights.projections), strict=True))
    for name, module, width in weights.gates:
        y = check_tensor(f"the result of the gate {name}", module(x), (*x.shape[:2], width))
        found["beta" if name == "b" else name] = y
    gate = found.pop("gate", None)
    return Tokens(**found), gate


def read_out(o: Tensor, gate: Tensor | None, weights: Weights) -> Tensor:
    return normalize_and_project(weights.norm, o, None if gate is None else gate.reshape(o.shape), weights.output)


def mix(tokens: Tokens, config: Config, weights: Weights, layout: Layout, entry: State | None) -> tuple[Tensor, Any]:
    """Convolution and recurrence over the real tokens. Returns o `[B, T, HV, V]` and the state after them."""
    if layout.tree is not None:
        return mix_tree(tokens, config, weights, layout), None
    (batch, length), real, cu_seqlens = tokens.q.shape[:2], layout.real, layout.cu_seqlens
    sequences = batch if cu_seqlens is None else len(cu_seqlens) - 1
    if entry is not None and len(entry.recurrent) != sequences:
        raise ValueError(f"the cache holds {len(entry.recurrent)} sequences, but the input has {sequences}")
    slots = line = None
    if real is not None and layout.inplace:
        slots = torch.arange(batch, device=real.device).masked_fill_(~real[:, 0], -1)
    elif real is not None or (cu_seqlens is not None and batch > 1):
        line = line_up(real)
        tokens, cu_seqlens = tokens.map(line.pack), line.rows if cu_seqlens is None else cu_seqlens
    recurrent = layout.context is None and (config.recurrent or length == 1)
    config, layout = config._replace(recurrent=recurrent), layout._replace(cu_seqlens=cu_seqlens)
    o, state = convolve_and_scan(tokens, config, weights, layout, entry, slots)
    return o if line is None else line.unpack(o, (batch, length)), state if layout.keep_state else None


def mix_tree(tokens: Tokens, config: Config, weights: Weights, layout: Layout) -> Tensor:
    """Each level is a packed row whose segments start from their parents' final states."""
    if layout.keep_state or not layout.tree:
        raise ValueError("a tree of segments has no one state to cache: give no cache, and use_cache=False")
    outputs: list[Tensor] = []
    state: Any = None
    for places, offsets, parents in layout.tree:
        entry = state and state.map(functools.partial(torch.index_select, dim=0, index=parents))
        level = tokens.map(functools.partial(torch.index_select, dim=1, index=places))
        o, state = mix(level, config, weights, Layout(None, offsets, keep_state=True, inplace=False), entry)
        outputs.append(o)
    return torch.cat(outputs, 1)[:, torch.cat([level.tokens for level in layout.tree]).argsort()]


def convolve_and_scan(
    tokens: Tokens, config: Config, weights: Weights, layout: Layout, entry: State | None, slots: Tensor | None
) -> tuple[Tensor, State]:
    """In place, a row with a negative entry in `slots` leaves its states alone."""
    (H, HV, K, V), (_, cu_seqlens, keep_state, inplace, context, _) = config.heads, layout
    initial_state, histories = (None, ()) if entry is None else entry

    def operands(q: Tensor, k: Tensor, v: Tensor) -> Tensors:
        q, k, v = q.unflatten(2, (H, K)), k.unflatten(2, (H, K)), v.unflatten(2, (HV, V))
        g = tokens.g.unflatten(2, (HV, K)) if config.rule.decay == "channel" else or_constant(tokens.g, 0, v)
        beta = tokens.beta.unflatten(2, (HV, K)) if config.rule.erase == "channel" else tokens.beta
        w = None if tokens.w is None else tokens.w.unflatten(2, (HV, V))
        return Tensors(q, k, v, g, beta, weights.A_log, weights.dt_bias, initial_state, cu_seqlens, w=w)

    common = Common(output_final_state=keep_state, impl=config.impl, state_v_first=True)
    chunks = Chunks(cp_context=context)
    convolving = ConvolveOptions(silu=True, output_final_state=keep_state, inplace=inplace)
    inputs = list(zip(weights.convolutions, (tokens.q, tokens.k, tokens.v), histories or (None,) * 3, strict=False))
    branches = tuple(Branch(x, part.weight, part.bias, state) for part, x, state in inputs if type(part) is Filter)
    if branches and context is not None:
        branches = across_seam(branches, context)
    if branches and not config.recurrent and recomputes(branches, cu_seqlens, config.impl):
        x, options = dispatch.check_chunk(
            operands(*(y.x.detach() for y in branches)), config.rule, common, chunks, backward=True
        )
        o, state, *last = ConvolveAndScan.apply(config.rule, options, convolving, (branches, x), *leaves((branches, x)))
        return o, State(state, tuple(last))

    if branches:
        qkv, last = convolve(branches, convolving, config.impl, cu_seqlens, slots)
    elif inputs:
        qkv, last = call_convolutions(inputs, layout)
    else:
        qkv, last = [F.silu(y) if config.silu else y for y in tokens[:3]], []
    if config.recurrent:
        o, state = dispatch.recurrent(config.rule, operands(*qkv), common, Pool(slots, inplace))
    else:
        o, state = dispatch.chunk(config.rule, operands(*qkv), common, chunks)
    return o, State(state, tuple(last))


def call_convolutions(inputs: Sequence[tuple], layout: Layout) -> tuple[list, list]:
    for module, _, _ in inputs:
        check_wrapper(module)
    arguments: dict[str, Any] = {
        "output_final_state": layout.keep_state,
        "cu_seqlens": layout.cu_seqlens,
        "inplace": False,
    }
    if layout.context is not None:
        arguments["cp_context"] = layout.context
    results = [module(x, cache=state, **arguments) for module, x, state in inputs]
    return [y for y, _ in results], [state for _, state in results]


def recomputes(branches: tuple[Branch, ...], cu_seqlens: Tensor | None, impl: Impl | str | None) -> bool:
    """Whether a backward will follow, and is to convolve again. Checkpointing and offloading decide that themselves."""
    if not runs_kernels(impl, branches[0].x) or not needs_grad(leaves(branches)) or are_saved_tensors_hooked():
        return False
    return not has_memory_to_spare() and check_branches(branches, cu_seqlens)


def convolve_heads(x: Tensors, branches: Sequence[Branch], options: ConvolveOptions) -> tuple[Tensors, list[Tensor]]:
    """x with the convolved q, k and v, and the convolutions' states."""
    q, k, v, *histories = kernels().convolve_forward(options, branches, x.cu_seqlens, None)
    return x._replace(q=q.view(x.q.shape), k=k.view(x.k.shape), v=v.view(x.v.shape)), histories


class ConvolveAndScan(torch.autograd.Function):
    """The convolutions and the chunked op. The q, k and v that pass between them are not kept.

    `given` holds the branches and the op's tensors, whose q, k and v stand in for those and only lend their shapes.
    Autograd must see its leaves one by one, so they follow it.
    """

    @staticmethod
    def forward(ctx: Any, rule: Rule, options: Options, convolving: ConvolveOptions, given: tuple, *_: Any) -> tuple:
        (branches, x), ctx.rule, ctx.options, ctx.convolving = given, rule, options, convolving
        convolved, histories = convolve_heads(x, branches, convolving)
        results = across_ranks(load_kernels(), x).chunk_forward(convolved, rule, options)
        keep(ctx, (branches, library.to_keep(x, rule, options, results)))
        return results.o, results.final_state, *histories

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: Tensor | None, dfinal: Tensor | None, *dhistories: Tensor | None) -> tuple:
        branches, (x, o, *saved) = kept(ctx, release=True)
        convolved = convolve_heads(x, branches, ctx.convolving)[0]
        dx = across_ranks(load_kernels(), x).chunk_backward(convolved, ctx.rule, ctx.options, o, saved, do, dfinal)
        del convolved, o
        dqkv = (y.flatten(2) for y in (dx.q, dx.k, dx.v))
        dbranches = kernels().convolve_backward(ctx.convolving, (), branches, x.cu_seqlens, None, *dqkv, *dhistories)[0]
        return None, None, None, None, *leaves((dbranches, dx._replace(q=None, k=None, v=None)))
