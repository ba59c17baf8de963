"""The chunked op, from its stages. It never splits a sequence, which would only cost it time."""

import torch
from torch import Tensor

from fla.ops.inputs import Options, Results, Saved, Tensors, span_slots
from fla.ops.reference import stages
from fla.ops.reference.activations import Activated
from fla.ops.rules import Rule


def chunk_forward(x: Tensors, rule: Rule, options: Options) -> Results:
    a = Activated(x, rule, options, options.chunk_size)
    return forward_from(a, stages.prepare(a), x.initial_state)


def forward_from(a: Activated, p: stages.Prepared, start: Tensor | None) -> Results:
    x, options, state = a.given, a.options, a.sort_state(start)
    states, errors = stages.scan(a, p, a.v, state)
    o = a.chunking.merge(stages.dot(p.queries, states) + stages.dot(p.scores, errors), x.v.dtype)  # O = Qg S + Aqw E
    by_slot = None
    if options.output_states:
        slots = span_slots(x.q, x.cu_seqlens, options.chunk_size)
        by_slot = x.k.new_zeros(slots, *states.mT.shape[1:]).index_copy_(0, a.chunking.slots, states.mT.to(x.k.dtype))
    final_state = a.unsort_state(state) if options.output_final_state else None
    return Results(o, final_state, by_slot, Saved(scores=p.scores, inverse=p.inverse))


def chunk_backward(
    x: Tensors, rule: Rule, options: Options, o: None, saved: list[Saved], do: Tensor | None, dfinal: Tensor | None
) -> Tensors:
    """The gradients of x. What `saved` lacks is found again; o is for the kernels."""
    a = Activated(x, rule, options, options.chunk_size)
    return backward_from(a, stages.prepare(a, saved.pop()), x.initial_state, do, dfinal)


def backward_from(
    a: Activated, p: stages.Prepared, start: Tensor | None, do: Tensor | None, dfinal: Tensor | None
) -> Tensors:
    x = a.given
    do = a.split(torch.zeros_like(x.v) if do is None else do)
    states, errors = stages.scan(a, p, a.v, a.sort_state(start))
    state_grads, dv = stages.scan_back(a, p, do, dstate := a.sort_state(dfinal))
    dinitial = None if x.initial_state is None else a.unsort_state(dstate).to(x.initial_state.dtype)
    return stages.gradients(a, p, states, state_grads, errors, do, dv)._replace(initial_state=dinitial)
