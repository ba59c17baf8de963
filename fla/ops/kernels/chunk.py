"""The chunked op: the order of its stages, and what the forward saves for the backward."""

from typing import Any

import torch
from torch import Tensor

from fla.ops.inputs import (
    Options,
    Results,
    Saved,
    Tensors,
    keeps_compactly,
    new_handed,
    new_state,
    segment_slots,
    span_slots,
)
from fla.ops.kernels import configs, fused
from fla.ops.kernels.grads import InputGrads
from fla.ops.kernels.packing import zero_tails
from fla.ops.kernels.stages import Stages
from fla.ops.kernels.tiles import Rows, States, contiguous, like, rows, states
from fla.ops.rules import Rule
from fla.runtime.replay import replayed


def new_saved(x: Tensors, rule: Rule, options: Options) -> Saved:
    """Also the op's fake, so sizes may be symbolic."""
    (_, _, HV, V), K, C = x.v.shape, int(x.k.shape[3]), int(options.chunk_size)
    delta, per_channel, simple = rule.delta, rule.per_channel(K), rule.simple(K)
    new, exact = x.q.new_empty, torch.float32
    spec, slots = configs.make_spec(C, 0, K), span_slots(x.q, x.cu_seqlens, C)
    kept = span_slots(x.q, None, C) if keeps_compactly(x, options) else slots
    transitions = starts = None
    side = 1 if simple else K
    if options.split_size:
        segments = segment_slots(x, options)
        transitions, starts = new((segments, HV, side, side), dtype=exact), new((segments, HV, V, K), dtype=exact)
        if x.cu_seqlens is not None:
            starts.zero_()  # Empty slots stay zero.
    elif options.group_name:
        transitions = new((1, HV, side, side), dtype=exact)
    saved = Saved(
        factors=new((slots, HV, 3, C), dtype=exact) if rule.erase == "beta" else None,
        decay=None if simple else new((slots, HV, spec.padded_key if per_channel else 1), dtype=exact),
        scores=None if simple else new((slots, HV, C, C)),
        inverse=new((slots, HV, C, C)) if delta else None,
        norms=new((slots, HV, 2, C), dtype=exact) if rule.l2norm else None,
        closed_at=new((slots, HV, spec.level_blocks.value, C), dtype=torch.int8) if per_channel else None,
        transitions=transitions,
        starts=starts,
        handed=new_handed(x, options),
        states=new((kept, HV, V, K)) if options.saves_states else None,
    )
    if not options.saves_all:
        return saved
    keys, stored = (*x.v.shape[:3], K), per_channel and options.saves_operands
    return saved._replace(
        queries=new(keys) if stored else None,
        keys=new(keys) if stored and delta else None,
        writes=new(keys) if stored else None,
        errors=new(x.v.shape) if delta else None,
    )


def restore(saved: Saved) -> Saved:
    """Autograd's hooks may hand the tensors back in another layout, or at any address."""
    return Saved(*(x.clone() if x is not None and x.data_ptr() % 16 else x for x in map(contiguous, saved)))


@replayed
def chunk_forward(x: Tensors, rule: Rule, options: Options) -> Results:
    saved = new_saved(x, rule, options)
    run = Stages(x, rule, options, saved)
    o, final_state = like(x.v), new_state(x, options) if options.output_final_state else None
    chunk_states = run.new_chunk_states().zero_() if options.output_states else None
    start = states(x.initial_state, options.state_v_first)
    out = run.forward_results(states(final_state, options.state_v_first), o, chunk_states)

    if not fused.forward(run, start, out):
        run.prepare(scores=True)
        if options.split_size:
            run.chain(run.maps(saved.transitions), run.segments, start, saved.starts, out.end, back=False)
            start, out = states(saved.starts), out._replace(end=None)
        run.scan(start, out)
    zero_tails(x.cu_seqlens, o)
    return Results(o, final_state, chunk_states, saved)


@replayed
def chunk_backward(
    x: Tensors, rule: Rule, options: Options, o: Tensor | None, saved: list[Saved], do: Any, dfinal: Tensor | None
) -> Tensors:
    """The gradients of x. `saved` is handed over in a list, so that the largest stage can reuse its memory."""
    do = torch.zeros_like(x.v) if do is None else do
    run = Stages(x, rule, options, restore(saved.pop()))
    output_grad, dv = run.rows(do), rows(like(x.v))
    dinitial = None if x.initial_state is None else like(x.initial_state)

    start, end = states(dfinal, options.state_v_first), states(dinitial, options.state_v_first)
    run.recall()
    if options.split_size:
        starts = run.new_segment_states()
        run.chain(run.maps(run.saved.transitions, output_grad), run.segments, start, starts, end, back=True)
        start, end = states(starts), None
    return run.totals(differentiate(run, start, end, o, output_grad, dv), dv)._replace(initial_state=dinitial)


def differentiate(
    run: Stages, start: States | None, end: States | None, o: Tensor | None, do: Rows, dv: Rows
) -> InputGrads:
    """After `recall`: take the states' gradients from `start` to `end`, and find all others."""
    if (parts := fused.backward(run, start, end, do, dv)) is not None:
        return parts
    run.recall()  # The stages need E too, if they stand in for a fused kernel that has failed to compile.
    return run.scan_gradients(start, end, o, do, dv)
