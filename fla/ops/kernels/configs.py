"""What the kernels are compiled for, and their launch configurations: plain functions of the shape and the card."""

import dataclasses
import functools
from typing import Any

import torch
import triton
import triton.language as tl

from fla.ops.inputs import Options, Tensors
from fla.ops.kernels.tiles import cdiv
from fla.ops.rules import Rule
from fla.runtime.card import KIB, Card

OPERANDS = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
LARGE_SHARED_MEMORY = 200 * KIB  # sm_90 and sm_100 have more
LEVEL_BLOCK = tl.constexpr(64)  # The key channels that share a token's level
RELAY_TOKENS = 2048  # Shorter calls are bound by the host, and not worth compiling gluon/relay.py for.
RELAY_LEAD = 12  # Sixteenths of the chunks. On an H100, 11 and 13 take the same time.
# For each of these kernels that multiplies tiles. Left to itself, ptxas may give one 32 registers and spill the rest.
ALL_REGISTERS = {"maxnreg": 255}
WIDE = tl.constexpr(128)  # The channels in a tile of a wide scan
WIDE_SCAN = {"DEPTH": 2, "LEAD": 0, "num_warps": 8, **ALL_REGISTERS}
ABREAST = 4  # Heads, as in schedule.py. With one, a packed row's backward takes 3 % longer.
RUN_UP_PREPARERS = 4  # Programs for each run-up
WHOLE_LANES = 0.92  # Of the card. Dense lanes that fill so much take a program each, which spares the run-ups.


@dataclasses.dataclass(eq=False)
class Spec:
    """What a kernel is specialised for: its one compile-time argument. No field depends on B or T."""

    C: int  # Tokens in a chunk
    heads: int  # Value heads
    K: int
    V: int = 0
    per_channel: bool = True  # A decay for each key channel, or one for the head
    erase: str = "none"  # As in Rule
    l2norm: bool = False
    gate: str = "none"
    beta_range: int = 0
    softplus: str = "exact"  # Or "close" (relative error 6e-5), or "fast" (4e-4)
    operand: Any = tl.float32  # The dtype in which tiles are multiplied
    precision: str = "tf32"  # How float32 tiles are multiplied
    warpgroups: bool = False  # Whether the card has Hopper's warpgroup products
    fused: bool = False  # Whether this is a fused backward, which has too many products to keep track of

    # These follow from the above. They are fields because Triton's disk cache tells specs apart by their repr.
    delta: bool = dataclasses.field(init=False)  # This and the next are as in Rule.
    simple: bool = dataclasses.field(init=False)
    exact: bool = dataclasses.field(init=False)  # Whether the inputs are float32
    operand_parts: Any = dataclasses.field(init=False)  # How many bfloat16 numbers hold an operand's bits
    whole_key: int = dataclasses.field(init=False)  # A tile of all key channels
    level_blocks: Any = dataclasses.field(init=False)  # The counts are constexprs, for `static_range`.
    padded_key: int = dataclasses.field(init=False)  # The channels in all those blocks
    value_blocks: Any = dataclasses.field(init=False)  # Of as many channels
    value_tile: int = dataclasses.field(init=False)  # The most values that a product of grads.py sums over

    def __post_init__(self) -> None:
        self.delta = self.erase != "none"
        self.simple = not (self.delta or self.per_channel)
        self.exact = self.operand == tl.float32
        self.operand_parts = tl.constexpr(3 if self.exact else 2 if self.operand == tl.float16 else 1)
        self.whole_key = tile(self.K)
        self.level_blocks = tl.constexpr(cdiv(self.K, LEVEL_BLOCK.value))
        self.padded_key = self.level_blocks.value * LEVEL_BLOCK.value
        self.value_blocks = tl.constexpr(cdiv(self.V, LEVEL_BLOCK.value))
        self.value_tile = min(64 if self.exact else 128, tile(self.V))


make_spec = functools.cache(Spec)  # One object for each value, so Triton's cache can compare by identity.


@functools.cache
def as_fused(spec: Spec) -> Spec:
    return dataclasses.replace(spec, fused=True)


def tile(size: int) -> int:
    return max(64, triton.next_power_of_2(size))


def splits_tf32(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"


def spec_of(x: Tensors, rule: Rule, options: Options, recurrent: bool = False, warpgroups: bool = False) -> Spec:
    exact = recurrent or x.q.dtype == torch.float32
    return make_spec(
        C=options.chunk_size,
        heads=x.v.shape[2],
        K=x.k.shape[3],
        V=x.v.shape[3],
        per_channel=rule.per_channel(x.k.shape[3]),
        erase=rule.erase,
        l2norm=rule.l2norm,
        gate=rule.gate,
        beta_range=rule.beta_range,
        softplus="fast" if options.fastmath else "exact" if exact else "close",
        operand=OPERANDS[x.q.dtype],
        precision="tf32x3" if splits_tf32(x.q.dtype) else "tf32",
        warpgroups=warpgroups,
    )


def gluon_prepare_config(spec: Spec, wide: bool) -> dict[str, int]:
    """As many programs on a multiprocessor as can do without spills: four at 128 registers, three at 168, or two."""
    light = spec.warpgroups and spec.K <= 128
    if spec.per_channel:
        return {"maxnreg": 168 if light and spec.operand == tl.bfloat16 else 255, "OPERANDS": not wide}
    return {"maxnreg": 128 if light else 168}


def fused_forward_config(spec: Spec, keeps_states: bool) -> dict[str, int]:
    """With one decay a head, `maxnreg` is the mean over the roles, and a state on its way out takes a tile's room."""
    if spec.per_channel:
        return {"num_warps": 8, **ALL_REGISTERS}
    return {"VALUES": 2 if keeps_states else 3, "num_warps": 4, "maxnreg": 128}


def fused_backward_config(spec: Spec) -> dict[str, int]:
    return {"num_warps": 8, "maxnreg": 255 if spec.per_channel else 168}


def gluon_scan_bytes(per_channel: bool, K: int, depth: int, reads: bool = True) -> int:
    """The shared memory of a scan: the rings of gluon/pipeline.py, and one tile on its way out."""
    slots = max(depth, 1)
    key_tiles = cdiv(K, 64) * (reads * slots + (2 * slots if per_channel else depth + 1))
    return 8 * KIB * (key_tiles + (2 + reads) * slots + 1) + KIB * (slots + 1)


def gluon_scan_config(spec: Spec, card: Card, lanes: int, tokens: int, reads: bool) -> dict[str, int]:
    """For whole sequences of `tokens`, or 0 if they are split. A scan that `reads` needs queries and scores too."""
    depth = next(d for d in (2, 1, 0) if gluon_scan_bytes(spec.per_channel, spec.K, d, reads) < card.shared_memory)
    relay = tokens >= RELAY_TOKENS and 2 * lanes * spec.value_blocks.value <= card.multiprocessors
    return {"DEPTH": depth, "LEAD": RELAY_LEAD if relay else 0, **ALL_REGISTERS}


def scan_config(spec: Spec, card: Card, lanes: int) -> dict[str, int]:
    """For both scans. `lanes` counts the pairs of a segment and a head."""
    if spec.exact:
        rows, warps = 16, 8
    elif card.capability == 90:  # Large blocks read each chunk fewer times, which pays once small ones would queue.
        large = spec.V > 64 and spec.C == 64 and lanes * cdiv(spec.V, 64) > card.multiprocessors
        rows, warps = (128, 8) if large else (64, 4)
    elif spec.whole_key > 128:  # Without Hopper's warpgroup products every warp holds all the rows.
        rows, warps = 32, 8
    else:
        rows, warps = 64 if card.capability == 100 else 32, 4
    key_tiles = 2 if spec.delta != spec.per_channel else 3  # Simple GLA's scores take about as much as a third.
    stage = spec.C * (key_tiles * spec.whole_key + 2 * spec.C + rows) * spec.operand.primitive_bitwidth // 8
    stages = 2 if not spec.exact and 2 * stage + 32 * KIB <= card.shared_memory else 1
    return {"BV": rows, "num_warps": warps, "num_stages": stages, **ALL_REGISTERS}


def step_config(spec: Spec, state_v_first: bool) -> dict[str, int]:
    """Few numbers a thread make one sequence quick. Many need whole lines of memory: 32 values, if those come last."""
    rows, warps = (16, 4) if state_v_first else (32, 2)
    return {"BV": rows, "num_warps": warps * cdiv(spec.whole_key, 128), "num_stages": 1}


def chain_config(spec: Spec, card: Card) -> dict[str, int]:
    stages = 2 if spec.whole_key <= 128 and card.shared_memory >= LARGE_SHARED_MEMORY else 1
    return {"BV": 16, "num_warps": 4, "num_stages": stages, **ALL_REGISTERS}


def grads_config(spec: Spec) -> dict[str, int]:
    return {"BK": 32 if spec.per_channel or spec.exact else 64, "num_warps": 4, **ALL_REGISTERS}
