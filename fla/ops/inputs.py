"""The validated arguments that the kernels and the reference both take.

The three rules differ only in these values: g has a decay per channel (KDA) or per head (GDN, GLA), and the delta
rules have a beta where GLA has None.
"""

import enum
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

LOG2E = 1.4426950408889634
MIN_LOG2_DECAY = -64.0  # A token's decay is floored here, so g may be -inf.
LEVEL_SPAN = 128.0  # The most log2 decay that one product of a row factor and a column factor may span.
MAX_A_LOG = 80.0  # exp(A_log) and the gradients that it scales must stay finite in float32.
NORM_EPS = 1e-6


class Impl(enum.StrEnum):
    """Which implementation runs: the Triton kernels, or plain torch."""

    FUSED = "fused"
    REFERENCE = "reference"


class Tensors(NamedTuple):
    q: Tensor  # [B,T,H,K]
    k: Tensor  # [B,T,H,K]
    v: Tensor  # [B,T,HV,V]
    g: Tensor  # [B,T,HV,K] or [B,T,HV,1]
    beta: Tensor | None = None  # [B,T,HV,1]
    A_log: Tensor | None = None  # [HV]
    dt_bias: Tensor | None = None  # [HV,K] or [HV,1]
    initial_state: Tensor | None = None  # [N,HV,K,V] or [N,HV,V,K]
    cu_seqlens: Tensor | None = None  # [N+1]
    cu_seqlens_cpu: Tensor | None = None

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1


class Options(NamedTuple):
    impl: str
    scale: float
    l2norm: bool = False
    gate: str = "none"  # "none", "softplus" or "bounded"
    lower_bound: float = 0.0
    beta_range: int = 0  # beta becomes beta_range * sigmoid(beta); 0 leaves it as it is
    state_v_first: bool = False
    output_final_state: bool = False
    output_states: bool = False
    chunk_size: int = 64
    split_size: int = 0
    fastmath: bool = False


class GateTensors(NamedTuple):
    g: Tensor  # [B,T,H,D]
    A_log: Tensor | None = None  # [H]
    dt_bias: Tensor | None = None  # [H,D]
    cu_seqlens: Tensor | None = None


class GateOptions(NamedTuple):
    impl: str
    dtype: torch.dtype
    gate: str = "none"
    lower_bound: float = 0.0
    chunk_size: int = 0  # 0: no cumsum
    reverse: bool = False
    scale: float = 1.0


def working_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def new_state(x: Tensors, options: Options) -> Tensor:
    """An unwritten state for each sequence, in the caller's layout."""
    K, (HV, V) = x.k.shape[3], x.v.shape[2:]
    shape = (V, K) if options.state_v_first else (K, V)
    return x.v.new_empty((x.sequences, HV, *shape), dtype=working_dtype(x.v))


def values_first(state: Tensor, options: Options) -> Tensor:
    """A [N,HV,V,K] view of a state in the caller's layout."""
    return state if options.state_v_first else state.mT


def span_slots(tokens: Tensor, cu_seqlens: Tensor | None, size: int) -> int:
    """How many slots hold the spans of `size` tokens, counted from each sequence's start.

    The span of packed sequence n that starts at token t has slot `n + t // size`. That needs no offset on the host, and
    leaves at most one slot a sequence empty.
    """
    B, T = tokens.shape[:2]
    return B * ((T + size - 1) // size) if cu_seqlens is None else T // size + cu_seqlens.shape[0] - 1


def read_offsets(cu_seqlens: Tensor, T: int, name: str = "cu_seqlens") -> list[int]:
    """The offsets as checked integers. It waits for the device if they are on one."""
    offsets = cu_seqlens.tolist()
    if offsets[0] != 0:
        raise ValueError(f"{name} must start at 0, got {offsets[0]}")
    for n, (start, end) in enumerate(itertools.pairwise(offsets)):
        if end < start:
            raise ValueError(f"{name} must never decrease, got {start} at index {n} and then {end}")
    if offsets[-1] > T:
        raise ValueError(f"{name} must end at T = {T} or before, got {offsets[-1]}")
    return offsets
