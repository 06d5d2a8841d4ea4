"""Remove the checks of code that runs again, since its first run has passed them.

    scan { check %ok; %y = log %x; %dy = ... }     becomes     scan { %y = log %x; %dy = ... }

Otherwise backward would also work out again, and save, whatever only a check reads.
"""

from __future__ import annotations

from collections.abc import Sequence

from tritongrad.ir import Function, Op, Value
from tritongrad.ir.nodes import walk
from tritongrad.ir.rewrite import Rewriter


def drop_repeated_checks(linear: Function) -> Function:
    """The region of a `linear_call` keeps its checks: a custom backward has not run before."""
    has_checks = any(op.name == "check" for op in walk(linear.ops))
    return _Dropper().function(linear) if has_checks else linear


class _Dropper(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        if op.name == "linear_call":
            return Rewriter({x: self[x] for x in op.reads}).copy(op)
        return () if op.name == "check" else self.copy(op)
