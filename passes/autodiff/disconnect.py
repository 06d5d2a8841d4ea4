"""Recompute disconnection.

A linearized `recompute` region computes values and tangents together. It becomes two: one for the
values, and one for the tangents that has its own copy of the values. The copy reads nothing but
the region's inputs, so nothing else can be saved for it. Transposed, it sits right where its
gradient is needed, and `simplify` never merges a `recompute` with code outside it.
"""

from __future__ import annotations

from collections.abc import Sequence

from tritongrad.ir import Function, Op, Region, Value, build, flow
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.optimize.dead_code import eliminate_dead_code


def disconnect_recompute(function: Function, primal_count: int) -> Function:
    """`function` is linearized: its parameters from `primal_count` on are tangents."""
    linear = flow.dependents(function.ops, function.params[primal_count:])
    return eliminate_dead_code(_Disconnector(linear).function(function))


class _Disconnector(Rewriter):
    def __init__(self, linear: set[Value]) -> None:
        super().__init__()
        self.linear = linear

    def visit(self, op: Op) -> Sequence[Value]:
        if op.name != "recompute" or self.linear.isdisjoint(op.results):
            return self.copy(op)
        (body,) = op.regions
        for wants_tangents in (False, True):
            kept = [i for i, x in enumerate(op.results) if (x in self.linear) == wants_tangents]
            copy = self.region(Region((), body.ops, [body.results[i] for i in kept]))
            results = build.emit("recompute", [], [x.type for x in copy.results], op.attrs, [copy])
            self.bind([op.results[i] for i in kept], results)
        return self.values(op.results)
