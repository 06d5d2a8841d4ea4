"""Checkpoint policies, as loop transforms that come before any derivative is taken.

Capture wraps a loop in `recompute <policy>`. "sqrt" makes it a loop over recomputed segments. A
number of slots gives it the backward pass in `revolve`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from tritongrad.ir import Dim, Function, Loop, Op, Size, Value, build
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.autodiff.revolve import revolve, run_body
from tritongrad.passes.optimize.dead_code import eliminate_dead_code


def apply_checkpoints(function: Function) -> Function:
    # A carry that nothing reads would get zeros from `revolve`, which could meet an infinity.
    return _Checkpointer().function(eliminate_dead_code(function))


def drop_checkpoints(function: Function) -> Function:
    """Forward mode saves nothing, and must see the loop itself, not its backward pass."""
    return _Dropper().function(function)


class _Dropper(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        return self.inline(op.regions[0]) if "policy" in op.attrs else self.copy(op)


class _Checkpointer(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        if "policy" not in op.attrs:
            return self.copy(op)
        body = self.region(op.regions[0])
        loop = next((inner for inner in reversed(body.ops) if isinstance(inner, Loop)), None)
        if loop is None:  # it had no trips
            build.insert(*body.ops)
            return body.results
        position = body.ops.index(loop)
        build.insert(*body.ops[:position])
        if op.attrs["policy"] != "sqrt":
            results = revolve(loop, op.attrs["policy"])
        else:
            results = _while_in_segments(loop) if loop.count else _scan_in_segments(loop)
        rest = Rewriter(dict(zip(loop.results[bool(loop.count) :], results, strict=True)))
        rest.run(body.ops[position + 1 :])
        return rest.values(body.results)


def _recomputed(inner: build.LoopBuilder, results: Sequence[Value]) -> Sequence[Value]:
    """`bounded` keeps a sum over segments from stacking every segment's tapes again."""
    region = build.region(lambda: (inner.finish(), results)[1])
    return build.emit("recompute", [], [x.type for x in results], {"bounded": True}, [region])


def _segment(
    loop: Loop, first: Value, length: Dim, state: Sequence[Value], xs: Sequence[Value]
) -> Sequence[Value]:
    inner = build.LoopBuilder(length, loop.reverse)
    currents, items = [*map(inner.carry, state)], [*map(inner.scan, xs)]
    with build.block(inner.ops):
        nexts, ys = run_body(loop, first + inner.index, currents, items)
    return _recomputed(inner, [*map(inner.advance, currents, nexts), *map(inner.stack, ys)])


def _segments(trips: Dim) -> tuple[Dim, Dim]:
    """How many whole segments, and how long. A length that leaves nothing over saves a kernel."""
    if isinstance(trips, int):
        root = max(math.isqrt(trips), 1)
        even = next((n for n in range(root, 2 * root + 1) if trips % n == 0), root)
        return trips // even, even
    total = build.size(trips)
    root_of_total = build.apply("sqrt", build.cast(total, torch.float64))
    length = build.apply("max", build.cast(root_of_total, torch.int64), 1)
    return Size.of(build.apply("quot", total, length)), Size.of(length)


def _scan_in_segments(loop: Loop) -> list[Value]:
    """T steps become about sqrt(T) segments of sqrt(T) steps, and one for what is left over."""
    count, length = _segments(loop.trips)
    covered, carried = count * length, len(loop.carries)
    rest = loop.trips - covered

    def whole_segments(state: Sequence[Value]) -> Sequence[Value]:
        outer = build.LoopBuilder(count, loop.reverse)
        currents = [*map(outer.carry, state)]
        heads = [build.narrow(x, 0, 0, covered) for x, _ in loop.xs]
        xs = [outer.scan(build.reshape(x, (count, length, *x.shape[1:]))) for x in heads]
        with build.block(outer.ops):
            results = _segment(loop, outer.index * build.size(length), length, currents, xs)
        finals, stacks = (
            [*map(outer.advance, currents, results)],
            [*map(outer.stack, results[carried:])],
        )
        outer.finish()
        return [*finals, *(build.reshape(y, (covered, *y.shape[2:])) for y in stacks)]

    def remainder(state: Sequence[Value]) -> Sequence[Value]:
        xs = [build.narrow(x, 0, covered, rest) for x, _ in loop.xs]
        return _segment(loop, build.size(covered), rest, state, xs)

    parts, direction = [whole_segments, *[remainder] * (rest != 0)], -1 if loop.reverse else 1
    state: Sequence[Value] = [carry.init for carry in loop.carries]
    stacks = []
    for part in parts[::direction]:
        results = part(state)
        state = results[:carried]
        stacks.append(results[carried:])
    return [*state, *(build.concat(ys, 0) for ys in zip(*stacks[::direction], strict=True))]


def _while_in_segments(loop: Loop) -> list[Value]:
    """The length is unknown, so segment j has j + 1 trips: n trips make sqrt(2n) segments."""
    assert not loop.ys
    outer = build.LoopBuilder(None)
    state = [outer.carry(carry.init) for carry in loop.carries]
    with build.block(outer.ops):
        first = build.apply("quot", outer.index * (outer.index + 1), 2)
        inner = build.LoopBuilder(None)
        running, currents = inner.carry(state[0]), [*map(inner.carry, state)]
        with build.block(inner.ops):
            nexts, _ = run_body(loop, first + inner.index, currents, [])
            inner.advance(running, nexts[0] & (inner.index < outer.index))
        results = _recomputed(inner, [*map(inner.advance, currents, nexts)])
    finals = [*map(outer.advance, state, results)]
    outer.finish()
    return finals
