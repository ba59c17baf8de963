"""Which kernels the chunked ops run, and in what order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fla.ops.inputs import Options, Tensors, new_state, span_slots
from fla.ops.kernels import choice, configs
from fla.ops.kernels.activations import Inputs, gate_of
from fla.ops.kernels.channel_grads import ScoreGrads, channel_grads, score_grads
from fla.ops.kernels.combine import combine
from fla.ops.kernels.grads import InputGrads, Scanned
from fla.ops.kernels.head_grads import head_grads
from fla.ops.kernels.packing import span_tables, zero_tails
from fla.ops.kernels.prepare import Prepared, channel_prepare, head_prepare
from fla.ops.kernels.saved import Saved, new_saved, restore
from fla.ops.kernels.scan import ScanResults, scan, scan_back
from fla.ops.kernels.sums import parameter_grads, sum_parts
from fla.ops.kernels.tiles import Rows, States, aligned, cdiv, contiguous, like, rows, states
from fla.ops.replay import Operands, launch, replay


class Call:
    """One forward or backward call: its inputs as the kernels take them, and a method for each launch."""

    def __init__(self, x: Tensors, options: Options, saved: Saved) -> None:
        self.x, self.options, self.saved, device = x, options, saved, x.q.device
        self.spec = spec = configs.spec_of(x, options)
        self.card = configs.card_of(device)
        self.obstacles = choice.obstacles(device, x.q.dtype, spec.delta, spec.C, spec.K, spec.V)
        self.T, self.slots = x.q.shape[1], span_slots(x.q, x.cu_seqlens, spec.C)
        self.size = options.split_size or self.T + 1
        self.segments = span_slots(x.q, x.cu_seqlens, self.size) if options.split_size else x.sequences
        self.chunk_table, self.segment_table = span_tables(x.q, x.cu_seqlens, spec.C, self.size)
        q, k = self.rows(x.q), self.rows(x.k)
        g = self.rows(x.g) if spec.per_channel else x.g.contiguous()
        self.inputs = Inputs(q, k, self.rows(x.v), g, contiguous(x.beta), gate_of(x, options), options.scale)
        self.prepared = Prepared(q, k, k, *saved[:6])

    def gluon(self, stage: str) -> Any:
        """The Gluon kernels if the stage runs them, and else None. An earlier stage may have switched them off."""
        return None if self.obstacles[stage] or choice.gluon_off else choice.load_hopper()

    def rows(self, x: Tensor) -> Rows:
        """A tensor of the caller's."""
        return rows(x if all(self.obstacles.values()) else aligned(x), self.spec.heads)

    def user_states(self, state: Tensor | None) -> States | None:
        return states(state, self.options.state_v_first)

    def new_keys(self) -> Tensor:
        B, T, HV, _ = self.x.v.shape
        return self.x.k.new_empty((B, T, HV, self.spec.K))

    def new_chunk_states(self) -> Tensor:
        return like(self.x.k, self.slots, self.spec.heads, self.spec.V, self.spec.K)

    def per_chunk(self, kernel: Any, *args: Any, parts: int = 1, **config: int) -> None:
        programs = self.slots * self.spec.heads * parts
        launch(kernel, programs, self.inputs, *args, self.chunk_table, self.T, self.spec, **config)

    def per_segment(self, kernel: Any, *args: Any, extra_rows: int = 0) -> None:
        spec, lanes = self.spec, self.segments * self.spec.heads
        args = self.inputs, self.prepared, *args, self.segment_table, self.T, self.size, spec
        if hopper := self.gluon("scans"):
            with choice.trying_gluon():
                blocks = (spec.V + extra_rows) // hopper.SIDE.value
                return launch(hopper.scan if kernel is scan else hopper.scan_back, lanes * blocks, *args)
        config = configs.scan_config(spec, self.card, lanes)
        launch(kernel, lanes * (cdiv(spec.V, config["BV"]) + cdiv(extra_rows, config["BV"])), *args, **config)

    def prepare(self, scores: bool) -> None:
        spec, constants = self.spec, {"SCORES": scores} if self.spec.per_channel else {}
        if spec.per_channel:
            queries, keys, writes = (rows(self.new_keys()) for _ in range(3))
            self.prepared = Prepared(queries, keys, writes, *self.saved[:6])
        elif not (spec.delta and scores):
            return
        if hopper := self.gluon("prepare"):
            with choice.trying_gluon():
                kernel = hopper.channel_prepare if spec.per_channel else hopper.head_prepare
                return self.per_chunk(kernel, self.prepared, **constants, **configs.gluon_prepare_config(spec))
        kernel = channel_prepare if spec.per_channel else head_prepare
        self.per_chunk(kernel, self.prepared, **constants, **configs.ALL_REGISTERS)

    def combine(self, shifts: Tensor, start: States | None, starts: Tensor, end: States | None, back: bool) -> None:
        N, config = self.x.sequences, configs.combine_config(self.spec, self.card)
        launch(
            combine,
            N * self.spec.heads * cdiv(self.spec.V, config["BV"]),
            self.saved.transitions,
            shifts,
            start,
            starts,
            end,
            contiguous(self.x.cu_seqlens),
            N,
            self.T,
            self.size,
            self.spec,
            BACK=back,
            **config,
        )

    def scan(self, final_state: Tensor | None, o: Tensor, chunk_states: Tensor | None) -> None:
        start, end = self.user_states(self.x.initial_state), self.user_states(final_state)
        if self.options.split_size:
            shifts = like(self.saved.starts)
            maps = ScanResults(states(shifts), transitions=self.saved.transitions)
            self.per_segment(scan, None, maps, extra_rows=self.spec.K if self.spec.delta else 0)
            self.combine(shifts, start, self.saved.starts, end, back=False)
            start, end = states(self.saved.starts), None
        self.per_segment(scan, start, ScanResults(end, rows(o), chunk_states))

    def scan_again(self) -> tuple[Tensor, Rows]:
        """The state entering each chunk, and E."""
        start = states(self.saved.starts) if self.options.split_size else self.user_states(self.x.initial_state)
        chunk_states, errors = self.new_chunk_states(), rows(like(self.x.v)) if self.spec.delta else None
        self.per_segment(scan, start, ScanResults(states=chunk_states, errors=errors))
        return chunk_states, errors or self.inputs.v

    def scan_back(self, do: Rows, final_grad: Tensor | None, initial_grad: Tensor | None, dv: Tensor) -> Tensor:
        """Returns the gradient of the state leaving each chunk."""
        start, end = self.user_states(final_grad), self.user_states(initial_grad)
        if self.options.split_size:
            shifts, starts = like(self.saved.starts), like(self.saved.starts)
            self.per_segment(scan_back, do, None, ScanResults(states(shifts)))
            self.combine(shifts, start, starts, end, back=True)
            start, end = states(starts), None
        state_grads = self.new_chunk_states()
        self.per_segment(scan_back, do, start, ScanResults(end, rows(dv), state_grads))
        return state_grads

    def drop_prepared(self) -> None:
        """Let go of what only the scans read: Qg, Kg, Wd, the scores and the inverse."""
        self.saved = self.saved._replace(scores=None, inverse=None)
        self.prepared = Prepared(self.inputs.q, self.inputs.k, self.inputs.k, *self.saved[:6])

    def score_grads(self, y: Scanned) -> ScoreGrads:
        q, shape, C = self.x.q, (self.slots, self.spec.heads), self.spec.C
        out = ScoreGrads(like(q, *shape, C, C), like(q, *shape, C, C), like(q, *shape, 3, C, dtype=torch.float32))
        self.per_chunk(score_grads, y, out, **configs.ALL_REGISTERS)
        return out

    def new_grads(self, parts: int) -> InputGrads:
        """For a kernel that gives each chunk to `parts` programs."""
        x, spec, sums = self.x, self.spec, None
        dg = like(x.g) if spec.per_channel else new_parts(x.g, parts)
        dbeta = None if x.beta is None else new_parts(x.beta, parts)
        if spec.gate != "none":
            sums = like(x.g, self.slots, spec.heads, 2, dg.shape[3], dtype=torch.float32)
            sums = sums if x.cu_seqlens is None else sums.zero_()  # No program writes an empty slot's.
        dq, dk = rows(self.new_keys()), rows(self.new_keys())
        return InputGrads(dq, dk, rows(dg) if spec.per_channel else dg, dbeta, sums)

    def chunk_grads(self, y: Scanned) -> InputGrads:
        spec, config = self.spec, configs.grads_config(self.spec)
        if hopper := self.gluon("gradients"):
            out = self.new_grads(parts := spec.level_blocks)
            with choice.trying_gluon():
                kernel = hopper.channel_grads if spec.per_channel else hopper.head_grads
                self.per_chunk(kernel, self.prepared, y, out, parts=parts)
                return out
        if spec.per_channel:
            out = self.new_grads(parts := cdiv(spec.K, config["BK"]))
            self.per_chunk(channel_grads, self.prepared, y, self.score_grads(y), out, parts=parts, **config)
        else:
            self.per_chunk(head_grads, self.prepared, y, out := self.new_grads(1), **config)
        return out

    def grads(self, y: Scanned) -> list[Tensor | None]:
        """The gradients of q, k, v, g, beta, A_log and dt_bias."""
        self.drop_prepared()
        x, out = self.x, self.chunk_grads(y)
        grads = out.q.data, out.k.data, y.dv.data, out.g.data if self.spec.per_channel else out.g, out.beta
        zero_tails(x.cu_seqlens, *grads)
        return [*sum_parts(grads, x[:5]), *parameter_grads(x, out.gate)]


def new_parts(x: Tensor, parts: int) -> Tensor:
    """For the gradient of a [B,T,HV,1] tensor, to which `parts` programs each add a part."""
    return like(x) if parts == 1 else like(x, *x.shape[:3], parts, dtype=torch.float32)


def settings_of(x: Tensors, options: Options) -> tuple:
    """All that chooses the kernels, besides the tensors."""
    return options, configs.card_of(x.q.device), choice.gluon_off, configs.splits_tf32(x.q.dtype)


def forward(settings: tuple, operands: Operands) -> Sequence[Tensor | None]:
    x, options = Tensors(*operands), settings[0]
    call = Call(x, options, new_saved(x, options))
    o, final_state = like(x.v), new_state(x, options) if options.output_final_state else None
    chunk_states = call.new_chunk_states().zero_() if options.output_states else None
    call.prepare(scores=True)
    call.scan(final_state, o, chunk_states)
    zero_tails(x.cu_seqlens, o)
    return o, final_state, chunk_states, *call.saved


def backward(settings: tuple, operands: Operands) -> Sequence[Tensor | None]:
    count, options = len(Tensors._fields), settings[0]
    x, (o, do, final_grad) = Tensors(*operands[:count]), operands[count : count + 3]
    call = Call(x, options, restore(operands[count + 3 :]))
    operands.clear()
    output_grad, dv = call.rows(do), like(x.v)
    initial_grad = None if x.initial_state is None else like(x.initial_state)
    call.prepare(scores=False)
    chunk_states, errors = call.scan_again()
    state_grads = call.scan_back(output_grad, final_grad, initial_grad, dv)
    output = call.rows(o) if o is not None and options.l2norm else None
    return [*call.grads(Scanned(output, output_grad, rows(dv), errors, chunk_states, state_grads)), initial_grad]


def chunk_forward(x: Tensors, options: Options) -> tuple[Tensor, Tensor | None, Tensor | None, list[Tensor | None]]:
    """o, the final state, the [slots,HV,V,K] states entering the chunks, and what the backward needs."""
    o, final_state, chunk_states, *saved = replay(forward, settings_of(x, options), list(x))
    return o, final_state, chunk_states, saved


def chunk_backward(
    x: Tensors, options: Options, o: Tensor | None, saved: Operands, do: Tensor, final_grad: Tensor | None
) -> Sequence[Tensor | None]:
    """The gradients of x's first eight fields. It empties `saved`, to free what it can before its largest step."""
    saved[:0] = *x, o, do, final_grad
    return replay(backward, settings_of(x, options), saved)
