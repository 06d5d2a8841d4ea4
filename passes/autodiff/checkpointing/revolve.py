"""A loop's backward pass in a fixed number of saved states (Griewank and Walther's Revolve, 2000).

    h = scan 1000 times: h = f(h)

becomes

    h, slots = scan 1000 times: save h in a slot if one is due; h = f(h)
    with the custom gradient
        for t from 999 down to 0:
            h = the latest state in the slots that is not after t
            run forward from there to t, and save states in the free slots on the way
            g = the gradient of one iteration, f(h)

The slots work as a stack. States are saved at the binomial positions that need the fewest extra
iterations. A `while` does not know its trip count, so its forward pass keeps evenly spaced states
in half of the slots, and doubles their spacing whenever those are full. Backward uses the others.

A *position* counts the iterations that have run. It is the index, unless the loop is reversed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tritongrad.ir import Loop, Value, build
from tritongrad.ir.analysis.derivatives import Request
from tritongrad.ir.build import apply, equal, select
from tritongrad.ir.types import INDEX, compute_dtype, is_differentiable
from tritongrad.passes.loops.segments import emit_iteration

Values = Sequence[Value]
_NO_POSITION = -1


def revolve(loop: Loop, slot_count: int) -> list[Value]:
    """Emit `loop`, with a gradient that keeps `slot_count` states. Returns its carries and ys."""
    results, trip_count, slots = _forward(loop, slot_count)
    inits, xs = [carry.init for carry in loop.carries], [x.whole for x in loop.xs]
    inputs, outputs = _floats([*inits, *xs, *loop.body.captures]), _floats(results)
    if not inputs or not outputs:
        return results
    types = [x.type for x in outputs]
    backward = build.region(  # its parameters are the outputs, and then their cotangents
        lambda *params: _backward(loop, trip_count, slots, params[len(types) :]), types * 2
    )
    marked = iter(build.emit("custom_gradient", [*outputs, *inputs], types, regions=[backward]))
    return [next(marked) if is_differentiable(x.dtype) else x for x in results]


def _floats(values: Values) -> list[Value]:
    return [x for x in values if is_differentiable(x.dtype)]


def _mirrored(loop: Loop, x: Value) -> Value:
    """Converts an index to a position, or a position to an index."""
    return build.size(loop.trips - 1) - x if loop.reverse else x


def _emit_while(
    condition: Callable[[Values], Value], body: Callable[[Values], Values], init: Values
) -> Values:
    loop = build.LoopBuilder(None)
    running, state = loop.carry(condition(init)), [*map(loop.carry, init)]
    with build.block(loop.ops):
        nexts = body(state)
        loop.advance(running, condition(nexts))
    finals = [*map(loop.advance, state, nexts)]
    loop.finish()
    return finals


def _distance_to_next_save(iterations: Value, slots: Value) -> Value:
    """How far to run before saving again, in order to reverse this many `iterations`.

    `slots` includes the one that holds the current state. If each iteration may run r times,
    c slots can reverse C(c + r, c) iterations. The emitted loop finds the least r that is enough.
    """

    def one_more_sweep(state: Values) -> Values:
        sweeps, capacity, _ = state
        return sweeps + 1, apply("quot", capacity * (slots + sweeps + 1), sweeps + 1), capacity

    one = build.size(1)
    sweeps, _, with_one_sweep_less = _emit_while(
        lambda state: (state[1] < iterations) & (slots > 1),
        one_more_sweep,
        [build.size(0), one, one],
    )
    last_part = apply("quot", with_one_sweep_less * slots, apply("max", slots + sweeps - 1, 1))
    return apply("max", apply("min", with_one_sweep_less, iterations - last_part), 1)


class _Slots(NamedTuple):
    """The saved states. Its methods emit ops, and return new values."""

    positions: Value  # of the state in each slot, or _NO_POSITION if the slot is free
    states: Values  # for each carry, its value in every slot

    @staticmethod
    def unflatten(values: Values) -> _Slots:
        return _Slots(values[0], values[1:])

    def flatten(self) -> list[Value]:
        return [self.positions, *self.states]

    def for_each_slot(self, x: Value) -> Value:
        return build.broadcast(x, self.positions.shape, ())

    def first_where(self, mask: Value) -> Value:
        last = self.for_each_slot(build.size(mask.shape[0] - 1))
        return build.reduce("min", select(mask, build.iota(mask.shape), last), [0])

    def freed_where(self, mask: Value) -> _Slots:
        return self._replace(positions=select(mask, _NO_POSITION, self.positions))

    def with_saved(self, position: Value, state: Values) -> _Slots:
        slot = self.first_where(self.positions < 0)
        is_slot = equal(build.iota(self.positions.shape), self.for_each_slot(slot))
        positions = select(is_slot, self.for_each_slot(position), self.positions)
        pairs = zip(self.states, state, strict=True)
        return _Slots(positions, [build.scatter("set", old, new, [slot]) for old, new in pairs])

    def next_save(self, position: Value, end: Value) -> Value:
        """Where to save after `position`, in order to reverse the iterations before `end`."""
        free = build.reduce("sum", build.cast(self.positions < 0, INDEX.dtype), [0])
        return select(
            free > 0, position + _distance_to_next_save(end - position, free + 1), _NO_POSITION
        )

    def save_if_due(
        self, position: Value, due: Value, state: Values, next_due: Callable[[_Slots], Value]
    ) -> Values:
        """Save `state` if `position` is `due`. Returns the position due next, then the slots."""

        def save() -> Values:
            slots = self.with_saved(position, state)
            return [next_due(slots), *slots.flatten()]

        is_due = equal(position, due)
        return build.cond(is_due, build.region(save), build.region(lambda: [due, *self.flatten()]))


def _forward(loop: Loop, slot_count: int) -> tuple[list[Value], Value, _Slots]:
    """Emit `loop` so that it fills the slots. Returns its results, its trip count and the slots."""
    new = build.LoopBuilder(None if loop.count else loop.trips, loop.reverse)
    state = [new.carry(carry.init) for carry in loop.carries]
    empty = _Slots(
        build.constant(_NO_POSITION, INDEX.stacked(slot_count)),
        [build.zeros(x.type.stacked(slot_count)) for x in state],
    )
    carried = [new.carry(x, "checkpoints") for x in empty.flatten()]
    due, spacing = new.carry(build.size(0), "due"), new.carry(build.size(1), "spacing")
    with build.block(new.ops):
        position, slots = _mirrored(loop, new.index), _Slots.unflatten(carried)
        if loop.count:
            is_full = equal(position, spacing * ((slot_count + 1) // 2))
            wider = select(is_full, spacing * 2, spacing)
            slots = slots.freed_where(apply("rem", slots.positions, slots.for_each_slot(wider)) > 0)
            when = select(equal(apply("rem", position, wider), 0), position, _NO_POSITION)
            _, *updated = slots.save_if_due(position, when, state, lambda _: when)
            new.advance(spacing, wider)
        else:
            when, *updated = slots.save_if_due(
                position, due, state, lambda s: s.next_save(position, build.size(loop.trips))
            )
            new.advance(due, when)
        nexts, ys = emit_iteration(loop, new.index, state, [new.scan(x.whole) for x in loop.xs])
    results = [*map(new.advance, state, nexts), *map(new.stack, ys)]
    saved = _Slots.unflatten([*map(new.advance, carried, updated)])
    new.finish()
    return results, build.size(new.trips), saved


def _items_at(loop: Loop, position: Value) -> Values:
    return [build.gather(x.whole, [_mirrored(loop, position)]) for x in loop.xs]


def _recompute_state(loop: Loop, slots: _Slots, target: Value) -> tuple[Values, _Slots]:
    """Emit the carries at the position `target`, computed from the latest saved state before it."""
    slots = slots.freed_where(slots.positions > slots.for_each_slot(target))
    start = build.reduce("max", slots.positions, [0])
    latest = slots.first_where(equal(slots.positions, slots.for_each_slot(start)))
    restored = [build.gather(states, [latest]) for states in slots.states]
    count = len(restored)

    def advance(values: Values) -> Values:
        position, due, *rest = values
        state, slots = rest[:count], _Slots.unflatten(rest[count:])
        due, *updated = slots.save_if_due(
            position, due, state, lambda s: s.next_save(position, target + 1)
        )
        following = position + 1
        nexts, _ = emit_iteration(loop, _mirrored(loop, position), state, _items_at(loop, position))
        return [following, due, *nexts, *updated]

    init = [start, slots.next_save(start, target + 1), *restored, *slots.flatten()]
    _, _, *rest = _emit_while(lambda values: values[0] < target, advance, init)
    return rest[:count], _Slots.unflatten(rest[count:])


def _backward(loop: Loop, trip_count: Value, saved: _Slots, cotangents: Values) -> Values:
    """Emit the gradients of the loop's floating carries, xs and captures, in that order."""
    carry_count = len(_floats([carry.init for carry in loop.carries]))
    captured = _floats(loop.body.captures)
    back = build.LoopBuilder(build.as_dim(trip_count), not loop.reverse)
    seeds = [*map(back.carry, cotangents[:carry_count]), *map(back.scan, cotangents[carry_count:])]
    sums = [back.carry(build.zeros(x.type.with_dtype(compute_dtype(x.dtype)))) for x in captured]
    carried = [back.carry(x, "checkpoints") for x in saved.flatten()]
    with build.block(back.ops):
        target = _mirrored(loop, back.index)
        state, slots = _recompute_state(loop, _Slots.unflatten(carried), target)
        items = _items_at(loop, target)
        nexts, ys = emit_iteration(loop, back.index, state, items)
        wrt = [*_floats(state), *_floats(items), *captured]
        # A carry or an output that nothing uses has zeros as its seed, which must make no NaN.
        gradients = Request(_floats([*nexts, *ys]), seeds, wrt, stops=wrt).emit(
            zero_means_unused=True
        )
        first_capture = len(wrt) - len(captured)
        # The barrier keeps these sums in the loop. `sink_sums` would stack all their operands.
        terms = [build.fence(g, "sinking") for g in gradients[first_capture:]]
        totals = [
            back.advance(s, s + build.cast(g, s.dtype)) for s, g in zip(sums, terms, strict=True)
        ]
    for current, value in zip(carried, slots.flatten(), strict=True):
        back.advance(current, value)
    results = [
        *map(back.advance, seeds[:carry_count], gradients),
        *map(back.stack, gradients[carry_count:first_capture]),
    ]
    back.finish()
    return results + [build.cast(total, x.dtype) for total, x in zip(totals, captured, strict=True)]
