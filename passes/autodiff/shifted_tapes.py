"""Tape no carry whose value follows from what the previous iteration has stacked.

    hs, tape = scan x in xs:                    hs = scan x in xs:
        yield f(h, x), h           becomes          yield f(h, x)
    scan h in tape: ...                         scan t: h = hs[t - 1] if t else h0; ...

Such a carry is *shifted*. It pays in two cases:

- The loop stacks the carry's next value anyway, as it does here. The tape would repeat that output.
- A tape of some later value serves both its own iteration and the next. In `v = a * v + x;
  v = v - (v > 1)`, a tape of the sum gives the next `v`, and backward need not read `x` again.
  That repeats some arithmetic, so it pays only where rows are large, and memory bounds the loop.

The first iteration computes its neighbour's values from its own row, and discards them. A gradient
could meet an infinite slope there, so this form is never differentiated again.

A loop that runs parallel in time starts each chunk only near where the one before it ended. So a
carry of such a loop is not shifted if backward compares it with a tape, as it does for `amax`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from tritongrad.ir import Carry, Function, Loop, Op, Value, build, dims
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import Trait, can_fault, has_trait
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.loops.neighbour_rows import neighbour
from tritongrad.passes.loops.parallel_in_time.affine import may_run_in_chunks


class Tapes(NamedTuple):
    """The values of a loop's body that its linear half reads from memory: tapes, ys and xs."""

    rows: Sequence[Value]  # as they were in the same iteration
    shifted: Sequence[Carry] = ()
    earlier: Sequence[Value] = ()  # as they were in the one before, to compute `shifted` from


def cheapest(
    loop: Loop,
    primal: Sequence[Op],
    linear: Sequence[Op],
    needed: Sequence[Value],
    carries: Sequence[Carry],
    stacked: Collection[Value],
    cut: Callable[..., list[Value]],
    least_gain: int,
) -> Tapes:
    """The choice that tapes the fewest bytes, and among those the one that reads the fewest.

    carries: those that may be shifted.
    stacked: the values that the loop stacks anyway.
    cut: `save_or_recompute.choose` for `primal`.
    least_gain: the bytes an iteration that arithmetic on the row before must spare it reading.
    """
    xs = [x.item for x in loop.xs]

    def tapes(saved: Sequence[Value], shifted: Sequence[Carry]) -> Tapes | None:
        currents = {carry.current for carry in shifted}
        nexts = [carry.next for carry in shifted]
        given = [*saved, *xs, *(x for x in nexts if x in stacked)]
        earlier = _read_for(nexts, primal, [*given, *currents])
        repeated = dataflow.producers(primal, nexts, given)
        if not currents.isdisjoint(earlier) or not all(map(_is_harmless, repeated)):
            return None
        rows = _read_for(needed, primal, [*given, *currents])
        rows = [x for x in rows if x not in currents]
        inexact = [carry.current for carry in shifted if may_run_in_chunks(carry, primal)]
        taped = dataflow.dependents(primal, inexact).intersection(rows)
        backward = [*dataflow.producers(primal, needed, [*rows, *currents]), *linear]
        return None if _compares(backward, inexact, taped) else Tapes(rows, shifted, earlier)

    def cost(choice: Tapes) -> tuple[int, int]:
        read = {*choice.rows, *choice.earlier}  # a row that two iterations read is loaded once
        given = [*read, *(c.current for c in choice.shifted)]
        repeated = dataflow.producers(primal, [*needed, *(c.next for c in choice.shifted)], given)
        gathered = (op.result for op in repeated if _reads_outer_table(op, loop))
        computes = any(c.next not in choice.earlier for c in choice.shifted)
        return _nbytes(read.difference(xs, stacked)), _nbytes(
            [*read, *gathered]
        ) + computes * least_gain

    saved = cut(needed, stored=stacked)
    choices = [tapes(saved, ())]
    carries = [c for c in carries if c.current in saved and c.current not in stacked]
    free = [c for c in carries if c.next in stacked]
    stored = {*stacked, *(c.current for c in free)}
    if free:
        saved = cut(needed, stored=stored)
        choices.append(tapes(saved, [c for c in free if c.current in saved]))
    if others := [c for c in carries if c not in free and c.current in saved]:
        # First find the tapes that give their next values, and serve backward well besides.
        lost, nexts = {c.current for c in others}, [c.next for c in others]
        wanted = [*(x for x in needed if x not in lost), *nexts]
        earlier = _read_for(nexts, primal, cut(wanted, stored=stored, avoided=lost, scanned=xs))
        saved = cut(needed, stored={*stored, *lost, *earlier}, scanned=xs)
        choices.append(tapes([*saved, *earlier], [c for c in free + others if c.current in saved]))
    return min((x for x in choices if x), key=cost)


def _compares(ops: Sequence[Op], these: Iterable[Value], those: Iterable[Value]) -> bool:
    """Whether one comparison in `ops` depends both on some of `these` and on some of `those`."""
    sides = dataflow.dependents(ops, these), dataflow.dependents(ops, those)
    comparisons = (op for op in walk(ops) if has_trait(op, Trait.COMPARISON))
    return any(all(op.result in side for side in sides) for op in comparisons)


def _reads_outer_table(op: Op, loop: Loop) -> bool:
    return op.name == "gather" and op.operands[0] not in loop.body.defined


def _read_for(wanted: Sequence[Value], ops: Sequence[Op], given: Sequence[Value]) -> list[Value]:
    """Those of `given` from which `ops` compute `wanted`."""
    repeated = dataflow.producers(ops, wanted, given)
    counts = (op.count for op in repeated if isinstance(op, Loop))  # a `while` is run for its count
    reads = {*wanted, *counts, *(x for op in repeated for x in op.reads)}
    return [x for x in dict.fromkeys(given) if x in reads]


def _is_harmless(op: Op) -> bool:
    return has_trait(op, Trait.CHEAP) and not can_fault(op)


def _nbytes(values: Iterable[Value]) -> int:
    return sum(dims.estimate(x.type.nbytes) for x in values)


def emit_shifted(
    loop: Loop, primal: Sequence[Op], tapes: Tapes, wholes: Mapping[Value, Value], index: Value
) -> dict[Value, Value]:
    """Emit the value of each shifted carry in the iteration `index`.

    wholes: the stack of each of `tapes.earlier`.
    """
    if not tapes.shifted:
        return {}
    row = neighbour(index, loop.trips, is_higher=loop.reverse)
    before = Rewriter({x: build.gather(wholes[x], [row]) for x in tapes.earlier})
    before.mapping[loop.index] = row
    before.run(dataflow.producers(primal, [c.next for c in tapes.shifted], tapes.earlier))
    is_first = build.equal(index, build.size(loop.trips - 1 if loop.reverse else 0))
    found = {}
    for carry in tapes.shifted:
        flags = build.broadcast(is_first, carry.init.shape, ())
        found[carry.current] = build.select(flags, carry.init, before[carry.next])
    return found


def read_from_results(forward: Function, linear: Function, count: int) -> tuple[Function, Function]:
    """Where a stack is returned batch first or reversed, save it in that order, and so only once.

    `forward` returns `count` results, and then the residuals, which `linear` takes first.
    """
    views: dict[Value, list[Op]] = {}  # from a result back to the stack
    for x in forward.results[:count]:
        chain = []
        while view := x.made_by("transpose", "flip"):
            chain.append(view)
            x = view.operands[0]
        if chain and isinstance(x.op, Loop):
            views[x] = chain
    residuals = [*forward.results[count:]]
    copy = Rewriter()
    params = copy.parameters(linear.params)
    with build.block() as ops:
        for k, chain in ((k, views[x]) for k, x in enumerate(residuals) if x in views):
            residuals[k] = chain[0].result
            order = [*range(params[k].rank)]
            for view in reversed(chain):
                order = [order[axis] for axis in view.attrs.get("order", range(len(order)))]
            x = params[k] = Value(params[k].type.with_shape(params[k].shape[a] for a in order))
            for view in chain:
                is_flip = view.name == "flip"
                undo = build.flip if is_flip else build.untranspose
                x = undo(x, view.attrs["axis" if is_flip else "order"])
            copy.bind([linear.params[k]], [x])
        copy.run(linear.ops)
    return (
        Function(forward.params, forward.ops, [*forward.results[:count], *residuals], forward.name),
        Function(params, ops, copy.values(linear.results), linear.name),
    )
