"""A loop's backward pass in a fixed number of saved states (Griewank and Walther's Revolve, 2000).

The states are a stack. To reverse trip k, start from the top one, run forward to k, and push states
on the way, at the binomial positions that make the fewest extra steps. The forward pass pushes
the first ones. A `while` does not know its length, so it keeps evenly spaced states in half of
the slots, and doubles their spacing when those are full; backward uses the other half.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tritongrad.ir import Loop, Value, build
from tritongrad.ir.build import apply, equal, select
from tritongrad.ir.derivatives import Request
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import INDEX, compute_dtype, is_differentiable

Values = Sequence[Value]
_NEVER = -1


def run_body(loop: Loop, index: Value, state: Values, items: Values) -> tuple[Values, Values]:
    """One trip of `loop`: its next carries, and its outputs."""
    results = Rewriter().inline(loop.body, [index, *state, *items])
    return results[: len(state)], results[len(state) :]


def _while(
    holds: Callable[[Values], Value], body: Callable[[Values], Values], init: Values
) -> Values:
    loop = build.LoopBuilder(None)
    go, state = loop.carry(holds(init)), [*map(loop.carry, init)]
    with build.block(loop.ops):
        nexts = body(state)
        loop.advance(go, holds(nexts))
    finals = [*map(loop.advance, state, nexts)]
    loop.finish()
    return finals


def _stride(trips: Value, slots: Value) -> Value:
    """How far to run before the next push, to reverse `trips` with `slots`, the current included.

    With r sweeps, c slots reverse C(c + r, c) trips. Find the least r that is enough.
    """

    def one_more_sweep(state: Values) -> Values:
        sweeps, reach, _ = state
        return sweeps + 1, apply("quot", reach * (slots + sweeps + 1), sweeps + 1), reach

    one = build.size(1)
    sweeps, _, fewer = _while(
        lambda s: (s[1] < trips) & (slots > 1), one_more_sweep, [build.size(0), one, one]
    )
    last_part = apply("quot", fewer * slots, apply("max", slots + sweeps - 1, 1))
    return apply("max", apply("min", fewer, trips - last_part), 1)


class _Slots(NamedTuple):
    """The saved states, and the trip that each is the start of. An empty slot has trip -1."""

    trips: Value
    stacks: Values

    @staticmethod
    def of(values: Values) -> _Slots:
        return _Slots(values[0], values[1:])

    @property
    def values(self) -> list[Value]:
        return [self.trips, *self.stacks]

    def each(self, x: Value) -> Value:
        return build.broadcast(x, self.trips.shape, ())

    def first(self, mask: Value) -> Value:
        last = self.each(build.size(mask.shape[0] - 1))
        return build.reduce("min", select(mask, build.iota(mask.shape), last), [0])

    def forgetting(self, mask: Value) -> _Slots:
        return self._replace(trips=select(mask, _NEVER, self.trips))

    def pushing(self, trip: Value, state: Values) -> _Slots:
        slot = self.first(self.trips < 0)
        trips = select(
            equal(build.iota(self.trips.shape), self.each(slot)), self.each(trip), self.trips
        )
        return _Slots(
            trips,
            [build.scatter("set", *pair, [slot]) for pair in zip(self.stacks, state, strict=True)],
        )

    def next_push(self, trip: Value, end: Value) -> Value:
        """When to push again after `trip`, on the way to reversing the trips before `end`."""
        free = build.reduce("sum", build.cast(self.trips < 0, INDEX.dtype), [0])
        return select(free > 0, trip + _stride(end - trip, free + 1), _NEVER)

    def visiting(
        self, trip: Value, due: Value, state: Values, then: Callable[[_Slots], Value]
    ) -> Values:
        """Push `state` if it is due. Returns when the next is, and the slots' values."""

        def push() -> Values:
            slots = self.pushing(trip, state)
            return [then(slots), *slots.values]

        return build.cond(
            equal(trip, due), build.region(push), build.region(lambda: [due, *self.values])
        )


def revolve(loop: Loop, count: int) -> list[Value]:
    """Emit `loop`, with a gradient that keeps `count` states. Returns its carries and ys."""
    results, trips, slots = _forward(loop, count)
    inputs = [*(c.init for c in loop.carries), *(x.whole for x in loop.xs), *loop.body.captures]
    inputs = [x for x in inputs if is_differentiable(x.dtype)]
    outputs = [x for x in results if is_differentiable(x.dtype)]
    if not inputs or not outputs:
        return results
    types = [x.type for x in outputs]
    backward = build.region(
        lambda *params: _backward(loop, trips, slots, params[len(types) :]), types * 2
    )
    marked = iter(build.emit("custom_gradient", [*outputs, *inputs], types, regions=[backward]))
    return [next(marked) if is_differentiable(x.dtype) else x for x in results]


def _mirrored(loop: Loop, position: Value) -> Value:
    """Converts between a trip's index and how many trips come before it."""
    return build.size(loop.trips - 1) - position if loop.reverse else position


def _forward(loop: Loop, count: int) -> tuple[list[Value], Value, _Slots]:
    new = build.LoopBuilder(None if loop.count else loop.trips, loop.reverse)
    state = [new.carry(carry.init) for carry in loop.carries]
    empty = [
        build.constant(_NEVER, INDEX.stacked(count)),
        *(build.zeros(x.type.stacked(count)) for x in state),
    ]
    kept = [new.carry(x, "checkpoints") for x in empty]
    due, spacing = new.carry(build.size(0), "due"), new.carry(build.size(1), "spacing")
    with build.block(new.ops):
        trip, slots = _mirrored(loop, new.index), _Slots.of(kept)
        if loop.count:
            is_full = equal(trip, spacing * ((count + 1) // 2))
            wider = select(is_full, spacing * 2, spacing)
            slots = slots.forgetting(apply("rem", slots.trips, slots.each(wider)) > 0)
            when = select(equal(apply("rem", trip, wider), 0), trip, _NEVER)
            _, *values = slots.visiting(trip, when, state, lambda _: when)
            new.advance(spacing, wider)
        else:
            when, *values = slots.visiting(
                trip, due, state, lambda s: s.next_push(trip, build.size(loop.trips))
            )
            new.advance(due, when)
        nexts, ys = run_body(loop, new.index, state, [new.scan(x.whole) for x in loop.xs])
    results = [*map(new.advance, state, nexts), *map(new.stack, ys)]
    saved = _Slots.of([*map(new.advance, kept, values)])
    new.finish()
    return results, build.size(new.trips), saved


def _backward(loop: Loop, trips: Value, saved: _Slots, cotangents: Values) -> Values:
    def floats(values: Values) -> list[Value]:
        return [x for x in values if is_differentiable(x.dtype)]

    def items(trip: Value) -> Values:
        return [build.gather(x.whole, [_mirrored(loop, trip)]) for x in loop.xs]

    carried, captured = len(floats([c.init for c in loop.carries])), floats(loop.body.captures)
    back = build.LoopBuilder(build.as_dim(trips), not loop.reverse)
    seeds = [*map(back.carry, cotangents[:carried]), *map(back.scan, cotangents[carried:])]
    sums = [back.carry(build.zeros(x.type.with_dtype(compute_dtype(x.dtype)))) for x in captured]
    kept = [back.carry(x, "checkpoints") for x in saved.values]
    with build.block(back.ops):
        target = _mirrored(loop, back.index)
        slots = _Slots.of(kept)
        slots = slots.forgetting(slots.trips > slots.each(target))
        start = build.reduce("max", slots.trips, [0])
        top = slots.first(equal(slots.trips, slots.each(start)))
        restored = [build.gather(stack, [top]) for stack in slots.stacks]
        size = len(restored)

        def advance(values: Values) -> Values:
            trip, due, state, slots = (
                values[0],
                values[1],
                values[2 : 2 + size],
                _Slots.of(values[2 + size :]),
            )
            due, *pushed = slots.visiting(trip, due, state, lambda s: s.next_push(trip, target + 1))
            return [
                trip + 1,
                due,
                *run_body(loop, _mirrored(loop, trip), state, items(trip))[0],
                *pushed,
            ]

        begin = [start, slots.next_push(start, target + 1), *restored, *slots.values]
        _, _, *rest = _while(lambda values: values[0] < target, advance, begin)
        state, xs = rest[:size], items(target)
        nexts, ys = run_body(loop, back.index, state, xs)
        wrt = [*floats(state), *floats(xs), *captured]
        # A carry or an output that nothing uses has zeros for its seed.
        gradients = Request(floats([*nexts, *ys]), seeds, wrt, stops=wrt).emit(masks_zeros=True)
        scanned = len(wrt) - len(captured)
        # The fence keeps these sums in the loop: sunk, they would stack every trip's operands.
        terms = [build.fence(g, "sinking") for g in gradients[scanned:]]
        totals = [
            back.advance(s, s + build.cast(g, s.dtype)) for s, g in zip(sums, terms, strict=True)
        ]
    for current, value in zip(kept, rest[size:], strict=True):
        back.advance(current, value)
    results = [
        *map(back.advance, seeds[:carried], gradients),
        *map(back.stack, gradients[carried:scanned]),
    ]
    back.finish()
    return [
        *results,
        *(build.cast(total, x.dtype) for total, x in zip(totals, captured, strict=True)),
    ]
