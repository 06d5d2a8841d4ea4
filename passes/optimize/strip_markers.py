"""Remove the ops that only guide autodiff, once nothing more will be differentiated.

Before:

    func @f(%x: f32) {
      %y = recompute {
        %e = exp %x : f32
        yield %e
      } : f32
      %z = stop_gradient %y : f32
      return %z
    }

After `strip_markers`:

    func @f(%x: f32) {
      %z = exp %x : f32
      return %z
    }

The other markers are `custom_gradient`, `identity`, `checkpoint` and `fence <against = "zeros">`.
"""

from __future__ import annotations

from collections.abc import Sequence

from tritongrad.ir import Function, Op, Value, build
from tritongrad.ir.nodes import walk
from tritongrad.ir.ops import Trait, has_trait
from tritongrad.ir.rewrite import Rewriter


def strip_markers(function: Function) -> Function:
    has_markers = any(map(_is_marker, walk(function.ops)))
    return _Stripper().function(function) if has_markers else function


def _is_marker(op: Op) -> bool:
    if op.name == "fence":
        return bool(op.attrs["against"] == "zeros")
    return op.name in ("stop_gradient", "custom_gradient", "identity", "recompute", "checkpoint")


class _Stripper(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        if not _is_marker(op):
            return self.copy(op)
        if not has_trait(op, Trait.YIELDS):
            return self.values(op.operands[: len(op.results)])
        results = self.inline(op.regions[0])
        if op.name == "recompute" and op.attrs.get("bounded"):
            # This is a segment of a checkpointed loop. If `sink_sums` moved its weight gradients
            # out of the loop over segments, it would keep the tapes of all segments at once.
            return [build.fence(x, "sinking") for x in results]
        return results
