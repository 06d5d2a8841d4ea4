"""Loop fission: take work that is no part of the recurrence out of a loop, for all trips at once.

    scan x in xs: h = f(h, x @ w); y = h @ v
becomes
    xws = xs @ w;  hs = scan xw in xws: h = f(h, xw);  ys = hs @ v

Each function emits the new ops into the block being built, and returns the loop's new results.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from tritongrad.ir import Loop, Op, Value, build, flow
from tritongrad.ir.nodes import sizes_of, walk
from tritongrad.ir.ops import VIEWS
from tritongrad.ir.rewrite import Rewriter
from tritongrad.ir.types import compute_dtype
from tritongrad.passes.optimize.all_trips import AllTrips, is_batchable
from tritongrad.passes.optimize.sink import added_terms


def independent(loop: Loop) -> list[Op]:
    """The ops that can run before the loop: they read no carry."""
    pinned, found = {carry.current for carry in loop.carries}, []
    for op in loop.body.ops:
        if not loop.count and pinned.isdisjoint(op.reads) and is_batchable(op, loop):
            found.append(op)
        else:
            pinned.update(op.results)
    return found


def move_before(loop: Loop, ops: Collection[Op]) -> Sequence[Value]:
    """Compute `ops`, which are `independent`, first, and scan their results."""
    sources = set(flow.producers(loop.body.ops, [op.result for op in ops]))
    stack = AllTrips(loop, sources.__contains__)
    copy = Rewriter()
    new = copy.open_loop(loop)
    for op in ops:  # the fence keeps it from being fused back into the loop's kernel
        whole = stack(op.result)
        copy.bind(
            op.results, [new.scan(whole if op.name == "dot" else build.fence(whole, "fusion"))]
        )
    with build.block(new.ops):
        copy.run(op for op in loop.body.ops if op not in ops)
    known = {y.whole: stack(y.item) for y in loop.ys if y.item.op in sources}
    results = copy.close_loop(loop, new)
    return [known.get(old, result) for old, result in zip(loop.results, results, strict=True)]


def downstream(loop: Loop, ops: Iterable[Op]) -> set[Op] | None:
    """`ops` and all that reads them, if that can wait until after the loop: if it ends only in
    outputs, in sums over the trips and in checks."""
    found = set(ops)
    values = {x for op in found for x in op.results}
    for op in loop.body.ops:
        if not values.isdisjoint(op.reads):
            found.add(op)
            values.update(op.results)
    can_wait = all(is_batchable(op, loop) or _is_late_check(op, loop) for op in found) and all(
        added_terms(loop.body, carry) for carry in loop.carries if carry.next in values
    )
    return found if can_wait else None


def _is_late_check(op: Op, loop: Loop) -> bool:
    """Whether it is a check that may follow the loop. A `while` may rely on one to end it."""
    is_bounded = op.name == "check" and not any(inner.name == "while" for inner in walk([loop]))
    return is_bounded and loop.body.defined.isdisjoint(sizes_of(op.operands))


def move_after(loop: Loop, ops: Iterable[Op], redone: Iterable[Op] = ()) -> Sequence[Value]:
    """Compute all `downstream` of `ops` last, from stacks of what that reads.

    Of what it reads, the results of `redone` ops are computed again, and not stacked.
    """
    copy = Rewriter()
    twin, results = copy.draft(loop)
    moved = downstream(twin, [copy[op.result].op or op for op in ops])
    assert moved is not None
    stacked, again = {y.item for y in twin.ys}, {copy[op.result].op for op in redone}

    def moves(op: Op) -> bool:
        return op in moved or (op.result not in stacked and (op.name in VIEWS or op in again))

    stack = AllTrips(twin, moves)
    sums = [carry for carry in twin.carries if carry.next.op in moved]
    with build.block() as epilogue:
        for op in (op for op in twin.body.ops if op in moved and op.name == "check"):
            with build.at(op.location):
                build.emit(op.name, map(stack, op.operands), [], op.attrs)
        replaced = {y.whole: stack(y.item) for y in twin.ys}
        for carry in sums:
            wide = compute_dtype(carry.init.dtype)
            terms = [build.cast(stack(x), wide) for x in added_terms(twin.body, carry)]
            total = build.reduce("sum", build.total(terms), [0])
            replaced[carry.final] = build.cast(
                build.cast(carry.init, wide) + total, carry.init.dtype
            )
    gone = flow.dependents(twin.body.ops, [carry.current for carry in sums])
    kept = [op for op in twin.body.ops if op not in moved and gone.isdisjoint(op.results)]
    carries = [carry for carry in twin.carries if carry not in sums]
    build.insert(twin.replace(carries=carries, ys=stack.ys, ops=kept), *epilogue)
    return [replaced.get(x, x) for x in results]
