"""Follows the integers and bools that no tensor decides through the trips of this very call.

    p = 1
    for t in range(1, 30): p *= t       shows that p is 21! on the trip with t = 21

`ir/ranges.py` bounds all trips at once, and so shows what cannot happen. This shows what will.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tritongrad.frontend import checks
from tritongrad.frontend.tracer import active
from tritongrad.ir import Loop, Op
from tritongrad.ir.nodes import walk
from tritongrad.ir.ranges import Range, Ranges

_MOST_TRIPS = 2048  # over all loops. More would also be too many to unroll.


class Visit(NamedTuple):
    """One execution of an op."""

    op: Op
    ranges: Ranges  # of the values at that moment
    loops: tuple[Loop, ...]  # around it


def foresee(ops: Sequence[Op], watched: Collection[Op]) -> Iterator[Visit]:
    """The executions of the `watched` ops, as far as the loops' lengths are known and small."""
    examples = ((x, active().sizes.example(size)) for x, size in checks.input_sizes().items())
    ranges = Ranges({x: Range(n, n) for x, n in examples}, {})
    return _Foresight(ops, watched).run(ops, ranges, ())


class _Foresight:
    def __init__(self, ops: Sequence[Op], watched: Collection[Op]) -> None:
        self.watched, self.trips_left = watched, _MOST_TRIPS
        outer = (op for op in walk(ops) if op.regions)
        self.holders = {op for op in outer if any(x in watched for x in walk([op]))}

    def run(self, ops: Sequence[Op], ranges: Ranges, loops: tuple[Loop, ...]) -> Iterator[Visit]:
        for op in ops:
            if op in self.watched:
                yield Visit(op, ranges, loops)
            elif op in self.holders and isinstance(op, Loop):
                yield from self.loop(op, ranges, (*loops, op))
            elif op in self.holders and op.name in ("cond", "recompute"):
                test = ranges.of(op.operands[0]) if op.operands else Range(1, 1)
                for outcome, region in zip((1, 0), op.regions, strict=False):
                    if test.low <= outcome <= test.high:
                        yield from self.run(region.ops, ranges, loops)

    def loop(self, loop: Loop, outer: Ranges, loops: tuple[Loop, ...]) -> Iterator[Visit]:
        length = None if loop.count else outer.of_dim(loop.trips)
        if length and not (length.is_point and length.low <= self.trips_left):
            return
        state = {carry.current: outer.of(carry.init) for carry in loop.carries}
        for trip in range(length.low if length else _MOST_TRIPS):
            go = state[loop.carries[0].current] if loop.count else Range(1, 1)
            if go.high == 0:
                break
            self.trips_left -= 1
            if self.trips_left < 0 or go.low == 0:  # the data decides whether this trip happens
                return
            index = length.low - 1 - trip if length and loop.reverse else trip
            ranges = Ranges(outer.given | state | {loop.index: Range(index, index)}, outer.lengths)
            yield from self.run(loop.body.ops, ranges, loops)
            state = {carry.current: ranges.of(carry.next) for carry in loop.carries}
        outer.given |= {carry.final: state[carry.current] for carry in loop.carries}
