"""One token through a delta-rule layer's convolutions, gates, recurrence and gated norm. A program takes one head.

The states are found through a table of their addresses, so one CUDA graph serves any of them. Reading and writing
them is most of a large batch's work, so a step only reads its state S, and writes a note of its log decay g, its key k
and its error e. With G the sum of all the notes' g, and Gᵢ that of the notes after the i-th, the true state is

    S exp(G) + Σᵢ eᵢ (kᵢ exp(Gᵢ))ᵀ

A step that finds PERIOD notes first adds them to S. This is exact, and saves about a third of the traffic.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.modules.inputs import PERIOD
from fla.modules.kernels.common import activate, gather
from fla.modules.kernels.overlap import address, overlap_config, prefetch, wait
from fla.ops.kernels.activations import Gate, activate_beta, activate_gate, bias_index, inverse_root, load_parameters
from fla.ops.kernels.configs import OPERANDS, make_spec
from fla.ops.kernels.tiles import like
from fla.runtime.card import KIB
from fla.runtime.compiler import kernel
from fla.runtime.replay import launch

NOTES = tl.constexpr(PERIOD)


@triton.jit
def open_window(
    history: tl.tensor, weight: tl.tensor, bias: tl.tensor, channels: tl.tensor, step: tl.tensor, W: tl.constexpr
) -> tuple:
    """Where a convolution's new input goes, that input's weight, and the sum of the bias and the other terms.

    The last W inputs lie in a ring. Step s writes column s % W, which no program of that step reads.
    """
    total = tl.zeros(channels.shape, tl.float32) if bias is None else tl.load(bias + channels).to(tl.float32)
    for tap in tl.static_range(W - 1):
        earlier = tl.load(history + channels * W + (step + 1 + tap) % W)
        total += earlier.to(tl.float32) * tl.load(weight + channels * W + tap).to(tl.float32)
    return history + channels * W + step % W, tl.load(weight + channels * W + W - 1).to(tl.float32), total


@triton.jit
def convolve(x: tl.tensor, windows: "tuple", INDEX: tl.constexpr, inside: tl.tensor, SILU: tl.constexpr) -> tl.tensor:
    y = x.to(tl.float32)
    if len(windows) > 0:
        newest, weight, total = windows[INDEX]
        tl.store(newest, x, inside)
        y = total + y * weight
    return tl.where(inside, activate(y, "silu")[0] if SILU else y, 0.0)


@triton.jit
def load_gate(x: tl.tensor, lane: tl.tensor, d: tl.tensor, K: tl.constexpr, BY_CHANNEL: tl.constexpr) -> tl.tensor:
    """One that is absent is zero."""
    if x is None:
        return tl.zeros([], tl.float32)
    else:
        return (tl.load(x + lane * K + d, d < K, 0.0) if BY_CHANNEL else tl.load(x + lane)).to(tl.float32)


@triton.jit
def state_block(state: tl.tensor, rows: tl.tensor, d: tl.tensor, spec: tl.constexpr) -> tuple:
    return state + rows[:, None] * spec.K + d[None, :], (rows < spec.V)[:, None] & (d < spec.K)[None, :]


@triton.jit
def add_notes(state: tl.tensor, notes: tl.tensor, d: tl.tensor, spec: tl.constexpr, BV: tl.constexpr) -> None:
    SIZE: tl.constexpr = 2 * spec.K + spec.V
    keys, later = (), tl.zeros(d.shape, tl.float32)
    for i in tl.static_range(NOTES):  # The last note first
        note = notes + (NOTES - 1 - i) * SIZE
        keys += (tl.load(note + spec.K + d, d < spec.K, 0.0) * tl.exp(later),)  # type: ignore[assignment]
        later += tl.load(note + d, d < spec.K, 0.0)
    for first in range(0, spec.V, BV):
        rows = first + tl.arange(0, BV)
        at, mask = state_block(state, rows, d, spec)
        S = tl.load(at, mask) * tl.exp(later)[None, :]
        for i in tl.static_range(NOTES):
            S += tl.load(notes + (NOTES - 1 - i) * SIZE + 2 * spec.K + rows, rows < spec.V)[:, None] * keys[i][None, :]
        tl.store(at, S, mask)
    tl.debug_barrier()


@triton.jit
def load_notes(notes: tl.tensor, count: tl.tensor, d: tl.tensor, e: tl.tensor, spec: tl.constexpr) -> tuple:
    """G, and each note's key times exp(Gᵢ), and its error."""
    SIZE: tl.constexpr = 2 * spec.K + spec.V
    i, total, later = tl.arange(0, NOTES)[:, None], 0.0, 0.0
    for j in tl.static_range(NOTES - 1):
        note = notes + j * SIZE
        g = tl.load(note + d, (d < spec.K) & (j < count), 0.0) if spec.per_channel else tl.load(note, j < count, 0.0)
        total, later = total + g, later + tl.where(i < j, g, 0.0)
    keys = tl.load(notes + i * SIZE + spec.K + d[None, :], (i < count) & (d < spec.K)[None, :], 0.0)
    errors = tl.load(notes + i * SIZE + 2 * spec.K + e[None, :], (i < count) & (e < spec.V)[None, :], 0.0)
    return total, keys * tl.exp(later), errors


@kernel()
def mixer_step_kernel(
    tokens: "tuple",
    filters: "tuple",
    biases: "tuple",
    decay: Gate,
    norm: tl.tensor,
    o: tl.tensor,
    scratch: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    steps: tl.tensor,
    eps: float,
    spec: tl.constexpr,
    H: tl.constexpr,
    W: tl.constexpr,
    HISTORY: tl.constexpr,
    SILU: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    BLOCKS: tl.constexpr,
    EARLY: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """`tokens` are q, k, v, g, beta, w and the output's gate. `table` is that of a `fla.layers.slots.States`."""
    HV: tl.constexpr = spec.heads
    K: tl.constexpr = spec.K
    V: tl.constexpr = spec.V
    lane = tl.program_id(0)
    row, head, d, e = lane // HV, lane % HV, tl.arange(0, BK), tl.arange(0, BLOCKS * BV)
    slot, step = tl.load(slots + row), tl.load(steps).to(tl.int32)
    state = address(table, 0, tl.float32) + (slot * HV + head) * (V * K)
    notes = address(table, 1, tl.float32) + (slot * HV + head) * (NOTES * (2 * K + V))
    if slot < 0:
        wait(OVERLAPS)
        tl.store(o + lane * V + e, 0.0, e < V)
        return
    is_full = step > 0 and step % NOTES == 0
    if OVERLAPS and EARLY and K % 4 == 0:
        prefetch(state, (is_full | (BLOCKS > 1)).to(tl.int32), 0, 4 * V * K)
    if is_full:
        add_notes(state, notes, d, spec, BV // 2 if BLOCKS == 1 and BV > 1 else BV)
    if BLOCKS == 1:
        at, mask = state_block(state, e, d, spec)
        S = tl.load(at, mask, 0.0)
    decayed, noted_keys, noted_errors = load_notes(notes, step % NOTES, d, e, spec)

    keys = head // (HV // H) * K + (d if BK == K else tl.minimum(d, K - 1))
    values = head * V + (e if BLOCKS * BV == V else tl.minimum(e, V - 1))
    windows = ()
    if W > 0:
        for i in tl.static_range(3):
            history = address(table, 2 + i, HISTORY) + slot * (W * (HV * V if i == 2 else H * K))
            windows += (open_window(history, filters[i], biases[i], values if i == 2 else keys, step, W),)  # type: ignore[assignment]
    parameters = load_parameters(decay, head, bias_index(head, d, spec) if spec.per_channel else head)
    scales = 1.0 if norm is None else tl.load(norm + e, e < V, 0.0).to(tl.float32)
    wait(OVERLAPS, EARLY)

    q, k = tl.load(tokens[0] + row * (H * K) + keys), tl.load(tokens[1] + row * (H * K) + keys)
    v = tl.load(tokens[2] + row * (HV * V) + values)
    g = load_gate(tokens[3], lane, d, K, spec.per_channel)
    beta = load_gate(tokens[4], lane, d, K, spec.erase == "channel")
    w = 1.0 if tokens[5] is None else tl.load(tokens[5] + row * (HV * V) + values).to(tl.float32)
    gate = 0.0 if tokens[6] is None else tl.load(tokens[6] + row * (HV * V) + values).to(tl.float32)
    q, k = convolve(q, windows, 0, d < K, SILU), convolve(k, windows, 1, d < K, SILU)
    v = convolve(v, windows, 2, e < V, SILU) * w
    if spec.l2norm:
        q_norm, k_norm = tl.split(inverse_root(tl.sum(tl.join(q * q, k * k), 0)))
        q, k = q * q_norm, k * k_norm
    q, g = q * K**-0.5, activate_gate(g, parameters, spec)[0] + tl.zeros([BK], tl.float32)
    beta = activate_beta(beta, spec)[0]
    erases, v = k * beta, v * beta if spec.erase == "beta" else v

    # What the true state, after this token's decay, gives for the erasing key and for the query
    erases, reads, kept = erases * tl.exp(g), q * tl.exp(g), tl.exp(decayed)
    if BLOCKS == 1:
        erased, y = tl.sum(S * (erases * kept)[None, :], 1), tl.sum(S * (reads * kept)[None, :], 1)
    else:
        scratch += lane.to(tl.int64) * 2 * V
        for first in range(0, V, BV):
            rows = first + tl.arange(0, BV)
            at, mask = state_block(state, rows, d, spec)
            block = tl.load(at, mask, 0.0)
            tl.store(scratch + rows, tl.sum(block * (erases * kept)[None, :], 1), rows < V)
            tl.store(scratch + V + rows, tl.sum(block * (reads * kept)[None, :], 1), rows < V)
        tl.debug_barrier()
        erased, y = tl.load(scratch + e, e < V, 0.0), tl.load(scratch + V + e, e < V, 0.0)
    error = v - erased - tl.sum(noted_errors * tl.sum(noted_keys * erases[None, :], 1)[:, None], 0)
    y += tl.sum(noted_errors * tl.sum(noted_keys * reads[None, :], 1)[:, None], 0) + error * tl.sum(k * q)

    note = notes + step % NOTES * (2 * K + V)
    tl.store(note + d, g, d < K)
    tl.store(note + K + d, k, d < K)
    tl.store(note + 2 * K + e, error, e < V)
    if norm is not None:
        y *= tl.rsqrt(tl.sum(y * y) / V + eps) * scales
    if tokens[6] is not None:
        y *= activate(gate, ACTIVATION)[0]
    tl.store(o + lane * V + e, y, e < V)


def config_of(programs: int, K: int, V: int) -> dict[str, int]:
    """A few heads hold their states in registers while they wait. Of many, each is one warp, which needs no barrier."""
    BK, whole = triton.next_power_of_2(K), triton.next_power_of_2(V)
    numbers, warps = (2 * KIB, 1) if programs > 512 else (16 * KIB, 4 if BK * whole <= 16 * KIB else 8)
    BV = max(1, min(whole, numbers // BK))
    return {"BK": BK, "BV": BV, "BLOCKS": whole // BV, "EARLY": warps > 1, "num_warps": warps, "num_stages": 1}


def mixer_step(tokens: tuple, layer: Any, weights: Any, gate: Any, norm: Any, dtype: Any, *where: Tensor) -> Tensor:
    """o `[B, 1, HV * V]`, through any `norm` and `gate`. The rest is from `Slots.place_of`."""
    rule, (H, HV, K, V), rows, filters = layer.rule, layer.heads, len(tokens[0]), weights.convolutions
    parts = tuple(x.weight for x in filters), tuple(x.bias for x in filters)
    decays = (weights.A_log, weights.dt_bias) if rule.gate != "none" else (None, None)
    tokens, parts, decays, scales = gather((*tokens, gate), parts, decays, None if norm is None else norm.weight)
    spec = make_spec(1, HV, K, V, rule.per_channel(K), rule.erase, rule.l2norm, rule.gate, rule.beta_range)
    o, W = like(tokens[2], rows, 1, HV * V), filters[0].weight.shape[-1] if filters else 0
    eps, activation = (0.0, None) if norm is None else (norm.eps, norm.activation)
    config = config_of(rows * HV, K, V) | overlap_config(o)
    inputs = tokens, *parts, Gate(decays[0], decays[1], rule.lower_bound), scales
    scratch = like(o, rows * HV, 2, V, dtype=torch.float32)
    constants = spec, H, W, OPERANDS[dtype], layer.silu or W > 0, activation
    launch(mixer_step_kernel, rows * HV, *inputs, o, scratch, *where, eps, *constants, **config)
    return o
