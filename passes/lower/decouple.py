"""Where a per-trip output sums over a loop's rows, and that alone keeps the loop from being one
kernel, stack the rows and reduce them after the loop."""

from __future__ import annotations

from collections.abc import Sequence

from tritongrad.ir import Function, Loop, Op, Value, build, flow
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.lower.architecture import Architecture
from tritongrad.passes.lower.schedule import schedule
from tritongrad.passes.optimize.all_trips import BATCHABLE, AllTrips
from tritongrad.passes.optimize.simplify import simplify


def decouple_outputs(function: Function, architecture: Architecture) -> Function:
    return simplify(_Decoupler(architecture).function(function))


class _Decoupler(Rewriter):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture

    def visit(self, op: Op) -> Sequence[Value]:
        if not isinstance(op, Loop):
            return self.copy(op)
        recurrent = set(flow.producers(op.body.ops, [carry.next for carry in op.carries]))
        reduced = [
            x
            for inner in op.body.ops
            if inner.name == "reduce" and inner not in recurrent
            for x in inner.results
        ]
        if not reduced or not isinstance(schedule(op, self.architecture), str):
            return self.copy(op)
        after = flow.dependents(op.body.ops, reduced)
        clone = Rewriter()
        loop, results = clone.draft(op)
        assert isinstance(loop, Loop)
        moved = set(clone.values(after))
        stack = AllTrips(loop, lambda inner: inner.name in BATCHABLE and inner.result in moved)
        with build.block() as epilogue:
            stacks = {y.whole: stack(y.item) for y in loop.ys}
        kept = [*(carry.next for carry in loop.carries), *(y.item for y in stack.ys)]
        loop = loop.replace(ys=stack.ys, ops=flow.producers(loop.body.ops, kept))
        if isinstance(schedule(loop, self.architecture), str):
            return self.copy(op)
        self.run([loop, *epilogue])
        return self.values(stacks.get(x, x) for x in results)
