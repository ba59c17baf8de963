"""Divide the scans of a call into equal work for each multiprocessor, whatever their lengths, without the host.

A *lane* is the scan of one segment for one head, and a *step* is one of its chunks, counted in the scan's direction.
The lanes' steps are laid in a line, and each program takes an equal *share* of it. A *run* is what it has of one lane.

A program takes its runs last to first. So a lane that crosses into the next share begins at once, and the next program
finds its state waiting when it comes to the rest. That cannot work for a lane that is longer than a share. Such a lane
is cut into *pieces* of a share each, counted from its end, and a *run-up* first finds the state that enters each.

There are several such lines ABREAST, for as many neighbouring heads. Their programs then read neighbouring memory at
the same time.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fla.ops.kernels.tiles import Span, locate, steps_of
from fla.runtime.compiler import kernel

BLOCK = tl.constexpr(2048)
FIELDS = tl.constexpr(8)  # Numbers in a row of a table
OWN, NOWHERE = tl.constexpr(-1), tl.constexpr(-2)  # In place of an index in `Schedule.states`: the lane's own, or none


class Schedule(NamedTuple):
    runs: Any  # [programs,rows,FIELDS]. Row 0 starts with the count of runs, and the others are as `Run`.
    run_ups: Any  # [programs,FIELDS]: the lane and steps of the piece before one that starts in this share, or zeros
    states: Any  # [2 programs,V,K]: after each program's run-up, and then what each hands over
    ready: Any  # [2 programs,2]: 1 once each half of a state has been written


class Work(NamedTuple):
    """All that a program needs to find its runs."""

    schedule: Any  # None if each program takes one whole lane
    table: Any  # The segments', for packed input
    T: Any
    size: Any
    rows: Any
    last: None = None


class Run(NamedTuple):
    lane: Any
    span: Span
    source: Any  # Where its first state is
    target: Any  # Where its last state goes


@triton.jit
def count_steps(
    table: tl.tensor, lane: tl.tensor, lanes: int, T: int, size: int, spec: tl.constexpr, ENDS: tl.constexpr
) -> tl.tensor:
    """With ENDS, an empty lane takes a step to hand back its state."""
    steps = tl.cdiv(locate(table, tl.minimum(lane, lanes - 1), T, size, spec).length, spec.C)
    return tl.where(lane < lanes, tl.maximum(steps, 1 if ENDS else 0), 0)


@triton.jit
def store_row(row: tl.tensor, numbers: "tuple", mask: tl.tensor) -> None:
    for field in tl.static_range(len(numbers)):
        tl.store(row + field, numbers[field], mask)


@kernel("T", "size", "rows", "lanes")
def divide(
    out: Schedule,
    table: tl.tensor,
    T: int,
    size: int,
    rows: int,
    lanes: int,
    spec: tl.constexpr,
    ENDS: tl.constexpr,
    ABREAST: tl.constexpr,
) -> None:
    """Each program writes the runs of the same program of a fused kernel."""
    program, programs, n = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    total = program * 0
    for segment in range(0, lanes // spec.heads, BLOCK):
        total += tl.sum(count_steps(table, (segment + n) * spec.heads, lanes, T, size, spec, ENDS), 0)
    total *= spec.heads // ABREAST
    share = tl.maximum(tl.cdiv(total, programs // ABREAST), 1)
    left = program // ABREAST * share
    right = tl.minimum(left + share, total)
    runs, run_up = out.runs + program.to(tl.int64) * rows * FIELDS, out.run_ups + program * FIELDS
    tl.store(run_up + tl.arange(0, FIELDS), 0)
    tl.store(out.ready + 2 * program + tl.arange(0, 2), 1)
    tl.store(out.ready + 2 * (programs + program) + tl.arange(0, 2), 0)
    tl.debug_barrier()
    first, passed, count = program % ABREAST, program * 0, program * 0
    while passed < right:
        lane = first + n * ABREAST
        steps = count_steps(table, lane, lanes, T, size, spec, ENDS)
        start = passed + tl.cumsum(steps, 0) - steps
        begin, end = tl.maximum(left - start, 0), tl.minimum(right - start, steps)
        # A share holds at most one cut between pieces. The runs before and after it may each be empty.
        cut = begin + tl.maximum(steps - begin, 0) % share
        is_cut = (cut > 0) & (cut < end)
        middle = tl.where(is_cut, cut, end)
        before = begin < middle
        added = before.to(tl.int32) + is_cut.to(tl.int32)
        row = runs + (count + tl.cumsum(added, 0) - added + 1) * FIELDS
        source = tl.where(begin == 0, OWN, programs + program - ABREAST)
        target = tl.where(end == steps, OWN, tl.where((steps - end) % share == 0, NOWHERE, programs + program))
        store_row(row, (lane, begin, middle, source, tl.where(is_cut, NOWHERE, target)), before)
        store_row(row + before.to(tl.int32) * FIELDS, (lane, cut, end, program + 0 * n, target), is_cut)
        store_row(run_up + 0 * n, (lane, tl.maximum(cut - share, 0), cut), is_cut)
        first, passed, count = first + BLOCK * ABREAST, passed + tl.sum(steps, 0), count + tl.sum(added, 0)
    tl.store(runs, count)


@triton.jit
def first_row(work: Work) -> tl.tensor:
    return work.schedule.runs + tl.program_id(0).to(tl.int64) * work.rows * FIELDS


@triton.jit
def count_runs(work: Work) -> tl.tensor:
    return 1 if work.schedule is None else tl.load(first_row(work))


@triton.jit
def span_at(row: tl.tensor, work: Work, spec: tl.constexpr, BACK: tl.constexpr) -> Span:
    segment = locate(work.table, tl.load(row), work.T, work.size, spec)
    return steps_of(segment, tl.load(row + 1), tl.load(row + 2), spec, BACK)


@triton.jit
def find_run(work: Work, index: tl.tensor, spec: tl.constexpr, BACK: tl.constexpr) -> Run:
    if work.schedule is None:
        lane = tl.program_id(0)
        return Run(lane, locate(work.table, lane, work.T, work.size, spec), lane * 0 + OWN, lane * 0 + OWN)
    else:
        row = first_row(work) + (count_runs(work) - index) * FIELDS
        return Run(tl.load(row), span_at(row, work, spec, BACK), tl.load(row + 3), tl.load(row + 4))


@triton.jit
def count_chunks(work: Work, spec: tl.constexpr) -> tl.tensor:
    """In all of this program's runs."""
    count = tl.program_id(0) * 0
    for index in range(count_runs(work)):
        count += tl.cdiv(find_run(work, index, spec, BACK=False).span.length, spec.C)
    return count
