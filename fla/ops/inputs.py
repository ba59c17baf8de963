"""The validated arguments that the kernels and the reference both take besides a rule, and what both return."""

import enum
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

LOG2E = 1.4426950408889634
MIN_LOG2_DECAY = -64.0  # A token's decay is floored here, so g may be -inf.
LEVEL_SPAN = 128.0  # The most log2 decay that one product of a row factor and a column factor may span.
MAX_A_LOG = 80.0  # exp(A_log) and the gradients that it scales must stay finite in float32.
MIN_LOWER_BOUND = -6000.0  # So must the gate's slope, which is this times exp(A_log).
NORM_EPS = 1e-6


class Impl(enum.StrEnum):
    """Which implementation runs: the Triton kernels, or plain torch."""

    FUSED = "fused"
    REFERENCE = "reference"


class Tensors(NamedTuple):
    q: Tensor  # [B,T,H,K]
    k: Tensor  # [B,T,H,K]
    v: Tensor  # [B,T,HV,V]
    g: Tensor  # [B,T,HV,K] or [B,T,HV]
    beta: Tensor | None = None  # [B,T,HV] or [B,T,HV,K]
    A_log: Tensor | None = None  # [HV]
    dt_bias: Tensor | None = None  # [HV*K], [HV,K] or [HV]
    initial_state: Tensor | None = None  # [N,HV,K,V] or [N,HV,V,K]
    cu_seqlens: Tensor | None = None  # [N+1]
    cu_seqlens_cpu: Tensor | None = None
    partners: Tensor | None = None  # [ranks], from the `cp_context`
    w: Tensor | None = None  # [B,T,HV,V], which multiplies v

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    def with_channels(self) -> "Tensors":
        """With g and beta as [B,T,HV,D] and dt_bias as [HV,D], so that the stages need not tell the rules apart."""
        g = self.g.unsqueeze(3) if self.g.ndim == 3 else self.g
        beta = self.beta.unsqueeze(3) if self.beta is not None and self.beta.ndim == 3 else self.beta
        dt_bias = None if self.dt_bias is None else self.dt_bias.view(g.shape[2:])
        return self._replace(g=g, beta=beta, dt_bias=dt_bias)

    def shaped_like(self, given: "Tensors") -> "Tensors":
        """Undo `with_channels` for gradients."""
        pairs: Any = zip(self, given, strict=True)
        return Tensors(*(y if y is None or y.ndim == x.ndim else y.view(x.shape) for y, x in pairs))


class Options(NamedTuple):
    impl: str
    scale: float
    state_v_first: bool = False
    output_final_state: bool = False
    output_states: bool = False
    chunk_size: int = 64
    split_size: int = 0
    fastmath: bool = False
    group_name: str = ""  # Of the ranks that share the tokens, if there are several
    fills_saved: bool = True  # If not, no backward will read this call's `Saved`, and parts may stay unwritten.
    saves_states: bool = False  # Whether the forward keeps the state entering each chunk
    saves_all: bool = False  # And all else that the kernels' backward would otherwise find again
    saves_operands: bool = False  # Whether that includes Qg, Kg and Wd, which wide scans never store


class Saved(NamedTuple):
    """What the chunked forward finds and the backward does not find again. `new_saved` gives the kernels' shapes.

    What a call does not use is None. The reference saves only the scores, the inverse and `handed`.
    """

    factors: Any = None  # What turns each token's q, k and k into Qg, Kg and Wd, leaving out any decay per channel
    decay: Any = None  # Over each chunk
    scores: Any = None  # Aqw
    inverse: Any = None  # Y
    norms: Any = None  # 1 / |q| and 1 / |k|
    closed_at: Any = None  # For a decay per channel: each token's last level
    transitions: Any = None  # Those of the segments' maps or, on an unsplit rank, of its last sequence's
    starts: Any = None  # The state entering each segment
    handed: Any = None  # The state in which earlier ranks leave this one's first sequence
    queries: Any = None  # This and the next three are for `saves_all`. Qg, if the rule has a decay per channel
    keys: Any = None  # Kg, if it also erases
    writes: Any = None  # Wd
    errors: Any = None  # E
    states: Any = None  # For `saves_states`


class Results(NamedTuple):
    """Those of the chunked forward."""

    o: Tensor
    final_state: Tensor | None
    states: Tensor | None  # [slots,HV,V,K], entering each chunk
    saved: Saved


class Maps(NamedTuple):
    """A segment of a sequence takes a [V,K] state S to `S M + N`, and its gradient back to `dS M^T + N`."""

    transitions: Tensor  # M: [segments,HV,K,K] or, for a simple rule, the decay [segments,HV,1,1]
    shifts: Tensor  # N: [segments,HV,V,K]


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


def new_handed(x: Tensors, options: Options) -> Tensor | None:
    """An unwritten `Saved.handed`, which is [1,HV,V,K]."""
    if not options.group_name:
        return None
    return x.v.new_empty((1, *x.v.shape[2:], x.k.shape[3]), dtype=working_dtype(x.v))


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


def keeps_compactly(x: Tensors, options: Options) -> bool:
    """Whether `Saved.states` leaves out the first chunk of each packed sequence, whose state is zero.

    No two other chunks start within the same C tokens, so the sequences need no slots of their own.
    """
    from_zero = x.initial_state is None and not (options.split_size or options.group_name)
    return options.saves_states and not options.saves_all and x.cu_seqlens is not None and from_zero


def segment_slots(x: Tensors, options: Options) -> int:
    """A sequence that is not split is one segment."""
    return span_slots(x.q, x.cu_seqlens, options.split_size) if options.split_size else x.sequences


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
