"""Remove the ops that only guide autodiff, once nothing more will be differentiated."""

from __future__ import annotations

from collections.abc import Sequence

from tritongrad.ir import Function, Op, Value, build
from tritongrad.ir.rewrite import Rewriter


def strip_markers(function: Function) -> Function:
    return _Stripper().function(function)


class _Stripper(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        if op.name in ("stop_gradient", "custom_gradient") or op.attrs.get("against") == "zeros":
            return self.values(op.operands[: len(op.results)])
        if op.name != "recompute":
            return self.copy(op)
        results = self.inline(op.regions[0])
        return [build.fence(x, "sinking") for x in results] if op.attrs.get("bounded") else results
