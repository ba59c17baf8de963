"""The gate, the sum within chunks, or both. One program takes a chunk's tokens and a block of all heads' channels."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla.ops.inputs import GateOptions, GateTensors, span_slots
from fla.ops.kernels import configs
from fla.ops.kernels.activations import Gate, activate_gate, gate_of, load_parameters
from fla.ops.kernels.packing import span_tables, zero_tails
from fla.ops.kernels.sums import parameter_grads
from fla.ops.kernels.tiles import Rows, like, load_tile, locate_chunk, rows, store_tile
from fla.runtime.compiler import kernel
from fla.runtime.replay import launch, replayed


@kernel("T")
def gate_kernel(
    g: Rows,
    gate: Gate,
    dy: Rows,
    out: Rows,
    sums: tl.tensor,
    scale: float,
    table: tl.tensor,
    T: int,
    spec: tl.constexpr,
    BD: tl.constexpr,
    CUMSUM: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """Writes the result or, given its gradient dy, g's gradient and the partial sums for A_log and dt_bias."""
    blocks: tl.constexpr = (g.width + BD - 1) // BD
    s, channels = (
        locate_chunk(table, tl.program_id(0) // blocks, T, spec),
        tl.program_id(0) % blocks * BD + tl.arange(0, BD),
    )
    t, d = tl.arange(0, spec.C)[:, None], channels[None, :]
    known = tl.minimum(d, g.width - 1)
    y, by_raw, by_A_log = activate_gate(load_tile(g, s, t, d), load_parameters(gate, known // spec.K, known), spec)
    if dy is not None:
        y = load_tile(dy, s, t, d).to(tl.float32)
    if CUMSUM:
        y = tl.cumsum(tl.where(t < s.length, y, 0.0), 0, reverse=REVERSE) * scale
    if dy is None:
        store_tile(out, s, t, d, y)
    else:
        store_tile(out, s, t, d, y * by_raw)
        if sums is not None:
            at = sums + s.chunk * (2 * g.width) + channels // spec.K * spec.K + channels
            tl.store(at, tl.sum(tl.where(t < s.length, y * by_A_log, 0.0), 0), channels < g.width)
            tl.store(at + spec.K, tl.sum(tl.where(t < s.length, y * by_raw, 0.0), 0), channels < g.width)


def run(x: GateTensors, options: GateOptions, out: Tensor, dy: Tensor | None = None) -> Tensor | None:
    def merged(y: Tensor) -> Any:
        return rows(y.flatten(2).unsqueeze(2))

    (_, T, H, D), size = x.g.shape, options.chunk_size or 32
    slots, block = span_slots(x.g, x.cu_seqlens, size), min(triton.next_power_of_2(H * D), 4096 // size, 512)
    sums = None if dy is None or options.gate == "none" else like(x.g, slots, H, 2, D, dtype=torch.float32)
    launch(
        gate_kernel,
        slots * triton.cdiv(H * D, block),
        merged(x.g),
        gate_of(x, options),
        None if dy is None else merged(dy),
        merged(out),
        sums,
        options.scale,
        span_tables(x.g, x.cu_seqlens, size, T + 1)[0],
        T,
        configs.make_spec(C=size, heads=1, K=D, gate=options.gate),
        BD=block,
        CUMSUM=options.chunk_size > 0,
        REVERSE=options.reverse != (dy is not None),
    )
    zero_tails(x.cu_seqlens, out)
    return sums


@replayed
def gate_forward(x: GateTensors, options: GateOptions) -> Tensor:
    y = like(x.g, dtype=options.dtype)
    run(x, options, y)
    return y


@replayed
def gate_backward(x: GateTensors, options: GateOptions, dy: Tensor) -> tuple[Tensor | None, ...]:
    dg = like(x.g)
    return dg, *parameter_grads(x, run(x, options, dg, dy))
