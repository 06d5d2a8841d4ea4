"""Predictive commoning: a scan that reads its own row and the next iteration's loads only one.

    scan x in xs:                                   a = f(xs[0])
        y = g(f(x), f(xs[t + 1]))      becomes      scan:
                                                        b = f(xs[t + 1])
                                                        y = g(a, b);  a = b

The backward loop of a shifted carry is like that: see `autodiff/shifted_tapes.py`. The new carries
tie each iteration to the one before, so this is left to the plans that run them in order.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tritongrad.ir import Dim, Loop, Op, Value, build
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.ops import Trait, can_fault, has_trait
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.loops import fission
from tritongrad.passes.loops.batching import Batcher


def neighbour(index: Value, trips: Dim, is_higher: bool) -> Value:
    """The index above or below `index`. At the end of the range, it is `index` itself."""
    if is_higher:
        return build.apply("min", index + 1, build.size(trips - 1))
    return build.apply("max", index - 1, 0)


def _reads_following_row(op: Op, loop: Loop) -> bool:
    """Whether `op` gathers the row at the `neighbour` that the loop goes on to."""
    if op.name != "gather" or len(op.operands) != 2:
        return False
    row = op.operands[1]
    bound, step, last = ("max", "sub", 0) if loop.reverse else ("min", "add", loop.trips - 1)
    if not (clamp := row.made_by(bound)) or not (move := clamp.operands[0].made_by(step)):
        return False
    is_step = move.operands[0] is loop.index and move.operands[1].constant == 1
    return is_step and build.as_dim(clamp.operands[1]) == last


def carry_rows(loop: Loop) -> Sequence[Value] | None:
    """Emit the new loop and return its results. If no row is read twice, return None."""
    if not (ahead := _computed_ahead(loop)):
        return None
    kept = [op for op in loop.body.ops if ahead.keys().isdisjoint(op.results)]
    reads = {*loop.body.results, *ahead.values(), *(x for op in kept for x in op.reads)}
    carried = [x for x in ahead if x in reads]
    first = Rewriter({x.item: _first_row(x.whole, loop) for x in loop.xs if x.item in ahead})
    first.run(dataflow.producers(loop.body.ops, carried))
    copy = Rewriter()
    new = copy.open_loop(loop)
    copy.bind(carried, [new.carry(first[x], x.name) for x in carried])
    with build.block(new.ops):
        copy.run(kept)
    for x in carried:
        new.advance(copy[x], copy[ahead[x]])
    return copy.close_loop(loop, new)


def stack_outside(loop: Loop) -> Sequence[Value] | None:
    """Compute after the loop each of its ys that is only a shifted copy of another stack.

    A weight's gradient reads such a y. Returns the loop's new results, or None if it has none.
    """
    movable = set(fission.movable_before(loop))

    def is_shifted_copy(item: Value) -> bool:
        ops = dataflow.producers(loop.body.ops, [item])
        is_cheap = all(op in movable and has_trait(op, Trait.CHEAP) for op in ops)
        return is_cheap and any(_reads_following_row(op, loop) for op in ops)

    if not (copies := [y for y in loop.ys if is_shifted_copy(y.item)]):
        return None
    moved = set(dataflow.producers(loop.body.ops, [y.item for y in copies]))
    copy = Rewriter()
    copy.copy_loop_parts(loop, loop.carries, loop.xs, [y for y in loop.ys if y not in copies])
    batcher = Batcher(loop, moved.__contains__)
    copy.bind([y.whole for y in copies], [batcher.stack(y.item) for y in copies])
    return copy.values(loop.results)


def _first_row(whole: Value, loop: Loop) -> Value:
    """The row that the first iteration reads, or zeros if there is no iteration."""
    spare = 0 if loop.always_runs else 1
    padded = build.pad(whole, 0, *((spare, 0) if loop.reverse else (0, spare)))
    return build.gather(padded, [build.size(padded.shape[0] - 1 if loop.reverse else 0)])


def _computed_ahead(loop: Loop) -> dict[Value, Value]:
    """Maps each value to the one that the iteration before it has computed equal to it."""
    items = dict(loop.xs)
    ahead: dict[Value, Value] = {}
    for op in loop.body.ops:
        if _reads_following_row(op, loop) and op.operands[0] in items:
            ahead[items[op.operands[0]]] = op.result

    def key(op: Op, operands: Sequence[Value]) -> Hashable:
        return op.name, op.result.type, *op.attrs.items(), *operands

    plain = [op for op in loop.body.ops if has_trait(op, Trait.ELEMENTWISE) and not can_fault(op)]
    existing = {key(op, op.operands): op.result for op in plain}
    for op in plain if ahead else ():
        varying = [x for x in op.operands if x in loop.body.defined and x.constant is None]
        twin = existing.get(key(op, [ahead.get(x, x) for x in op.operands]))
        if twin and varying and all(x in ahead for x in varying):
            ahead[op.result] = twin
    return ahead
