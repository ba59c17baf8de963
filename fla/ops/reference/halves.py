"""The passes of chunk.py for one rank of several, each cut in two where `fla.ops.cp.chunk` exchanges maps."""

from typing import Any, NamedTuple

from torch import Tensor

from fla.ops.inputs import Maps, Options, Results, Saved, Tensors, new_state, values_first
from fla.ops.reference import stages
from fla.ops.reference.activations import Activated
from fla.ops.reference.chunk import backward_from, forward_from
from fla.ops.rules import Rule


class Found(NamedTuple):
    """What the first half of a pass leaves to the second."""

    a: Activated
    p: stages.Prepared
    handed: Any = None  # The backward's


def begin_forward(x: Tensors, rule: Rule, options: Options) -> tuple[Maps, Found]:
    """The last sequence's map."""
    a = Activated(x, rule, options, options.chunk_size)
    p = stages.prepare(a)
    return Maps(*(y[-1:] for y in stages.maps(a, p))), Found(a, p)


def finish_forward(x: Tensors, rule: Rule, options: Options, found: list[Found], earlier: Maps) -> Results:
    (a, p, _), handed = found.pop(), chain_ranks(earlier, back=False)
    results = forward_from(a, p, among_zeros(a, handed, 0))
    return results._replace(saved=results.saved._replace(handed=handed))


def begin_backward(x: Tensors, rule: Rule, options: Options, saved: list[Saved], do: Tensor) -> tuple[Maps, Found]:
    """The first sequence's map, for the state's gradient."""
    a, handed = Activated(x, rule, options, options.chunk_size), saved[0].handed
    p = stages.prepare(a, saved.pop())
    return Maps(*(y[:1] for y in stages.maps(a, p, a.split(do)))), Found(a, p, handed)


def finish_backward(
    x: Tensors, rule: Rule, options: Options, o: None, found: list[Found], do: Tensor, later: Maps
) -> Tensors:
    a, p, handed = found.pop()
    return backward_from(a, p, among_zeros(a, handed, 0), do, among_zeros(a, chain_ranks(later, back=True), -1))


def chain_ranks(maps: Maps, back: bool) -> Tensor:
    """What the ranks' maps make of a state of zeros, as [1,HV,V,K]."""
    return stages.chain(maps, maps.shifts.new_zeros(maps.shifts.shape[1:]), back)[1][None]


def among_zeros(a: Activated, state: Tensor, n: int) -> Tensor:
    """States in the caller's layout: this one for sequence n, and zeros for the others."""
    states = new_state(a.x, a.options).zero_()
    values_first(states, a.options)[n] = state[0]
    return states
