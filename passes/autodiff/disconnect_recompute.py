"""Give the tangents of each `recompute` region their own copy of its primal values.

Before:

    func @f(%x: f32, %d_x: f32) {
      %y, %d_y = recompute {
        %e = exp %x : f32
        %d_e = mul %d_x, %e : f32
        yield %e, %d_e
      } : f32, f32
      return %y, %d_y
    }

After `disconnect_recompute(before, primal_count=1)`:

    func @f(%x: f32, %d_x: f32) {
      %y = recompute {
        %e = exp %x : f32
        yield %e
      } : f32
      %d_y = recompute {
        %e = exp %x : f32
        %d_e = mul %d_x, %e : f32
        yield %d_e
      } : f32
      return %y, %d_y
    }

The second region reads only the inputs of the original, so nothing else can be saved for it. After
transposition it runs right where its gradient is needed. `simplify` does not undo this, as it never
lets a `recompute` region reuse a value from outside.
"""

from __future__ import annotations

from collections.abc import Sequence

from tritongrad.ir import Function, Op, Region, Value, build
from tritongrad.ir.analysis import dataflow
from tritongrad.ir.rewrite import Rewriter
from tritongrad.passes.optimize.dead_code import eliminate_dead_code


def disconnect_recompute(function: Function, primal_count: int) -> Function:
    """`function` is linearized: its parameters from `primal_count` on are tangents."""
    linear = dataflow.dependents(function.ops, function.params[primal_count:])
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
