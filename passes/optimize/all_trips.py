"""Compute a value of a loop's body for all trips at once, outside the loop."""

from __future__ import annotations

from collections.abc import Callable

from tritongrad.ir import Loop, Op, Sequenced, Value, build
from tritongrad.ir.nodes import sizes_of
from tritongrad.ir.ops import CONTROL_FLOW, ELEMENTWISE, VIEWS
from tritongrad.ir.recursion import deep

_BATCHABLE = ELEMENTWISE | VIEWS | {"concat", "reduce", "dot", "gather"}


def is_batchable(op: Op, loop: Loop) -> bool:
    """False too where a size differs from trip to trip."""
    sizes = [*op.sizes, *sizes_of(op.operands)]
    if op.name == "gather":  # an array must not be stacked whole
        table = op.operands[0]
        is_version = table in loop.body.defined and table.made_by("scatter", *CONTROL_FLOW)
        if is_version or any(table is carry.current for carry in loop.carries):
            return False
    return op.name in _BATCHABLE and loop.body.defined.isdisjoint(sizes)


class AllTrips:
    """Builds stacked values in the current block, and collects the `ys` that they need."""

    def __init__(self, loop: Loop, moves: Callable[[Op], bool]) -> None:
        """An op that `moves` is redone on whole stacks; any other has its result stacked."""
        self.loop, self.moves = loop, moves
        self.ys = [y for y in loop.ys if not self._moved(y.item)]
        # A stack that is wanted before the loop cannot be one of the loop's outputs.
        outputs = (y for y in self.ys if self._needs_the_loop(y.item))
        self._stacks = {item: whole for whole, item in (*outputs, *loop.xs)}

    def _needs_the_loop(self, value: Value) -> bool:
        is_known = value.constant is not None or value is self.loop.index
        return value in self.loop.body.defined and not is_known

    def _moved(self, value: Value) -> Op | None:
        op = value.op if value in self.loop.body.defined else None
        return op if op and is_batchable(op, self.loop) and self.moves(op) else None

    @deep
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
        if op is None:
            self.ys.append(Sequenced(Value(type, f"{value.label}_all"), value))
            return self.ys[-1].whole
        with build.at(op.location):
            if op.name == "dot":
                return self._dot(*op.operands)
            if op.name == "gather":
                return self._gather(*op.operands)
            attrs = dict(op.attrs)
            if "axis" in attrs:
                attrs["axis"] += 1
            for key in attrs.keys() & {"axes", "order"}:
                attrs[key] = (0,) * (op.name != "reduce") + tuple(axis + 1 for axis in attrs[key])
            return build.one(op.name, [self(x) for x in op.operands], type, **attrs)

    def _dot(self, a: Value, b: Value) -> Value:
        if b not in self.loop.body.defined:
            return _rows_by(self(a), b)
        if a not in self.loop.body.defined:
            return _swapped(_rows_by(_swapped(self(b)), _swapped(a)))
        return build.dot(self(a), self(b))

    def _gather(self, table: Value, *indices: Value) -> Value:
        stacks = [*map(self, indices)]
        if table not in self.loop.body.defined:
            return build.gather(table, stacks)
        return build.gather(self(table), [build.iota(stacks[0].shape), *stacks])


def _swapped(x: Value) -> Value:
    return build.move_axis(x, x.rank - 2, x.rank - 1)


def _rows_by(stack: Value, weights: Value) -> Value:
    """Beside constant weights, time joins the rows: [T, M, K] becomes [T*M, K]."""
    batch = weights.rank - 2
    if (turned := stack.made_by("transpose")) and turned.attrs["order"] == (1, 0, 2):
        return build.move_axis(_rows_by(turned.operands[0], weights), 0, 1)  # batch first: no copy
    rows = build.move_axis(stack, 0, batch)
    *leading, trips, height, depth = rows.shape
    product = build.dot(build.reshape(rows, (*leading, trips * height, depth)), weights)
    return build.move_axis(build.reshape(product, (*rows.shape[:-1], weights.shape[-1])), batch, 0)
