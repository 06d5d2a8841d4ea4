"""Loop rotation: move the elementwise end of a scan's body to the start of the next iteration.

    scan:                                       scan:
        a = f(h)            # kernel                h = h0 if first else g(b)    # one
        b = a @ w           # library   becomes     a = f(h)                     # kernel
        h = g(b)            # kernel                b = a @ w                    # library
                                                h = g(b)

A host loop then launches one kernel between two matmuls, and not two.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tritongrad.ir import Loop, Op, Value, build
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.ops import Trait, can_fault, has_trait
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.loops.batching import is_batchable


def rotate(loop: Loop, is_library_dot: Callable[[Op], bool]) -> Sequence[Value] | None:
    """Emit the rotated loop and return its results. If that gains nothing, return None."""
    tail = _tail(loop, is_library_dot)
    if loop.count or not tail or any(op.regions for op in loop.body.ops):
        return None
    tail_results = {op.result for op in tail}
    rotated = [carry for carry in loop.carries if carry.next in tail_results]
    reads = (x for op in tail for x in op.reads if x in loop.body.defined and x not in tail_results)
    tail_inputs = list(dict.fromkeys(reads))

    def emit_tail(inputs: Sequence[Value], is_start: Value) -> list[Value]:
        """The rotated carries. Before any iteration has run, they have their initial values."""
        redo = Rewriter(dict(zip(tail_inputs, inputs, strict=True)))
        redo.run(tail)
        flags = (build.broadcast(is_start, carry.init.shape, ()) for carry in rotated)
        return [build.select(f, c.init, redo[c.next]) for f, c in zip(flags, rotated, strict=True)]

    copy = Rewriter()
    new = copy.open_loop(loop)
    carried = [new.carry(build.zeros(x.type), x.name) for x in tail_inputs]
    with build.block(new.ops):
        is_first = build.equal(new.index, build.size(loop.trips - 1 if loop.reverse else 0))
        copy.bind([carry.current for carry in rotated], emit_tail(carried, is_first))
        copy.run(op for op in loop.body.ops if op not in tail)
    finals = [*map(new.advance, carried, copy.values(tail_inputs))]
    results = {
        c.final: new.advance(copy[c.current], copy[c.next])
        for c in loop.carries
        if c not in rotated
    }
    results |= {y.whole: new.stack(copy[y.item]) for y in loop.ys}
    new.finish()
    last = emit_tail(finals, build.equal(build.size(loop.trips), 0))
    results |= dict(zip((carry.final for carry in rotated), last, strict=True))
    return [results[x] for x in loop.results]


def _tail(loop: Loop, is_library_dot: Callable[[Op], bool]) -> list[Op]:
    """The ops that depend on the last library matmul, or none if they cannot be rotated."""
    ops = loop.body.ops
    dot = next((op for op in reversed(ops) if op.name == "dot" and is_library_dot(op)), None)
    if dot is None:
        return []
    if all(has_trait(op, Trait.VIEW) for op in dataflow.producers(ops, dot.operands)):
        return []  # there is no kernel before the matmul for the tail to join
    values, tail = {dot.result}, []
    for op in ops:
        if not values.isdisjoint(op.reads):
            tail.append(op)
            values.update(op.results)
    # The first iteration runs the tail on zeros and discards the result, so it must not raise.
    can_move = all(
        has_trait(op, Trait.ELEMENTWISE, Trait.VIEW)
        and is_batchable(op, loop)
        and not can_fault(op)
        for op in tail
    )
    return tail if can_move and values.isdisjoint(y.item for y in loop.ys) else []
