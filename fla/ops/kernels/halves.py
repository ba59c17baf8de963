"""The passes of chunk.py for one rank of several, each cut in two where `fla.ops.cp.chunk` exchanges the ranks' maps.

The rank's first sequence may have begun on earlier ranks, and its last may go on. Its offsets end at T.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.inputs import Maps, Options, Results, Saved, Tensors
from fla.ops.kernels.chunk import differentiate, new_saved, restore
from fla.ops.kernels.stages import Segments, Stages, among_zeros, decayed_rows
from fla.ops.kernels.tiles import Rows, like, rows, states
from fla.ops.rules import Rule
from fla.runtime.replay import replayed


class Found(NamedTuple):
    """What the first half of a pass leaves to the second."""

    saved: Saved
    decayed: tuple  # Qg, Kg and Wd, if the rule stores them
    maps: Maps  # The segments'


@replayed
def begin_forward(x: Tensors, rule: Rule, options: Options) -> tuple[Maps, Found]:
    """The last sequence's map."""
    run = Stages(x, rule, options, new_saved(x, rule, options))
    run.prepare(scores=True)
    return find_maps(run, run.saved.transitions)


@replayed
def finish_forward(x: Tensors, rule: Rule, options: Options, found: list[Found], earlier: Maps) -> Results:
    run, rest = resume(x, rule, options, found.pop())
    o, saved = like(x.v), run.saved
    chain_ranks(run, earlier, saved.handed, back=False)
    start = among_zeros(saved.handed, x.sequences, back=False)
    if options.split_size:
        run.chain(rest.maps, run.segments, states(start), saved.starts, None, back=False)
        start = saved.starts
    run.scan(states(start), run.forward_results(None, o, None))
    return Results(o, None, None, saved)


@replayed
def begin_backward(x: Tensors, rule: Rule, options: Options, saved: list[Saved], do: Tensor) -> tuple[Maps, Found]:
    """The first sequence's map, for the state's gradient."""
    run = Stages(x, rule, options, restore(saved.pop()))
    run.recall()

    transitions = run.saved.transitions
    if not options.split_size and x.sequences > 1:  # They are another sequence's, and the first ends on this rank.
        transitions = torch.zeros_like(transitions)
    return find_maps(run, transitions, run.rows(do))


@replayed
def finish_backward(
    x: Tensors, rule: Rule, options: Options, o: Tensor | None, found: list[Found], do: Tensor, later: Maps
) -> Tensors:
    run, rest = resume(x, rule, options, found.pop())
    output_grad, dv = run.rows(do), rows(like(x.v))
    chain_ranks(run, later, handed := like(run.saved.handed), back=True)
    start = among_zeros(handed, x.sequences, back=True)
    if options.split_size:
        run.chain(rest.maps, run.segments, states(start), starts := run.new_segment_states(), None, back=True)
        start = starts
    return run.totals(differentiate(run, states(start), None, o, output_grad, dv), dv)


def find_maps(run: Stages, transitions: Tensor, do: Rows | None = None) -> tuple[Maps, Found]:
    """The map that other ranks need: the last sequence's or, given dO, the first's. Unsplit, no other is found."""
    n = run.x.sequences - 1 if do is None else 0
    if run.options.split_size:
        maps = run.maps(transitions, do)
        own = Maps(*(y[n : n + 1] for y in compose(run, maps, back=do is not None)))
    else:
        own = maps = run.only(n).maps(transitions, do)
    return own, Found(run.saved, tuple(y.data for y in run.decayed or ()), maps)


def resume(x: Tensors, rule: Rule, options: Options, found: Found) -> tuple[Stages, Found]:
    """The stages alone hold `saved` and `decayed`, so that they can let go of them."""
    run = Stages(x, rule, options, found.saved)
    if found.decayed:
        run.decayed = decayed_rows(*found.decayed)
    return run, found._replace(saved=Saved(), decayed=())


def compose(run: Stages, maps: Maps, back: bool) -> Maps:
    """One map for each sequence. Its segments take a state of zeros to N, and further rows of the identity to M."""
    (_, HV, V, K), side = maps.shifts.shape, maps.transitions.shape[3]
    taller = maps._replace(shifts=F.pad(maps.shifts, (0, 0, 0, side)))
    start = maps.shifts.new_zeros(run.x.sequences, HV, V + side, K)
    start.diagonal(-V, 2, 3).fill_(1)
    run.chain(taller, run.segments, states(start), like(taller.shifts), states(end := like(start)), back)
    transitions = end[:, :, V:, :side]
    return Maps(transitions.mT if back else transitions, end[:, :, :V])


def chain_ranks(run: Stages, maps: Maps, end: Tensor, back: bool) -> None:
    """Fill `end` with what the ranks' maps make of a state of zeros. Each rank is a segment of one token."""
    run.chain(maps, Segments(None, 1, len(maps.shifts), 1), None, like(maps.shifts), states(end), back)
