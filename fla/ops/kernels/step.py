"""The recurrence, token by token, in one launch. One program takes a block of one head's values through a sequence."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.ops.inputs import Options, Tensors, new_state
from fla.ops.kernels import configs
from fla.ops.kernels.activations import (
    Inputs,
    activate_beta,
    activate_gate,
    bias_index,
    gate_of,
    inverse_root,
    load_parameters,
)
from fla.ops.kernels.packing import CHECKED, sequence_bounds, zero_tail
from fla.ops.kernels.tiles import (
    Rows,
    States,
    cdiv,
    constant,
    contiguous,
    like,
    row_start,
    state_at,
    state_mask,
    states,
)
from fla.ops.rules import Rule
from fla.runtime.compiler import kernel
from fla.runtime.replay import launch, replayed


@triton.jit
def load_token(x: Rows, batch: tl.tensor, head: tl.tensor, token: tl.tensor, d: tl.tensor) -> tl.tensor:
    return tl.load(row_start(x, batch, head, token) + d.to(tl.int64) * x.channel, d < x.width, 0.0).to(tl.float32)


@kernel("pool_size", "N", "T")
def step_kernel(
    x: Inputs,
    o: Rows,
    start: States,
    end: States,
    slots: tl.tensor,
    pool_size: int,
    cu_seqlens: tl.tensor,
    N: int,
    T: int,
    spec: tl.constexpr,
    BV: tl.constexpr,
    INPLACE: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (spec.V + BV - 1) // BV
    lane, values = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BV + tl.arange(0, BV)
    n, head, d = lane // spec.heads, lane % spec.heads, tl.arange(0, spec.whole_key)
    if cu_seqlens is None:
        batch, first, last = n.to(tl.int64), n * 0, T
    else:
        zero_tail(o.data, spec.heads * spec.V, cu_seqlens, N, T)
        batch = n.to(tl.int64) * 0
        first, last = sequence_bounds(cu_seqlens, n, N, T)
    exists = True if cu_seqlens is None else n < N  # With no sequence, a program is still needed to zero the tail.
    slot, used = n, exists
    if slots is not None:
        slot = tl.load(slots + n, exists, -1)
        tl.device_assert(slot < pool_size, "state_indices must be below the number of slots in initial_state")
        used = (slot >= 0) & (slot < pool_size)

    mask = state_mask(values[:, None], d[None, :], spec.V, spec.K)
    state = tl.full([BV, spec.whole_key], 0.0, tl.float32)
    if start is not None:
        state = tl.load(state_at(start, slot, head, values[:, None], d[None, :]), mask & used, 0.0).to(tl.float32)
    for t in range(first, last):
        # Every load comes before the first use of one, so that a token waits for memory only once.
        token = tl.cast(t, tl.int64)
        gate = load_parameters(x.gate, head, bias_index(head, d, spec) if spec.per_channel else head)
        q, k = load_token(x.q, batch, head, token, d), load_token(x.k, batch, head, token, d)
        g = load_token(x.g, batch, head, token, d) if spec.per_channel else tl.load(row_start(x.g, batch, head, token))
        if spec.erase == "channel":
            beta = load_token(x.beta, batch, head, token, d)
        elif spec.delta:
            beta = tl.load(row_start(x.beta, batch, head, token)).to(tl.float32)
        error = load_token(x.v, batch, head, token, values)
        if x.w is not None:
            error *= load_token(x.w, batch, head, token, values)

        if spec.l2norm:
            q_norm, k_norm = tl.split(inverse_root(tl.sum(tl.join(q * q, k * k), 0)))  # The warps meet once for both.
            q, k = q * q_norm, k * k_norm
        decay = tl.exp(activate_gate(g, gate, spec)[0])
        state *= decay[None, :] if spec.per_channel else decay
        if spec.erase == "channel":
            error -= tl.sum(state * (k * beta)[None, :], 1)
        elif spec.delta:
            error = activate_beta(beta, spec)[0] * (error - tl.sum(state * k[None, :], 1))
        state += error[:, None] * k[None, :]
        output = tl.where(used, tl.sum(state * q[None, :], 1) * x.scale, 0.0)
        tl.store(row_start(o, batch, head, token) + values, output, values < spec.V)
    if INPLACE:
        tl.store(state_at(start, slot, head, values[:, None], d[None, :]), state, mask & used)
    elif end is not None:
        state = state if slots is None else tl.where(used, state, 0.0)
        tl.store(state_at(end, n, head, values[:, None], d[None, :]), state, mask & exists)


def any_rows(x: Tensor, heads: int) -> Rows:
    """x as it lies. Strides that no index multiplies are dropped, so that they compile no variant."""
    batch, token, head, channel = (stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True))
    return Rows(x, batch, token, head, channel, constant(x.shape[3]), constant(heads // x.shape[2]))


def fixed_states(x: Tensor | None, v_first: bool) -> States | None:
    """With the strides within a head compiled in. Else addresses would be a fifth of a token's instructions."""
    found = states(x, v_first)
    return found and found._replace(value=constant(found.value), key=constant(found.key))


@replayed
def run(x: Tensors, rule: Rule, options: Options, slots: Tensor | None, inplace: bool) -> tuple[Tensor, Tensor | None]:
    x = x.with_channels()
    spec, N, o = configs.spec_of(x, rule, options, recurrent=True), x.sequences, like(x.v)
    final_state = new_state(x, options) if options.output_final_state and not inplace else None
    q, k, v, g, output = (any_rows(y, spec.heads) for y in (x.q, x.k, x.v, x.g, o))
    beta, w = (None if y is None else any_rows(y, spec.heads) for y in (x.beta, x.w))
    inputs = Inputs(q, k, v, g, beta, gate_of(x, rule), options.scale, w)
    start, end = (fixed_states(state, options.state_v_first) for state in (x.initial_state, final_state))
    checked = {} if slots is None and x.cu_seqlens is None else CHECKED
    config = configs.step_config(spec, options.state_v_first) | checked
    programs = (N if x.cu_seqlens is None else max(N, 1)) * spec.heads * cdiv(spec.V, config["BV"])
    pool = contiguous(slots), 0 if x.initial_state is None else len(x.initial_state)
    sequences = contiguous(x.cu_seqlens), N, x.q.shape[1]
    launch(step_kernel, programs, inputs, output, start, end, *pool, *sequences, spec, INPLACE=inplace, **config)
    return o, final_state


def step(
    x: Tensors, rule: Rule, options: Options, slots: Tensor | None = None, inplace: bool = False
) -> tuple[Tensor, Tensor | None]:
    """o and the final state. With slots, initial_state is a pool that they index."""
    o, final_state = run(x, rule, options, slots, bool(inplace))
    if inplace and x.initial_state is not None:
        torch.autograd.graph.increment_version(x.initial_state)
        return o, x.initial_state
    return o, final_state
