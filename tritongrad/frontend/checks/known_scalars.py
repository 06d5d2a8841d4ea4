"""Evaluates the integers and bools that depend on no tensor, iteration by iteration, for this call.

    p = 1
    for t in range(1, 30):
        p *= t              this finds that p is 21!, too large for int64, when t is 21

Range analysis (`ir/analysis/ranges.py`) bounds all iterations at once, and so proves what cannot
happen. This module finds what is sure to happen, so that capture can unroll such a loop.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tritongrad.frontend.checks import emit
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir import Loop, Op
from tritongrad.ir.analysis.ranges import Range, Ranges
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import Trait, has_trait

_MOST_ITERATIONS = 2048  # to evaluate, over all loops; more would be too many to unroll anyway


class Execution(NamedTuple):
    """One execution of an op."""

    op: Op
    ranges: Ranges  # of the values at that moment; a known value is a single point
    loops: tuple[Loop, ...]  # the enclosing loops


def executions(ops: Sequence[Op], watched: Collection[Op]) -> Iterator[Execution]:
    """Each execution of the `watched` ops, in the loops whose trip counts are known and small."""
    examples = ((x, active().sizes.example(size)) for x, size in emit.input_sizes().items())
    ranges = Ranges({x: Range(n, n) for x, n in examples}, {})
    return _Evaluator(ops, watched).run(ops, ranges, ())


class _Evaluator:
    def __init__(self, ops: Sequence[Op], watched: Collection[Op]) -> None:
        self.watched, self.iterations_left = watched, _MOST_ITERATIONS
        outer = (op for op in walk(ops) if op.regions)
        self.enclosing = {op for op in outer if any(x in watched for x in walk([op]))}

    def run(
        self, ops: Sequence[Op], ranges: Ranges, loops: tuple[Loop, ...]
    ) -> Iterator[Execution]:
        for op in ops:
            if op in self.watched:
                yield Execution(op, ranges, loops)
            elif op in self.enclosing and isinstance(op, Loop):
                yield from self.loop(op, ranges, (*loops, op))
            elif op in self.enclosing and has_trait(op, Trait.YIELDS):
                test = ranges.of(op.operands[0]) if op.operands else Range(1, 1)
                for outcome, region in zip((1, 0), op.regions, strict=False):
                    if test.low <= outcome <= test.high:
                        yield from self.run(region.ops, ranges, loops)

    def loop(self, loop: Loop, outer: Ranges, loops: tuple[Loop, ...]) -> Iterator[Execution]:
        length = None if loop.count else outer.of_dim(loop.trips)
        if length and not (length.is_point and length.low <= self.iterations_left):
            return
        state = {carry.current: outer.of(carry.init) for carry in loop.carries}
        for iteration in range(length.low if length else _MOST_ITERATIONS):
            go = state[loop.carries[0].current] if loop.count else Range(1, 1)
            if go.high == 0:
                break
            self.iterations_left -= 1
            # out of budget, or the data decides whether to go on
            if self.iterations_left < 0 or go.low == 0:
                return
            index = length.low - 1 - iteration if length and loop.reverse else iteration
            ranges = Ranges(outer.given | state | {loop.index: Range(index, index)}, outer.lengths)
            yield from self.run(loop.body.ops, ranges, loops)
            state = {carry.current: ranges.of(carry.next) for carry in loop.carries}
        outer.given |= {carry.final: state[carry.current] for carry in loop.carries}
