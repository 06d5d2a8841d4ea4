"""Move the elementwise end of a loop's body to the start of the next trip.

    h = dot(f(h)) + g(h)    becomes    a, b = dot(f(h)), g(h)  where  h = a + b

A stepped loop then has one kernel between two matmuls, and not two.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tritongrad.ir import Loop, Op, Value, build, flow
from tritongrad.ir.ops import ELEMENTWISE, VIEWS, can_fault
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.optimize.all_trips import is_batchable


def rotate(loop: Loop, is_call: Callable[[Op], bool]) -> Sequence[Value] | None:
    """Emit the rotated loop and return its results, or else return None."""
    tail = _tail(loop, is_call)
    if loop.count or not tail or any(op.regions for op in loop.body.ops):
        return None
    ends = {op.result for op in tail}
    rotated = [carry for carry in loop.carries if carry.next in ends]
    reads = (x for op in tail for x in op.reads if x in loop.body.defined and x not in ends)
    inputs = list(dict.fromkeys(reads))

    def state(held: Sequence[Value], is_start: Value) -> list[Value]:
        redo = Rewriter(dict(zip(inputs, held, strict=True)))
        redo.run(tail)
        flags = (build.broadcast(is_start, carry.init.shape, ()) for carry in rotated)
        return [build.select(f, c.init, redo[c.next]) for f, c in zip(flags, rotated, strict=True)]

    copy = Rewriter()
    new = copy.open_loop(loop)
    held = [new.carry(build.zeros(x.type), x.name) for x in inputs]
    with build.block(new.ops):
        is_first = build.equal(new.index, build.size(loop.trips - 1 if loop.reverse else 0))
        copy.bind([carry.current for carry in rotated], state(held, is_first))
        copy.run(op for op in loop.body.ops if op not in tail)
    finals = [*map(new.advance, held, copy.values(inputs))]
    results = {
        c.final: new.advance(copy[c.current], copy[c.next])
        for c in loop.carries
        if c not in rotated
    }
    results |= {y.whole: new.stack(copy[y.item]) for y in loop.ys}
    new.finish()
    last = state(finals, build.equal(build.size(loop.trips), 0))
    results |= dict(zip((carry.final for carry in rotated), last, strict=True))
    return [results[x] for x in loop.results]


def _tail(loop: Loop, is_call: Callable[[Op], bool]) -> list[Op]:
    """The ops that follow the last matmul, if they only make carries and a kernel precedes it."""
    ops = loop.body.ops
    dot = next((op for op in reversed(ops) if op.name == "dot" and is_call(op)), None)
    if dot is None or all(op.name in VIEWS for op in flow.producers(ops, dot.operands)):
        return []
    values, tail = {dot.result}, []
    for op in ops:
        if not values.isdisjoint(op.reads):
            tail.append(op)
            values.update(op.results)
    is_light = all(
        op.name in ELEMENTWISE | VIEWS and is_batchable(op, loop) and not can_fault(op)
        for op in tail
    )
    return tail if is_light and values.isdisjoint(y.item for y in loop.ys) else []
