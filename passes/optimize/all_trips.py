"""Compute a value of a loop's body for all trips at once, after the loop."""

from __future__ import annotations

from collections.abc import Callable

from tritongrad.ir import Loop, Op, Sequenced, Value, build, dims
from tritongrad.ir.ops import ELEMENTWISE, VIEWS

BATCHABLE = ELEMENTWISE | VIEWS | {"concat", "reduce"}


class AllTrips:
    """Builds stacked values in the current block, and collects the `ys` that they need."""

    def __init__(self, loop: Loop, moves: Callable[[Op], bool]) -> None:
        """An op that `moves` is redone on whole stacks; any other has its result stacked."""
        self.loop, self.moves = loop, moves
        self.ys = [y for y in loop.ys if not self._moved(y.item)]
        self._stacks = {item: whole for whole, item in (*self.ys, *loop.xs)}

    def _moved(self, value: Value) -> Op | None:
        op = value.op if value in self.loop.body.defined else None
        return op if op and op.name in BATCHABLE and self.moves(op) else None

    def can_stack(self, value: Value) -> bool:
        """False where the shape differs from trip to trip."""
        return self.loop.body.defined.isdisjoint(dims.symbols(*value.shape))

    def __call__(self, value: Value) -> Value:
        if value not in self._stacks:
            self._stacks[value] = self._build(value)
        return self._stacks[value]

    def _build(self, value: Value) -> Value:
        type = value.type.stacked(self.loop.trips)
        if value.constant is not None:
            return build.constant(value.constant, type)
        if value not in self.loop.body.defined:
            return build.spread(value, type.shape, [0])
        if value is self.loop.index:
            return build.iota(type.shape)
        op = self._moved(value)
        if op is None or not all(map(self.can_stack, op.operands)) or self._has_local_attrs(op):
            self.ys.append(Sequenced(Value(type, f"{value.label}_all"), value))
            return self.ys[-1].whole
        attrs = dict(op.attrs)
        if "axis" in attrs:
            attrs["axis"] += 1
        for key in attrs.keys() & {"axes", "order"}:
            attrs[key] = (0,) * (op.name != "reduce") + tuple(axis + 1 for axis in attrs[key])
        with build.at(op.location):
            return build.one(op.name, [self(x) for x in op.operands], type, **attrs)

    def _has_local_attrs(self, op: Op) -> bool:
        return not self.loop.body.defined.isdisjoint(op.sizes)
