"""The stages of a chunked call, each with its launch. `fla.ops.reference.stages` has them in torch."""

import copy
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.fusing import REACH
from fla.ops.inputs import Maps, Options, Saved, Tensors, keeps_compactly, segment_slots, span_slots
from fla.ops.kernels import configs
from fla.ops.kernels.activations import Inputs, gate_of
from fla.ops.kernels.channel_grads import ScoreGrads
from fla.ops.kernels.grads import InputGrads, Scanned
from fla.ops.kernels.packing import span_tables, zero_tails
from fla.ops.kernels.plan import plan_call, trying_gluon
from fla.ops.kernels.prepare import Prepared
from fla.ops.kernels.scan import ScanResults
from fla.ops.kernels.sums import parameter_grads, sum_parts
from fla.ops.kernels.tiles import Rows, States, aligned, cdiv, constant, contiguous, like, rows, states
from fla.ops.rules import Rule
from fla.runtime.replay import launch

Decayed = tuple[Rows, Rows, Rows]
DONE_WITH = ("scores", "inverse", "queries", "keys", "writes", "states", "errors")


class Segments(NamedTuple):
    """N sequences, dense of T tokens each or packed in T, cut into segments of `size` tokens."""

    cu_seqlens: Tensor | None
    N: int
    T: int
    size: int


class Stages:
    """One forward or backward call. A stage whose Gluon kernel fails to compile plans anew, and runs again."""

    def __init__(self, x: Tensors, rule: Rule, options: Options, saved: Saved) -> None:
        self.given, self.rule, self.options, self.saved = x, rule, options, saved
        self.x = x = x.with_channels()
        self.plan = plan_call(x, rule, options)
        self.spec = spec = self.plan.spec
        self.T, self.slots = x.q.shape[1], span_slots(x.q, x.cu_seqlens, spec.C)
        self.segments = Segments(x.cu_seqlens, x.sequences, self.T, options.split_size or self.T + 1)
        self.compact = constant(keeps_compactly(x, options))
        self.segment_slots = segment_slots(x, options)
        self.chunk_table, self.segment_table = span_tables(x.q, x.cu_seqlens, spec.C, self.segments.size)
        q, k = self.rows(x.q), self.rows(x.k)
        g = self.rows(x.g) if spec.per_channel else x.g.contiguous()
        beta = self.rows(x.beta) if x.beta is not None and spec.erase == "channel" else contiguous(x.beta)
        v = self.rows(x.v if x.w is None else torch.mul(x.v, x.w, out=like(x.v)))
        self.inputs = Inputs(q, k, v, g, beta, gate_of(x, rule), options.scale)
        # Qg, Kg and Wd, once they are stored
        self.decayed = None if saved.queries is None else decayed_rows(saved.queries, saved.keys, saved.writes)

    def rows(self, x: Tensor) -> Rows:
        """A tensor of the caller's."""
        x = within_reach(x) if "fused" in self.plan.gluon else x
        return rows(aligned(x) if self.plan.gluon else x, self.spec.heads)

    def new_keys(self) -> Rows:
        return rows(like(self.x.k, *self.x.v.shape[:3], self.spec.K))

    def new_chunk_states(self) -> Tensor:
        return like(self.x.k, self.slots, self.spec.heads, self.spec.V, self.spec.K)

    def new_segment_states(self) -> Tensor:
        shape = self.segment_slots, self.spec.heads, self.spec.V, self.spec.K
        return like(self.x.k, *shape, dtype=torch.float32)

    def new_decayed(self) -> Decayed:
        queries, writes = self.new_keys().data, self.new_keys().data
        return decayed_rows(queries, self.new_keys().data if self.spec.delta else None, writes)

    def prepared(self, decayed: Decayed | None = None) -> Prepared:
        x, s = self.inputs, self.saved
        operands = decayed or self.decayed or (x.q, x.k, x.k)
        return Prepared(*operands, s.factors, s.decay, s.scores, s.inverse, s.norms, s.closed_at)

    def trying(self, stage: str) -> AbstractContextManager:
        return trying_gluon(*self.plan.gluon & {stage})

    def plan_again(self) -> "Stages":
        self.plan = plan_call(self.x, self.rule, self.options)
        return self

    def only(self, n: int) -> "Stages":
        """These stages with scans that take only sequence n, of packed input that is not split."""
        self.store_operands()
        one = copy.copy(self)
        table: Any = self.segment_table
        one.segment_table, one.segment_slots = table[n : n + 1].clone(), 1  # A copy starts on a 16-byte boundary.
        return one

    @property
    def lacks_operands(self) -> bool:
        return self.spec.per_channel and not self.plan.wide and self.decayed is None

    def store_operands(self) -> None:
        """Qg, Kg and Wd, if the scans read them from memory and they are not there yet."""
        if self.lacks_operands:
            self.prepare(scores=False)

    def prepare(self, scores: bool) -> None:
        """Qg, Kg and Wd and, with `scores`, all else that a chunk can work out without the state."""
        spec, stage = self.spec, self.plan.prepare
        if stage is None:
            return
        if self.lacks_operands:
            self.decayed = self.new_decayed()
        config = stage.config | {"SCORES": scores} if spec.per_channel else stage.config
        args = self.inputs, self.prepared(), self.chunk_table, self.T, spec
        with self.trying("prepare"):
            return launch(stage.kernel, self.slots * spec.heads, *args, **config)
        self.plan_again().prepare(scores)

    def scan(self, start: States | None, out: ScanResults, do: Rows | None = None) -> None:
        """Carry each segment's state from `start` through its chunks or, given dO, the state's gradient back."""
        self.store_operands()
        spec, plan = self.spec, self.plan
        stage = plan.scan_back if do is not None else plan.scan_states if out.tokens is None else plan.scan
        identity = 0 if spec.simple or out.transitions is None else spec.K  # Further rows of the state
        blocks = cdiv(spec.V, stage.width) + cdiv(identity, stage.width)
        args = *(() if do is None else (do,)), start, out, self.segment_table, self.T, self.segments.size, spec
        with self.trying("scans"):
            programs = self.segment_slots * spec.heads * blocks * (2 if stage.config.get("LEAD") else 1)
            return launch(stage.kernel, programs, self.inputs, self.prepared(), *args, **stage.config)
        self.plan_again().scan(start, out, do)

    def forward_results(self, end: States | None, o: Tensor, chunk_states: Tensor | None) -> ScanResults:
        """With what `recall` is to find in `saved`."""
        saved = self.saved if self.options.fills_saved else Saved()
        errors = None if saved.errors is None else rows(saved.errors)
        return ScanResults(
            end, rows(o), chunk_states if saved.states is None else saved.states, errors, compact=self.compact
        )

    def first_states(self) -> States | None:
        """Those that the forward's scans began with."""
        if self.options.split_size:
            return states(self.saved.starts)
        if self.options.group_name:
            return states(among_zeros(self.saved.handed, self.x.sequences, back=False))
        return states(self.x.initial_state, self.options.state_v_first)

    def recall(self) -> None:
        """The backward's first stage: find what the forward has not kept, of each chunk's state and E."""
        saved, needs_errors = self.saved, self.spec.delta and self.plan.fused_backward is None
        if saved.states is None or (needs_errors and saved.errors is None):
            found = ScanResults(states=self.new_chunk_states(), errors=rows(like(self.x.v)) if needs_errors else None)
            self.scan(self.first_states(), found)
            self.saved = saved._replace(states=found.states, errors=found.errors.data if needs_errors else None)

    def maps(self, transitions: Tensor, do: Rows | None = None) -> Maps:
        """What each segment does to the state that enters it. That fills `transitions`.

        Given dO, what it does to the gradient of the state that leaves it, which has the same transitions.
        """
        shifts = self.new_segment_states()
        self.scan(None, ScanResults(states(shifts), transitions=transitions if do is None else None), do)
        return Maps(transitions, shifts)

    def chain(
        self, maps: Maps, segments: Segments, start: States | None, starts: Tensor, end: States | None, back: bool
    ) -> None:
        """Take each sequence's state, or `back` its gradient, through its segments' maps, which may be any calls'.

        Fills `starts` with what each segment's scan starts from, and `end` with what is left after the sequence.
        """
        spec, stage, (cu_seqlens, N, T, size) = self.spec, self.plan.chain, segments
        if (V := maps.shifts.shape[2]) != spec.V:  # A state may have any number of rows.
            spec = configs.make_spec(spec.C, spec.heads, spec.K, V, spec.per_channel, spec.erase)
        args = maps.transitions, maps.shifts, start, starts, end, contiguous(cu_seqlens), N, T, size, spec
        launch(stage.kernel, N * spec.heads * cdiv(spec.V, stage.width), *args, BACK=back, **stage.config)

    def score_grads(self, y: Scanned) -> ScoreGrads:
        q, shape, C, stage = self.x.q, (self.slots, self.spec.heads), self.spec.C, self.plan.score_grads
        out = ScoreGrads(like(q, *shape, C, C), like(q, *shape, C, C), like(q, *shape, 3, C, dtype=torch.float32))
        args = self.inputs, y, out, self.chunk_table, self.T, self.spec
        launch(stage.kernel, self.slots * self.spec.heads, *args, **stage.config)
        return out

    def new_grads(self, parts: int) -> InputGrads:
        """For kernels that give each chunk to `parts` programs, which leave parts of some gradients."""
        x, spec, sums = self.x, self.spec, None
        dg = like(x.g) if spec.per_channel else new_parts(x.g, parts)
        dbeta = None if x.beta is None else rows(like(x.beta)) if spec.erase == "channel" else new_parts(x.beta, parts)
        if spec.gate != "none":
            sums = like(x.g, self.slots, spec.heads, 2, dg.shape[3], dtype=torch.float32)
            sums = sums if x.cu_seqlens is None else sums.zero_()  # No program writes an empty slot's.
        return InputGrads(self.new_keys(), self.new_keys(), rows(dg) if spec.per_channel else dg, dbeta, sums)

    def chunk_grads(self, y: Scanned) -> InputGrads:
        spec, stage = self.spec, self.plan.gradients
        out = self.new_grads(parts := cdiv(spec.K, stage.width))
        scores = [self.score_grads(y)] if self.plan.score_grads else []
        args = self.inputs, self.prepared(), y, *scores, out, self.chunk_table, self.T, spec
        with self.trying("gradients"):
            launch(stage.kernel, self.slots * spec.heads * parts, *args, **stage.config)
            return out
        return self.plan_again().chunk_grads(y)

    def scan_gradients(
        self, start: States | None, end: States | None, o: Tensor | None, do: Rows, dv: Rows
    ) -> InputGrads:
        """Scan back, and then find each chunk's gradients."""
        state_grads = self.new_chunk_states()
        self.scan(start, ScanResults(end, dv, state_grads), do)
        written = rows(self.saved.errors) if self.spec.delta else self.inputs.v
        scanned = Scanned(None if o is None else self.rows(o), do, dv, written, self.saved.states, state_grads)
        self.let_go()
        return self.chunk_grads(scanned)

    def let_go(self) -> None:
        """Of what is large, so that later stages can reuse its memory."""
        self.decayed = None
        self.saved = self.saved._replace(**dict.fromkeys(DONE_WITH))

    def totals(self, out: InputGrads, dv: Rows) -> Tensors:
        """The gradients of all inputs but the initial state."""
        self.let_go()
        x, dw = self.x, None
        if x.w is not None:
            dw = torch.mul(dv.data.to(torch.promote_types(x.v.dtype, x.w.dtype)), x.v, out=like(x.w))
            dv.data.mul_(x.w)
        grads: Any = [y.data if isinstance(y, Rows) else y for y in (out.q, out.k, dv, out.g, out.beta)]
        zero_tails(x.cu_seqlens, *grads, dw)
        totals = sum_parts(grads, (x.q, x.k, x.v, x.g, x.beta))
        return Tensors(*totals, *parameter_grads(x, out.gate))._replace(w=dw).shaped_like(self.given)


def among_zeros(state: Tensor, N: int, back: bool) -> Tensor:
    """States for N sequences: this one for the first or, `back`, the last, and zeros for the others."""
    return state if N == 1 else F.pad(state, (0,) * 6 + ((N - 1, 0) if back else (0, N - 1)))


def within_reach(x: Tensor) -> Tensor:
    """x, or else a copy, that the copy engine can be told about."""
    span = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x if span < REACH and x.stride(1) >= x.shape[3] else x.contiguous()


def decayed_rows(queries: Tensor, keys: Tensor | None, writes: Tensor) -> Decayed:
    """GLA has no Kg."""
    return rows(queries), rows(writes if keys is None else keys), rows(writes)


def new_parts(x: Tensor, parts: int) -> Tensor:
    """For the gradient of a [B,T,HV,1] tensor, to which `parts` programs each add a part."""
    return like(x) if parts == 1 else like(x, *x.shape[:3], parts, dtype=torch.float32)
