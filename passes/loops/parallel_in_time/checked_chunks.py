"""Runs an affine recurrence in all chunks of its iterations at once, and checks the outcome.

    for t in range(T):                     A, b = the transition of each chunk        # all at once
        h = a[t] * h + b[t]     becomes    starts = the chain of those transitions    # a short loop
        ys[t] = f(h)                       for each chunk, from its start:            # all at once
                                               the original loop
                                           done = T - T % chunks if all is well else 0
                                           for t in range(done, T):
                                               the original loop

The chain reorders the arithmetic, and may overflow, underflow or cancel where the original would
not. So each chunk must end where the next was started, and be finite throughout. If one does not,
the last loop starts from the beginning, and gives exactly the original's results. It is an ordinary
scan, whose trip count the device decides, so the host waits for nothing.
"""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from tritongrad.ir import Loop, Size, Value, build
from tritongrad.ir.types import PREDICATE
from tritongrad.passes.loops.batch_axis import for_each_item
from tritongrad.passes.loops.parallel_in_time.affine import Recurrence
from tritongrad.passes.loops.parallel_in_time.time_ranges import Timeline
from tritongrad.passes.loops.parallel_in_time.transitions import (
    Boundaries,
    State,
    find_boundaries,
    widened,
)
from tritongrad.tuning import Tuning


class Tag(enum.Enum):
    """Marks the loops that `in_chunks` emits."""

    ALL_CHUNKS = enum.auto()  # its values have the chunks as their first axis
    SERIAL = enum.auto()


def in_chunks(recurrence: Recurrence, chunks: int, tuning: Tuning) -> list[Value]:
    """Emit the loops, and return the original's results. Raises `NotBatchable`, and then has
    emitted nothing."""
    with build.block() as ops:
        results = _emit(recurrence, Timeline(recurrence.loop, chunks), tuning)
    loops = [op for op in ops if isinstance(op, Loop)]
    for loop, tag in zip(loops, itertools.cycle(Tag)):  # the two sorts take turns
        loop.tag = tag
    build.insert(*ops)
    return results


def _emit(recurrence: Recurrence, timeline: Timeline, tuning: Tuning) -> list[Value]:
    loop, state = recurrence.loop, recurrence.state
    boundaries = find_boundaries(recurrence, timeline) if state else Boundaries({}, {}, {}, {})
    run = functools.partial(_run_chunk, recurrence, timeline)
    outcome = iter(for_each_item(run, *boundaries.starts.values(), *timeline.chunk_inputs()))
    ends = {x: next(outcome) for x in loop.carries}
    peaks = {x: next(outcome) for x in recurrence.floats}
    reached = {x: timeline.last(ends[x]) for x in loop.carries}
    reached |= {x: _total(kind, x.init, ends[x]) for x, kind in recurrence.totals.items()}
    sums = (reached[x] for x, kind in recurrence.totals.items() if kind == "sum")
    tests = [
        *_boundary_tests(boundaries, ends, peaks, timeline.chunks, tuning),
        *(_is_finite(x) for x in sums if x.dtype.is_floating_point),
    ]
    rest = _run_rest(timeline, reached, _all(tests))
    stacks = [
        build.one("join", [build.move_axis(chunks, 0, 1), last], y.whole.type, reverse=loop.reverse)
        for y, chunks, last in zip(loop.ys, outcome, rest[len(loop.carries) :], strict=True)
    ]
    return [*rest[: len(loop.carries)], *stacks]


def _run_chunk(recurrence: Recurrence, timeline: Timeline, *arguments: Value) -> Sequence[Value]:
    """Gives the final carries, the greatest size of each element of the state, and the ys."""
    loop, count = recurrence.loop, len(recurrence.loop.carries)
    starts = dict(zip(recurrence.state, arguments, strict=False))
    lowest, *xs = arguments[len(starts) :]

    def step(index: Value, carries: Sequence[Value], items: Sequence[Value]) -> list[Value]:
        results = timeline.body(index, carries[:count], items)
        sizes = (build.apply("abs", results[loop.carries.index(x)]) for x in recurrence.floats)
        peaks = map(functools.partial(build.apply, "max"), carries[count:], sizes)
        return [*results[:count], *peaks, *results[count:]]

    inits = {x: x.init for x in loop.carries} | starts
    inits |= {x: build.zeros(x.init.type) for x, kind in recurrence.totals.items() if kind == "sum"}
    inits |= timeline.known_starts(recurrence.known, lowest)
    first_peaks = [build.apply("abs", starts[x]) for x in recurrence.floats]
    return timeline.scan(step, [*inits.values(), *first_peaks], timeline.length, lowest, xs)


def _total(kind: str, init: Value, parts: Value) -> Value:
    """Each chunk has started a sum at zero, and any other total at `init`."""
    numbers = build.cast(parts, torch.int32) if parts.dtype == torch.bool else widened(parts)
    total = build.reduce(kind, numbers, [0])
    return build.cast(total + widened(init) if kind == "sum" else total, init.dtype)


def _all(tests: Sequence[Value]) -> Value:
    least = (build.reduce("min", build.cast(x, torch.int32), range(x.rank)) > 0 for x in tests)
    return functools.reduce(Value.__and__, least, build.constant(True, PREDICATE))


def _is_finite(x: Value) -> Value:
    return build.apply("abs", x) < math.inf


def _boundary_tests(
    boundaries: Boundaries, ends: State, peaks: State, chunks: int, tuning: Tuning
) -> Iterator[Value]:
    """Each fails at a NaN. A state that cancels may be small by chance, so a mismatch is measured
    against the greatest size that the element had in its chunk."""
    for x in peaks:
        expected = boundaries.ends[x]
        limits = torch.finfo(expected.dtype)
        share = min(tuning.chunk_mismatch_ulps * limits.eps, tuning.max_chunk_mismatch)
        mismatch = build.apply("abs", widened(ends[x]) - widened(expected))
        yield (mismatch <= widened(peaks[x]) * share + limits.tiny) & _is_finite(peaks[x])
        # A state that balances on an unstable point would be thrown off it by mismatches that pass.
        growth = chunks * tuning.max_chunk_amplification
        yield boundaries.amplified[x] * (1 / growth) <= boundaries.largest[x]


def _run_rest(timeline: Timeline, reached: State, is_well: Value) -> list[Value]:
    """The original loop, from the end of the chunks if all is well, and else from its start."""
    loop = timeline.loop
    trips = build.select(is_well, build.size(timeline.remainder), build.size(loop.trips))
    trips.name = "rest"
    length = Size.of(trips)
    lowest = 0 if loop.reverse else loop.trips - length
    inits = [
        build.select(build.broadcast(is_well, x.init.shape, ()), reached[x], x.init)
        for x in loop.carries
    ]
    xs = [build.narrow(x.whole, 0, lowest, length) for x in loop.xs]
    return timeline.scan(timeline.body, inits, length, build.size(lowest), xs)
