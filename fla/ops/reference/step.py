"""The recurrence, token by token. Autograd can differentiate it."""

import torch
from torch import Tensor

from fla.ops.inputs import Options, Tensors
from fla.ops.reference.activations import Activated
from fla.ops.rules import Rule
from fla.ops.sequences import read_slots, zero_padded


def recurrence(x: Tensors, rule: Rule, options: Options) -> tuple[Tensor, Tensor]:
    a = Activated(x, rule, options, size=1)
    state = a.sort_state(x.initial_state)
    outputs, finished = [a.v[:0]], [state[:0]]
    for tokens, running in a.chunking.steps:
        if running < len(state):
            finished.insert(0, state[running:])
        state = state[:running] * a.g[tokens].mT.exp2()
        error = a.v[tokens] - a.e[tokens] @ state if rule.delta else a.v[tokens]
        state = state + a.w[tokens].mT * error
        outputs.append(a.q[tokens] @ state)
    o = a.chunking.merge(torch.cat(outputs) * options.scale, x.v.dtype)
    return o, a.unsort_state(torch.cat([state, *finished]))


def step(
    x: Tensors, rule: Rule, options: Options, slots: Tensor | None = None, inplace: bool = False
) -> tuple[Tensor, Tensor | None]:
    """o and the final state. With slots, initial_state is a pool that they index."""
    pool = x.initial_state
    o, state = recurrence(x if slots is None else read_slots(x, slots, on_host=True), rule, options)
    final_state = state if options.output_final_state else None
    if slots is not None:
        o, final_state = zero_padded(o, final_state, slots, x.cu_seqlens)
    if not inplace or pool is None:
        return o, final_state
    return o, pool.copy_(state) if slots is None else pool.index_put_((slots[slots >= 0],), state[slots >= 0])
