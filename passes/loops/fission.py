"""Loop fission: move work that is no part of the recurrence out of a loop, and batch it.

    scan x in xs:                           xws = xs @ w                   # move_before
        h = f(h, x @ w)        becomes      hs = scan xw in xws: h = f(h, xw)
        y = h @ v                           ys = hs @ v                    # move_after

These are tools, not a pass: lowering decides which ops to move. Each `move_` function emits the new
loop and the moved ops into the block being built, and returns what replaces the loop's results.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from tritongrad.ir import Loop, Op, Value, build
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.nodes import sizes_of, walk
from tritongrad.ir.ops import Trait, has_trait
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import compute_dtype
from tritongrad.passes.loops.batching import Batcher, is_batchable
from tritongrad.passes.loops.sink_sums import added_terms


def movable_before(loop: Loop) -> list[Op]:
    """The ops of a scan that do not depend on its carries, and so can run before it."""
    if loop.count:  # the trip count of a `while` is not known before it has run
        return []
    pinned, found = {carry.current for carry in loop.carries}, []
    for op in loop.body.ops:
        if pinned.isdisjoint(op.reads) and is_batchable(op, loop):
            found.append(op)
        else:
            pinned.update(op.results)
    return found


def move_before(loop: Loop, ops: Collection[Op]) -> Sequence[Value]:
    """Compute `ops`, which must be `movable_before`, first. The loop then scans their results."""
    moved = set(dataflow.producers(loop.body.ops, [op.result for op in ops]))
    batcher = Batcher(loop, moved.__contains__)
    copy = Rewriter()
    new = copy.open_loop(loop)
    for op in ops:
        stack = batcher.stack(op.result)
        if op.name != "dot":  # or else fusion would put it back into the loop's kernel
            stack = build.fence(stack, "fusion")
        copy.bind(op.results, [new.scan(stack)])
    with build.block(new.ops):
        copy.run(op for op in loop.body.ops if op not in ops)
    known = {y.whole: batcher.stack(y.item) for y in loop.ys if y.item.op in moved}
    results = copy.close_loop(loop, new)
    return [known.get(old, result) for old, result in zip(loop.results, results, strict=True)]


def movable_after(loop: Loop, ops: Iterable[Op]) -> set[Op] | None:
    """`ops` and every op that depends on them, if all those can run after the loop. Else None.

    They can if they lead only to the loop's `ys`, to checks, and to carries that are plain sums.
    """
    found = set(ops)
    values = {x for op in found for x in op.results}
    for op in loop.body.ops:
        if not values.isdisjoint(op.reads):
            found.add(op)
            values.update(op.results)
    if not all(is_batchable(op, loop) or _is_deferrable_check(op, loop) for op in found):
        return None
    affected = (carry for carry in loop.carries if carry.next in values)
    return found if all(added_terms(loop.body, carry) for carry in affected) else None


def _is_deferrable_check(op: Op, loop: Loop) -> bool:
    """A check cannot be deferred past a `while`, which might never end without it."""
    if op.name != "check" or any(inner.name == "while" for inner in walk([loop])):
        return False
    return loop.body.defined.isdisjoint(sizes_of(op.operands))


def _checks(loop: Loop) -> list[Op]:
    return [op for op in loop.body.ops if op.name == "check"]


def move_after(loop: Loop, ops: Iterable[Op], recomputed: Iterable[Op] = ()) -> Sequence[Value]:
    """Compute `movable_after(loop, ops)` after the loop, which stacks the values that they read.

    recomputed: further ops to compute again after the loop, so that their results need no stack.
    """
    copy = Rewriter()
    new, results = copy.draft(loop)
    checks = dict(zip(_checks(loop), _checks(new), strict=True))  # they have no result to go by
    moved = movable_after(new, [checks.get(op) or copy[op.result].op or op for op in ops])
    assert moved is not None
    stacked, repeated = {y.item for y in new.ys}, {copy[op.result].op for op in recomputed}

    def should_move(op: Op) -> bool:
        is_cheaper_again = has_trait(op, Trait.VIEW) or op in repeated
        return op in moved or (is_cheaper_again and op.result not in stacked)

    batcher = Batcher(new, should_move)
    sums = [carry for carry in new.carries if carry.next.op in moved]
    with build.block() as epilogue:
        for op in (op for op in _checks(new) if op in moved):
            with build.at(op.location):
                build.emit(op.name, map(batcher.stack, op.operands), [], op.attrs)
        replaced = {y.whole: batcher.stack(y.item) for y in new.ys}
        for carry in sums:
            dtype, wide = carry.init.dtype, compute_dtype(carry.init.dtype)
            terms = [build.cast(batcher.stack(x), wide) for x in added_terms(new.body, carry)]
            total = build.reduce("sum", build.total(terms), [0])
            replaced[carry.final] = build.cast(build.cast(carry.init, wide) + total, dtype)
    running_sums = dataflow.dependents(new.body.ops, [carry.current for carry in sums])
    kept = [op for op in new.body.ops if op not in moved and running_sums.isdisjoint(op.results)]
    carries = [carry for carry in new.carries if carry not in sums]
    build.insert(new.replace(carries=carries, ys=batcher.ys, ops=kept), *epilogue)
    return [replaced.get(x, x) for x in results]
