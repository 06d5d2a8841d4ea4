"""Remove the checks from the code that backward recomputes, since forward has passed them.

Before:

    func @linear(%x: f32, %ok: bool, %d_x: f32) {
      check %ok <error = "ValueError", message = "math domain error">
      %d_y = div %d_x, %x : f32
      return %d_y
    }

After `drop_repeated_checks`:

    func @linear(%x: f32, %ok: bool, %d_x: f32) {
      %d_y = div %d_x, %x : f32
      return %d_y
    }

Otherwise backward would also recompute, or save, values that only a check reads.
"""

from __future__ import annotations

from collections.abc import Sequence

from tritongrad.ir import Function, Op, Value
from tritongrad.ir.nodes import walk
from tritongrad.ir.rewrite import Rewriter


def drop_repeated_checks(linear: Function) -> Function:
    has_checks = any(op.name == "check" for op in walk(linear.ops))
    return _CheckRemover().function(linear) if has_checks else linear


class _CheckRemover(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "linear_call":  # its region is a custom backward, which has not run before
            return Rewriter({x: self[x] for x in op.reads}).copy(op)
        return () if op.name == "check" else self.copy(op)
