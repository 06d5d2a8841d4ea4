"""Compute a value of a loop's body for all iterations at once, outside the loop, as `vmap` would.

    scan x in xs: y = tanh(x @ w)        becomes        ys = tanh(xs @ w)

The *stack* of a value holds that value for every iteration, along a new first axis. `fission` and
`sink_sums` decide which ops leave a loop, and ask a `Batcher` for the stacks that they need.
"""

from __future__ import annotations

from collections.abc import Callable

from tritongrad.ir import Loop, Op, Sequenced, Value, build
from tritongrad.ir.nodes import sizes_of
from tritongrad.ir.ops import DEFINITIONS, Trait, batched_attributes, names_with, producer_with
from tritongrad.ir.recursion import deep


def is_batchable(op: Op, loop: Loop) -> bool:
    """Whether `op`, in the body of `loop`, can be computed on stacks."""
    if BATCHING_RULES[op.name] is None:
        return False
    if op.name == "gather" and _may_be_updated_in_place(op.operands[0], loop):
        return False  # its stack would hold a copy of the whole table for each iteration
    if op.name == "scatter" and _may_be_updated_in_place(_first_version(op.result), loop):
        return False
    sizes_vary = not loop.body.defined.isdisjoint([*op.sizes, *sizes_of(op.operands)])
    return not sizes_vary


def _first_version(table: Value) -> Value:
    while scatter := table.made_by("scatter"):
        table = scatter.operands[0]
    return table


def _may_be_updated_in_place(table: Value, loop: Loop) -> bool:
    if any(table is carry.current for carry in loop.carries):
        return True
    is_update = table.made_by("scatter") or producer_with(table, Trait.CONTROL_FLOW)
    return table in loop.body.defined and bool(is_update)


class Batcher:
    """Emits the stacks of a loop's values into the block being built.

    A value that is not computed again from stacks must be stacked by the loop itself. So once all
    stacks are asked for, the caller must give the loop the outputs in `ys`.
    """

    def __init__(self, loop: Loop, should_move: Callable[[Op], bool]) -> None:
        """should_move: whether to compute an op again on stacks, or have the loop stack it."""
        self.loop, self.should_move = loop, should_move
        self.ys = [y for y in loop.ys if not self._moved_op(y.item)]
        # The stack of a constant or of the index is built anew: it may be needed before the loop.
        outputs = (y for y in self.ys if self._needs_the_loop(y.item))
        self._stacks = {item: whole for whole, item in (*outputs, *loop.xs)}

    def is_invariant(self, value: Value) -> bool:
        return value not in self.loop.body.defined

    @deep
    def stack(self, value: Value) -> Value:
        if value not in self._stacks:
            self._stacks[value] = self._build(value)
        return self._stacks[value]

    def _needs_the_loop(self, value: Value) -> bool:
        is_known = value.constant is not None or value is self.loop.index
        return not is_known and not self.is_invariant(value)

    def _moved_op(self, value: Value) -> Op | None:
        op = None if self.is_invariant(value) else value.op
        return op if op and is_batchable(op, self.loop) and self.should_move(op) else None

    def _build(self, value: Value) -> Value:
        type = value.type.stacked(self.loop.trips)
        if value.constant is not None:
            return build.constant(value.constant, type)
        if self.is_invariant(value):
            return build.spread(value, type.shape, [0])
        if value is self.loop.index:
            return build.iota(type.shape)
        op = self._moved_op(value)
        if op is None:
            self.ys.append(Sequenced(Value(type, f"{value.label}_all"), value))
            return self.ys[-1].whole
        rule = BATCHING_RULES[op.name]
        assert rule
        with build.at(op.location):
            return rule(self, op)


def _same_op(batcher: Batcher, op: Op) -> Value:
    """The op itself, on the stacks of its operands, with the axes in its attributes shifted."""
    attrs = batched_attributes(op)
    assert attrs is not None
    stacks = [batcher.stack(x) for x in op.operands]
    return build.one(op.name, stacks, op.result.type.stacked(batcher.loop.trips), **attrs)


def _gather(batcher: Batcher, op: Op) -> Value:
    table, *indices = op.operands
    stacks = [batcher.stack(index) for index in indices]
    if batcher.is_invariant(table):
        return build.gather(table, stacks)
    return build.gather(batcher.stack(table), [build.iota(stacks[0].shape), *stacks])


def _scatter(batcher: Batcher, op: Op) -> Value:
    tables, rows, *indices = map(batcher.stack, op.operands)
    return build.scatter(op.attrs["mode"], tables, rows, [build.iota(indices[0].shape), *indices])


def _dot(batcher: Batcher, op: Op) -> Value:
    a, b = op.operands
    if batcher.is_invariant(b):
        return _times_weights(batcher.stack(a), b)
    if batcher.is_invariant(a):
        return _transposed(_times_weights(_transposed(batcher.stack(b)), _transposed(a)))
    return build.dot(batcher.stack(a), batcher.stack(b))


def _transposed(matrices: Value) -> Value:
    return build.move_axis(matrices, matrices.rank - 2, matrices.rank - 1)


def _times_weights(stack: Value, weights: Value) -> Value:
    """One large matmul in place of T small ones: [T, M, K] is multiplied as [T*M, K]."""
    transpose = stack.made_by("transpose")
    if transpose and transpose.attrs["order"] == (1, 0, 2):
        # The input is stored batch first, as [M, T, K]. Merging its axes in that order is no copy.
        return build.move_axis(_times_weights(transpose.operands[0], weights), 0, 1)
    batch_rank = weights.rank - 2
    rows = build.move_axis(stack, 0, batch_rank)
    *batch, iterations, height, depth = rows.shape
    product = build.dot(build.reshape(rows, (*batch, iterations * height, depth)), weights)
    unmerged = build.reshape(product, (*rows.shape[:-1], weights.shape[-1]))
    return build.move_axis(unmerged, batch_rank, 0)


# How to compute each op on stacks, or None if it must stay in its loop. Later entries override.
BATCHING_RULES: dict[str, Callable[[Batcher, Op], Value] | None] = {
    **{name: _same_op for name, op in DEFINITIONS.items() if op.axes and op.axes.attributes},
    "dot": _dot,
    "gather": _gather,
    "scatter": _scatter,
    # These mark a place in the program, and would lose their meaning in another place.
    **dict.fromkeys(names_with(Trait.IDENTITY) - names_with(Trait.VIEW)),
    # These have no operand to stack, or no result.
    **dict.fromkeys(names_with(Trait.GENERATOR, Trait.EFFECT)),
    # No rule has been written for these.
    **{name: None for name, op in DEFINITIONS.items() if any(op.regions)},
    **dict.fromkeys(("extern", "gradients", "parts", "partial", "join")),
}
