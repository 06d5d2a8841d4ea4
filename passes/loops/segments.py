"""Nests a scan: an outer loop over segments, and an inner one over the iterations of each.

    scan x in xs: h = f(h, x)       becomes       scan segment in reshape(xs[:96], [12, 8]):
                                                      scan x in segment: h = f(h, x)
                                                  scan x in xs[96:]: h = f(h, x)

This is a tool, not a pass: its callers choose the length of a segment.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tritongrad.ir import Dim, Loop, Size, Value, build
from tritongrad.ir.rewrite import Rewriter

Values = Sequence[Value]
# Emits the loop of one segment, given its results. Returns the values that stand for those.
Finish = Callable[[build.LoopBuilder, Values], Values]


def emit_iteration(loop: Loop, index: Value, state: Values, items: Values) -> tuple[Values, Values]:
    """Emit the body of `loop` once. Returns the next carries, and the items of its ys."""
    results = Rewriter().inline(loop.body, [index, *state, *items])
    return results[: len(state)], results[len(state) :]


def count_segments(trips: Dim, length: int) -> Dim:
    """How many whole segments of this length there are. The host divides a symbolic size."""
    if isinstance(trips, int):
        return trips // length
    return Size.of(build.apply("quot", build.size(trips), length))


def _finish_plainly(segment: build.LoopBuilder, results: Values) -> Values:
    segment.finish()
    return results


def in_segments(
    loop: Loop, count: Dim, length: Dim, finish: Finish = _finish_plainly
) -> list[Value]:
    """Emit a scan as `count` segments of `length`, and one for the rest. Returns its results."""
    covered, carry_count = count * length, len(loop.carries)
    left_over = loop.trips - covered

    def segment(first: Value, trips: Dim, state: Values, xs: Values) -> Values:
        inner = build.LoopBuilder(trips, loop.reverse)
        currents, items = [*map(inner.carry, state)], [*map(inner.scan, xs)]
        with build.block(inner.ops):
            nexts, ys = emit_iteration(loop, first + inner.index, currents, items)
        return finish(inner, [*map(inner.advance, currents, nexts), *map(inner.stack, ys)])

    def whole_segments(state: Values) -> Values:
        outer = build.LoopBuilder(count, loop.reverse)
        currents = [*map(outer.carry, state)]
        heads = [build.narrow(x, 0, 0, covered) for x, _ in loop.xs]
        xs = [outer.scan(build.reshape(x, (count, length, *x.shape[1:]))) for x in heads]
        with build.block(outer.ops):
            results = segment(outer.index * build.size(length), length, currents, xs)
        finals = [*map(outer.advance, currents, results)]
        stacks = [*map(outer.stack, results[carry_count:])]
        outer.finish()
        return [*finals, *(build.reshape(y, (covered, *y.shape[2:])) for y in stacks)]

    def remainder(state: Values) -> Values:
        xs = [build.narrow(x, 0, covered, left_over) for x, _ in loop.xs]
        return segment(build.size(covered), left_over, state, xs)

    parts = [whole_segments] if left_over == 0 else [whole_segments, remainder]
    direction = -1 if loop.reverse else 1
    state: Values = [carry.init for carry in loop.carries]
    stacks = []
    for part in parts[::direction]:
        results = part(state)
        state = results[:carry_count]
        stacks.append(results[carry_count:])
    return [*state, *(build.concat(ys, 0) for ys in zip(*stacks[::direction], strict=True))]
